"""The transition: a norm and a two-layer perceptron, with SwiGLU or ReLU."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from evoformer._ops.fused import units
from evoformer._ops.fused.abi import MAX_FACTOR, SLAB_LINES
from evoformer._ops.fused.steps import has_fused_kernels
from evoformer._ops.layer.call import Call, Gradients, Options
from evoformer._ops.layer.formulas import linear, norm, sigmoid
from evoformer._ops.layer.op import Layer, Sizes
from evoformer._ops.op import KernelSet
from evoformer._ops.transition import abi, fused, general
from evoformer._program.recorder import Views
from evoformer._program.view import Shape, View


class Transition(Layer):
    name = function = "transition"
    takes_pairs = False
    axes = abi.AXES
    required = ("up_weight", "down_weight")
    origin = "C is the last axis of x, and width the first of up_weight"
    vectorised = {"width": ("the first axis of up_weight", None)}
    fused_channels = units.CHANNELS, units.TF32_CHANNELS

    def measure(self, shapes: Mapping[str, Shape]) -> Sizes:
        if "gate_bias" in shapes and "gate_weight" not in shapes:
            raise ValueError(
                "gate_bias was given without gate_weight. Pass both, or neither for ReLU."
            )
        return {"width": shapes["up_weight"][0]}

    def record_forward(self, call: Call, is_saving: bool) -> Views:
        (fused.forward if _fuses(call, is_saving) else general.forward)(call)
        return {}

    def record_backward(self, call: Call, dout: View, is_learning: bool) -> Gradients:
        return (fused.backward if _fuses(call, True) else general.backward)(call, dout, is_learning)

    def formula(self, xp: Any, options: Options, **inputs: Any) -> Any:
        y = norm(xp, inputs, "norm", inputs["x"], options.eps)
        up = linear(inputs, "up", y)
        if "gate_weight" in inputs:
            gate = linear(inputs, "gate", y)
            hidden = up * gate * sigmoid(xp, gate)
        else:
            hidden = up * (up > 0)
        return self.added(options, inputs, linear(inputs, "down", hidden))

    def trial_sizes(self, channels: int, is_fused: bool) -> Sizes:
        return {"width": (4 if is_fused else 2) * channels}


def _fuses(call: Call, is_training: bool) -> bool:
    width = len(call.weight("up_weight"))
    fits = width % SLAB_LINES == 0 and width <= MAX_FACTOR * call.channels
    return fits and has_fused_kernels(call, is_training)


OP = Transition()
_STEMS = ("transition",), ("transition_backward",)
KERNELS = KernelSet(OP.name, (abi.Problem,), partial(units.units_of_layer, OP.name, *_STEMS))

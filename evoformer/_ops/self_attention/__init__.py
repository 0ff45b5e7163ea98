"""The triangle attention layer: AlphaFold 2's algorithms 13 and 14."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from evoformer._ops.attention.geometry import MAX_WIDTH
from evoformer._ops.attention.trials import formula
from evoformer._ops.fused import units
from evoformer._ops.fused.abi import MAX_HEADS
from evoformer._ops.fused.steps import has_fused_kernels
from evoformer._ops.layer.call import Call, Gradients, Options
from evoformer._ops.layer.formulas import linear, norm, sigmoid
from evoformer._ops.layer.op import Layer, Sizes
from evoformer._ops.op import KernelSet
from evoformer._ops.self_attention import abi, fused, general
from evoformer._program.recorder import Views
from evoformer._program.view import Shape, View
from evoformer.runtime.abi import Type


class SelfAttention(Layer):
    name, function = "self_attention", "triangle_self_attention"
    saved, kept = ("attended", "statistics"), ("qkv", "bias", "means")
    takes_pairs = True
    axes = abi.AXES
    required = ("q_weight", "k_weight", "v_weight", "bias_weight", "gate_weight", "out_weight")
    origin = "C is the last axis of x, H the first of bias_weight, and H·D the first of q_weight"
    vectorised = {"H·D": ("the first axis of q_weight", None)}
    fused_channels = units.CHANNELS, units.TF32_CHANNELS

    def measure(self, shapes: Mapping[str, Shape]) -> Sizes:
        heads, hidden = shapes["bias_weight"][0], shapes["q_weight"][0]
        if hidden % heads:
            raise ValueError(
                f"q_weight has shape {list(shapes['q_weight'])}, but must be [H·D, C] for the "
                f"{heads} heads of bias_weight, [H, C]. Give every head the same width."
            )
        return {"H": heads, "H·D": hidden}

    def past_limits(self, sizes: Sizes) -> str | None:
        if sizes["H·D"] > MAX_WIDTH * sizes["H"]:
            return (
                f"the heads are {sizes['H·D'] // sizes['H']} wide, and the limit is {MAX_WIDTH}. "
                "Use more and narrower heads."
            )
        return super().past_limits(sizes)

    def saved_results(self, x: Shape, sizes: Sizes, element: Type) -> dict[str, tuple[Shape, Type]]:
        batch, side, heads = math.prod(x[:-3]), x[-2], sizes["H"]
        return {
            "attended": ((batch, side, side, heads, sizes["H·D"] // heads), element),
            "statistics": ((batch, side, heads, side, 2), Type.F32),
        }

    def record_forward(self, call: Call, is_saving: bool) -> Views:
        return (fused.forward if _fuses(call, is_saving) else general.forward)(call, is_saving)

    def record_backward(self, call: Call, dout: View, is_learning: bool) -> Gradients:
        return (fused.backward if _fuses(call, True) else general.backward)(call, dout, is_learning)

    def is_turned(self, options: Options) -> bool:
        return options.transposed

    def formula(self, xp: Any, options: Options, **inputs: Any) -> Any:
        def turned(tensor: Any, first: int) -> Any:
            return xp.swapaxes(tensor, first, first + 1) if options.transposed else tensor

        y, mask = norm(xp, inputs, "norm", turned(inputs["x"], -3), options.eps), inputs.get("mask")
        by_head = *y.shape[:-1], len(inputs["bias_weight"]), -1
        q, k, v = (linear(inputs, name, y).reshape(by_head) for name in "qkv")
        order = "...kqh->...hqk" if options.bias_transposed else "...qkh->...hqk"
        bias = xp.einsum(order, linear(inputs, "bias", y))[..., None, :, :, :]
        mask = None if mask is None else turned(mask, -2)[..., None, None, :]
        attended = formula(xp, q, k, v, bias, mask).reshape((*y.shape[:-1], -1))
        update = linear(inputs, "out", attended * sigmoid(xp, linear(inputs, "gate", y)))
        return self.added(options, inputs, turned(update, -3))

    def trial_sizes(self, channels: int, is_fused: bool) -> Sizes:
        return {"H": channels // 64, "H·D": channels} if is_fused else {"H": 2, "H·D": 64}


def _fuses(call: Call, is_training: bool) -> bool:
    fits = (
        len(call.weight("q_weight")) == call.channels
        and len(call.weight("bias_weight")) <= MAX_HEADS
    )
    return fits and has_fused_kernels(call, is_training)


OP = SelfAttention()
_STEMS = ("qkv", "attended"), ("attended_backward", "gradient_of_x")
KERNELS = KernelSet(OP.name, (abi.Problem,), partial(units.units_of_layer, OP.name, *_STEMS))

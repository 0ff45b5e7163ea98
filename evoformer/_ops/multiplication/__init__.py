"""The triangle multiplicative update: AlphaFold 2's algorithms 11 and 12.

The incoming update is the outgoing one on transposed tensors, with the two sides exchanged.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from evoformer._ops.fused import units
from evoformer._ops.fused.steps import has_fused_kernels
from evoformer._ops.layer.call import Call, Gradients, Options
from evoformer._ops.layer.formulas import linear, norm, sigmoid
from evoformer._ops.layer.op import Layer, Sizes
from evoformer._ops.multiplication import abi, fused, general
from evoformer._ops.multiplication.triangles import padded_side
from evoformer._ops.op import KernelSet, UnitSource, unit
from evoformer._ops.tokenwise.abi import MAX_CHANNELS
from evoformer._program.recorder import Views
from evoformer._program.view import Shape, View
from evoformer.archs.families import Family
from evoformer.runtime.abi import Type


class Multiplication(Layer):
    name, function = "multiplication", "triangle_multiplicative_update"
    saved, kept = ("product",), ("edges",)
    takes_pairs = True
    axes = abi.AXES
    required = ("p_in_weight", "g_in_weight", "p_out_weight", "g_out_weight")
    origin = "C is the last axis of x, and hidden that of p_out_weight"
    vectorised = {"hidden": ("the last axis of p_out_weight", MAX_CHANNELS)}
    fused_channels = units.CHANNELS, units.TF32_CHANNELS

    def measure(self, shapes: Mapping[str, Shape]) -> Sizes:
        hidden = shapes["p_out_weight"][1]
        return {"hidden": hidden, "2·hidden": 2 * hidden}

    def saved_results(self, x: Shape, sizes: Sizes, element: Type) -> dict[str, tuple[Shape, Type]]:
        side = padded_side(x[-2])
        return {"product": ((sizes["hidden"], math.prod(x[:-3]) * side * side), element)}

    def record_forward(self, call: Call, is_saving: bool) -> Views:
        return (fused.forward if _fuses(call, is_saving) else general.forward)(call, is_saving)

    def record_backward(self, call: Call, dout: View, is_learning: bool) -> Gradients:
        return (fused.backward if _fuses(call, True) else general.backward)(call, dout, is_learning)

    def formula(self, xp: Any, options: Options, **inputs: Any) -> Any:
        x, mask, eps = inputs["x"], inputs.get("mask"), options.eps
        y = norm(xp, inputs, "norm_in", x, eps)
        edges = linear(inputs, "p_in", y) * sigmoid(xp, linear(inputs, "g_in", y))
        edges = edges if mask is None else edges * mask[..., None]
        hidden = edges.shape[-1] // 2
        terms = "...kic,...kjc->...ijc" if options.transposed else "...ikc,...jkc->...ijc"
        product = xp.einsum(terms, edges[..., :hidden], edges[..., hidden:])
        value = linear(inputs, "p_out", norm(xp, inputs, "norm_out", product, eps))
        return self.added(options, inputs, value * sigmoid(xp, linear(inputs, "g_out", y)))

    def trial_sizes(self, channels: int, is_fused: bool) -> Sizes:
        hidden = channels if is_fused else 40
        return {"hidden": hidden, "2·hidden": 2 * hidden}


def _fuses(call: Call, is_training: bool) -> bool:
    is_square = call.weight("p_out_weight").shape[1] == call.channels
    return is_square and has_fused_kernels(call, is_training)


def _units(family: Family) -> Iterator[UnitSource]:
    yield unit("multiplication_shrinkage", "multiplication/shrinkage.cu", ("find",))
    backward = "edges_backward", "product_backward"
    yield from units.units_of_layer("multiplication", ("edges", "product"), backward, family)


OP = Multiplication()
KERNELS = KernelSet("multiplication", (abi.Problem, abi.Shrinkage), _units)

"""The triangle multiplicative update: AlphaFold 2's algorithms 11 and 12.

Projecting as weight @ y.T gives each channel a plane of its own, which is what the batched product
wants, so nothing is ever transposed. The incoming update is the outgoing one on transposed streams,
with the two sides' weights exchanged.

Peak memory is four matrices of x's size in the forward pass, and six more than the output and the
saved product in the backward. For that, the backward pass projects one side twice.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from evoformer._ops.pair_layers.bands import Bands
from evoformer._ops.pair_layers.fused import multiplication as fused
from evoformer._ops.pair_layers.layer import Call, Gradients, Layer, Shape, Weights
from evoformer._ops.pair_layers.stages import aligned, wide
from evoformer._ops.pair_layers.triangles import Triangles, padded_side


def _forward(call: Call, is_saving: bool) -> Sequence[Tensor]:
    stages, t = call.stages, Triangles(call)
    if call.is_lean and not is_saving:
        Bands(t).run()
        return []
    y = t.norm()
    gated, both = t.project(t.left, y)
    left = t.planes()
    stages.gate(gated, left)
    del gated, both
    right, product = t.edges(t.right, y)
    if is_saving:
        product = t.planes()
    t.multiply("abT", left, right, product)
    saved = [product] if is_saving else []

    normalised = left
    stages.plane_norm(product, t.norm_out, normalised)
    del left, right, product
    output = t.output(stages.product(normalised.T, t.out_weight.T), y)
    del normalised, y
    stages.finish(output, t.grid, call.residual(call.x), call.result_stream())
    return saved


def _backward(call: Call, dout: Tensor, saved: Sequence[Tensor], is_learning: bool) -> Gradients:
    stages, t = call.stages, Triangles(call)
    product, norm_out = aligned(saved[0].contiguous()), t.norm_out
    gradients: Gradients = {}
    y = t.norm()

    # The output's gate and projection.
    normalised = t.planes()
    stages.plane_norm(product, norm_out, normalised)
    dvalue = stages.product(normalised.T, t.out_weight.T)
    output = t.output(dvalue, y)
    stages.finish_backward(output, t.grid, dout, dvalue)
    assert output.gate is not None
    if is_learning:
        gradients |= call.linear_gradients("p_out", dvalue, normalised.T)
        gradients |= call.linear_gradients("g_out", output.gate, y)
    dy = stages.product(output.gate, t.gate_weight)
    dproduct = stages.product(t.out_weight.T, dvalue.T, out=normalised)
    del output, dvalue, normalised
    sums = stages.plane_norm_backward(product, norm_out, dproduct)
    gradients["norm_out_weight"], gradients["norm_out_bias"] = sums

    by_side: dict[int, Gradients] = {}

    def differentiate_side(side: int, dedges: Tensor, edges: Tensor | None) -> None:
        gated, both = t.project(side, y)
        dvalue, dgate = both.chunk(2)
        stages.gate_backward(gated, dedges, dvalue, dgate, edges)
        stages.add_product(dy, both.T, t.side_weights[side])
        if is_learning:
            by_side[side] = _side_gradients(call, both, y)

    # product = left @ right.T, so each side's gradient needs the other side.
    dright = t.planes()
    left = t.edges(t.left, y)[0]
    t.multiply("aTb", dproduct, left, dright)
    del left
    right = dright
    differentiate_side(t.right, dright, right)
    dleft = t.planes()
    t.multiply("ab", dproduct, right, dleft)
    del dright, right, dproduct
    differentiate_side(t.left, dleft, None)
    del dleft
    if is_learning:
        gradients |= {name: torch.cat([by_side[0][name], by_side[1][name]]) for name in by_side[0]}

    gradients["norm_in_weight"], gradients["norm_in_bias"] = stages.norm_backward(
        call.x, t.grid, call.norm("norm_in"), dy, call.residual(dout), call.result_stream()
    )
    return gradients


def _side_gradients(call: Call, dprojections: Tensor, y: Tensor) -> Gradients:
    gradients = {}
    weights = call.stages.sum_over_tokens(dprojections.T, y).chunk(2)
    for name, weight, planes in zip("pg", weights, dprojections.chunk(2), strict=True):
        gradients[f"{name}_in_weight"] = weight
        if call.weights[f"{name}_in_bias"] is not None:
            gradients[f"{name}_in_bias"] = planes.sum(1, dtype=wide(planes.dtype))
    return gradients


def _measure(weights: Weights) -> dict[str, int]:
    assert weights["p_out_weight"] is not None
    hidden = weights["p_out_weight"].shape[1]
    return {"hidden": hidden, "2·hidden": 2 * hidden}


def _saved(x: Shape, sizes: dict[str, int], dtype: torch.dtype) -> list[tuple[Shape, torch.dtype]]:
    return [((sizes["hidden"], math.prod(x[:-3]) * padded_side(x[-2]) * padded_side(x[-2])), dtype)]


MULTIPLICATION = Layer(
    name="triangle_multiplicative_update",
    takes_pairs=True,
    axes={
        "norm_in_weight": ("C",),
        "norm_in_bias": ("C",),
        "p_in_weight": ("2·hidden", "C"),
        "p_in_bias": ("2·hidden",),
        "g_in_weight": ("2·hidden", "C"),
        "g_in_bias": ("2·hidden",),
        "norm_out_weight": ("hidden",),
        "norm_out_bias": ("hidden",),
        "p_out_weight": ("C", "hidden"),
        "p_out_bias": ("C",),
        "g_out_weight": ("C", "C"),
        "g_out_bias": ("C",),
    },
    required=("p_in_weight", "g_in_weight", "p_out_weight", "g_out_weight"),
    measure=_measure,
    origin="C is the last axis of x, and hidden that of p_out_weight",
    forward=_forward,
    backward=_backward,
    saved=_saved,
    saved_count=1,
    fused=fused.PASSES,
)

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

from evoformer._ops.layers.abi import Activation
from evoformer._ops.layers.layer import Call, Gradients, Layer, Shape, Weights
from evoformer._ops.layers.plan import Grid
from evoformer._ops.layers.stages import Gated, aligned, wide

# cuBLAS is several times slower on planes whose side is not a multiple of 8, and best from 16.
_SIDE_STEP = 16
# Edges of 16 times this still have a product that fits.
_LARGEST_FLOAT16_EDGE = 15.0


def _padded(side: int) -> int:
    return (side + _SIDE_STEP - 1) // _SIDE_STEP * _SIDE_STEP


class _Triangles:
    """What both passes start with."""

    def __init__(self, call: Call) -> None:
        self.call, self.stages = call, call.stages
        batch, side, _, channels = call.x.shape
        self.grid = Grid(batch, _padded(side), _padded(side))
        self.hidden = call.weight("p_out_weight").shape[1]
        self.left, self.right = (1, 0) if call.options.is_transposed else (0, 1)

        # For each side, the value's weights and then the gate's.
        halves = [call.weight(f"{n}_in_weight").reshape(2, self.hidden, channels) for n in "pg"]
        self.side_weights = torch.cat(halves, 1).to(self.stages.dtype)
        self.out_weight, self.gate_weight = call.matrix("p_out_weight"), call.matrix("g_out_weight")
        self.keep, self.norm_out, self.scale = self._keep(side), call.norm("norm_out"), 1.0
        if self.stages.dtype is torch.float16:
            # A sum over all tokens can overflow. So the product is stored as a mean, and large
            # edges shrink with the mask. The norm that follows undoes both.
            shrink = _shrinkage(call)
            assert self.keep is not None
            self.keep.mul_(shrink)
            self.norm_out, self.scale = self.norm_out._replace(eps_factor=shrink**4), float(side)
        self.y = self.stages.norm(call.x, self.grid, call.norm("norm_in"))

    def planes(self) -> Tensor:
        return self.stages.empty(self.hidden, self.grid.tokens())

    def project(self, side: int) -> tuple[Gated, Tensor]:
        """One side's edges before their gate, and the matrix that holds the value and the gate."""
        both = self.stages.product(self.side_weights[side], self.y.T)
        value, gate = both.chunk(2)
        bias, gate_bias = (self._half(f"{name}_in_bias", side) for name in "pg")
        return Gated(value, bias, gate, gate_bias, Activation.SIGMOID, True, self.keep), both

    def edges(self, side: int) -> tuple[Tensor, Tensor]:
        """One side's edges, and spare planes that share their allocation."""
        gated, both = self.project(side)
        edges, spare = both.chunk(2)
        self.stages.gate(gated, edges)
        return edges, spare

    def squares(self, planes: Tensor) -> Tensor:
        return planes.view(-1, self.grid.rows, self.grid.columns)

    def output(self, value: Tensor) -> Gated:
        weights = self.call.weights
        gate = self.stages.product(self.y, self.gate_weight.T)
        bias, gate_bias, mask = weights["p_out_bias"], weights["g_out_bias"], self.call.update_mask
        return Gated(value, bias, gate, gate_bias, Activation.SIGMOID, update_mask=mask)

    def _half(self, name: str, side: int) -> Tensor | None:
        bias = self.call.weights[name]
        return None if bias is None else bias.chunk(2)[side]

    def _keep(self, side: int) -> Tensor | None:
        """The mask on the grid, which also keeps the padding out of the product."""
        mask, is_padded = self.call.mask, side < self.grid.rows
        if mask is None and not is_padded and self.stages.dtype is not torch.float16:
            return None
        keep = self.stages.empty(*self.grid)
        if is_padded:
            keep.zero_()
        keep[:, :side, :side] = 1 if mask is None else mask
        return keep.view(-1)


def _shrinkage(call: Call) -> Tensor:
    """The power of two, at most 1, that brings the largest edges' usual size within the limit.

    It follows from the weights, and stays on their device, so the host waits for nothing.
    """
    norm, weight = call.norm("norm_in"), call.weight("p_in_weight").float()
    size: Tensor = (weight if norm.weight is None else weight * norm.weight).norm(dim=1)
    if norm.bias is not None:
        size += (weight * norm.bias).sum(1).abs()
    if (bias := call.weights["p_in_bias"]) is not None:
        size += bias.abs()
    excess = (size.amax().float() / _LARGEST_FLOAT16_EDGE).clamp(1, 2**14)
    return excess.log2().ceil().neg().exp2()


def _forward(call: Call, is_saving: bool) -> Sequence[Tensor]:
    stages, t = call.stages, _Triangles(call)
    gated, both = t.project(t.left)
    left = t.planes()
    stages.gate(gated, left)
    del gated, both
    right, product = t.edges(t.right)
    if is_saving:
        product = t.planes()
    stages.batched_product(t.squares(left), t.squares(right).mT, t.squares(product), 1 / t.scale)
    saved = [product] if is_saving else []

    normalised = left
    stages.plane_norm(product, t.scale, t.norm_out, normalised)
    del left, right, product
    output = t.output(stages.product(normalised.T, t.out_weight.T))
    del normalised
    stages.finish(output, t.grid, call.residual(call.x), call.result_stream())
    return saved


def _backward(call: Call, dout: Tensor, saved: Sequence[Tensor], is_learning: bool) -> Gradients:
    stages, t = call.stages, _Triangles(call)
    product, norm_out = aligned(saved[0].contiguous()), t.norm_out
    gradients: Gradients = {}

    # The output's gate and projection.
    normalised = t.planes()
    stages.plane_norm(product, t.scale, norm_out, normalised)
    dvalue = stages.product(normalised.T, t.out_weight.T)
    output = t.output(dvalue)
    stages.finish_backward(output, t.grid, dout, dvalue)
    assert output.gate is not None
    if is_learning:
        gradients |= call.linear_gradients("p_out", dvalue, normalised.T)
        gradients |= call.linear_gradients("g_out", output.gate, t.y)
    dy = stages.product(output.gate, t.gate_weight)
    dproduct = stages.product(t.out_weight.T, dvalue.T, out=normalised)
    del output, dvalue, normalised
    sums = stages.plane_norm_backward(product, t.scale, norm_out, dproduct)
    gradients["norm_out_weight"], gradients["norm_out_bias"] = sums

    by_side: dict[int, Gradients] = {}

    def differentiate_side(side: int, dedges: Tensor, edges: Tensor | None) -> None:
        gated, both = t.project(side)
        dvalue, dgate = both.chunk(2)
        stages.gate_backward(gated, dedges, dvalue, dgate, edges)
        stages.add_product(dy, both.T, t.side_weights[side])
        if is_learning:
            by_side[side] = _side_gradients(call, both, t.y)

    # product = left @ right.T, so each side's gradient needs the other side.
    dright = t.planes()
    left = t.edges(t.left)[0]
    stages.batched_product(t.squares(dproduct).mT, t.squares(left), t.squares(dright))
    del left
    right = dright
    differentiate_side(t.right, dright, right)
    dleft = t.planes()
    stages.batched_product(t.squares(dproduct), t.squares(right), t.squares(dleft))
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
    weights = call.stages.product(dprojections, y).chunk(2)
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
    return [((sizes["hidden"], math.prod(x[:-3]) * _padded(x[-2]) * _padded(x[-2])), dtype)]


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
)

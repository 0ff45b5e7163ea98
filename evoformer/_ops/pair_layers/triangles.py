"""The weights, the mask and the steps that every pass of the multiplication uses."""

import torch
from torch import Tensor

from evoformer._ops.pair_layers.abi import Activation
from evoformer._ops.pair_layers.layer import Call, Weights
from evoformer._ops.pair_layers.plan import Grid
from evoformer._ops.pair_layers.stages import Gated

# cuBLAS is several times slower on planes whose side is not a multiple of 8, and best from 16.
SIDE_STEP = 16
_LARGEST_FLOAT16 = 65504.0
# In deviations above its mean: as far as a gate is taken to open for a whole row of tokens.
_WIDEST_GATE = 4.0


def padded_side(side: int) -> int:
    return (side + SIDE_STEP - 1) // SIDE_STEP * SIDE_STEP


class Triangles:
    """What both passes start with."""

    def __init__(self, call: Call) -> None:
        self.call, self.stages = call, call.stages
        batch, rows, side, channels = call.x.shape
        self.grid = Grid(batch, padded_side(rows), padded_side(side))
        self.hidden = call.weight("p_out_weight").shape[1]
        is_incoming = call.shards.is_transposed if call.shards else call.options.is_transposed
        self.left, self.right = (1, 0) if is_incoming else (0, 1)

        # For each side, the value's weights and then the gate's.
        halves = [call.weight(f"{n}_in_weight").reshape(2, self.hidden, channels) for n in "pg"]
        self.side_weights = torch.cat(halves, 1).to(self.stages.dtype)
        self.out_weight, self.gate_weight = call.matrix("p_out_weight"), call.matrix("g_out_weight")
        self.keep = self._keep(rows, side)
        self.shrinkage = shrinkage(call.weights, side, self.stages.dtype)
        self.norm_out = call.norm("norm_out")._replace(shrinkage=self.shrinkage)

    def planes(self) -> Tensor:
        return self.stages.empty(self.hidden, self.grid.tokens())

    def norm(self) -> Tensor:
        return self.stages.norm(self.call.x, self.grid, self.call.norm("norm_in"))

    def project(self, side: int, y: Tensor, out: Tensor | None = None) -> tuple[Gated, Tensor]:
        """One side's edges before their gate, and the matrix that holds the value and the gate."""
        both = self.stages.product(self.side_weights[side], y.T, out)
        value, gate = both.chunk(2)
        bias, gate_bias = (self._half(f"{name}_in_bias", side) for name in "pg")
        gated = Gated(value, bias, gate, gate_bias, Activation.SIGMOID, True, self.keep)
        return gated._replace(shrinkage=self.shrinkage), both

    def edges(self, side: int, y: Tensor) -> tuple[Tensor, Tensor]:
        """One side's edges, and spare planes that share their allocation."""
        gated, both = self.project(side, y)
        edges, spare = both.chunk(2)
        self.stages.gate(gated, edges)
        return edges, spare

    def multiply(self, form: str, a: Tensor, b: Tensor, out: Tensor) -> None:
        """Channel by channel. `form` is "ab", with "T" after a side that is transposed."""

        def product(a: Tensor, b: Tensor, out: Tensor) -> None:
            a, b = a.mT if form[1] == "T" else a, b.mT if form[-1] == "T" else b
            self.stages.batched_product(a, b, out)

        if self.call.shards is None:
            product(*(planes.view(-1, *self.grid[1:]) for planes in (a, b, out)))
        else:
            a, b, out = (planes.view(-1, *self.grid) for planes in (a, b, out))
            self.call.shards.multiply(a, b, out, product)

    def output(self, value: Tensor, y: Tensor, out: Tensor | None = None) -> Gated:
        weights = self.call.weights
        gate = self.stages.product(y, self.gate_weight.T, out)
        bias, gate_bias, mask = weights["p_out_bias"], weights["g_out_bias"], self.call.update_mask
        return Gated(value, bias, gate, gate_bias, Activation.SIGMOID, update_mask=mask)

    def _half(self, name: str, side: int) -> Tensor | None:
        bias = self.call.weights[name]
        return None if bias is None else bias.chunk(2)[side]

    def _keep(self, rows: int, side: int) -> Tensor | None:
        """The mask on the grid, which also keeps the padding out of the product."""
        mask, is_padded = self.call.mask, (rows, side) != self.grid[1:]
        if mask is None and not is_padded:
            return None
        keep = self.stages.empty(*self.grid)
        if is_padded:
            keep.zero_()
        keep[:, :rows, :side] = 1 if mask is None else mask
        return keep.view(-1)


def shrinkage(weights: Weights, side: int, dtype: torch.dtype) -> Tensor | None:
    """In float16, the power of two, at most 1, at which the edges' product cannot overflow.

    It follows from the weights, and stays on their device, so the host waits for nothing.
    """
    if dtype is not torch.float16:
        return None
    (value_spread, value), (gate_spread, gate) = (_reach(weights, n) for n in ("p_in", "g_in"))
    assert weights["p_in_weight"] is not None
    # No standardised token is longer than the root of its number of channels.
    largest = value.abs().add_(value_spread, alpha=weights["p_in_weight"].shape[1] ** 0.5)
    left, right = largest.mul_(gate.add(gate_spread, alpha=_WIDEST_GATE).sigmoid_()).chunk(2)
    excess = (left * right).amax().mul_(side / _LARGEST_FLOAT16).clamp_(1, 2.0**40)
    return excess.log2_().mul_(-0.5).floor_().exp2_()


def _reach(weights: Weights, linear: str) -> tuple[Tensor, Tensor]:
    """Each output's deviation and mean, for standardised tokens that point any way."""
    weight, bias = weights[f"{linear}_weight"], weights[f"{linear}_bias"]
    gain, offset = weights["norm_in_weight"], weights["norm_in_bias"]
    assert weight is not None
    weight = weight.float()
    spread: Tensor = (weight if gain is None else weight * gain.float()).norm(dim=1)
    mean = torch.zeros_like(spread) if offset is None else (weight * offset.float()).sum(1)
    return spread, mean if bias is None else mean.add_(bias)

"""The triangle attention layer: AlphaFold 2's algorithms 13 and 14.

One product gives q, k, v and the gate side by side, and attention reads them there by strides.
Their gradients are written side by side too, with the pair bias's, so one product gives dy.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from evoformer._ops.attention import passes as attention
from evoformer._ops.pair_layers.abi import Activation
from evoformer._ops.pair_layers.fused import self_attention as fused
from evoformer._ops.pair_layers.layer import (
    LEAN_SHARE,
    Call,
    Gradients,
    Layer,
    Shape,
    Weights,
    front,
)
from evoformer._ops.pair_layers.plan import Grid
from evoformer._ops.pair_layers.stages import Gated, aligned
from evoformer._torch import placement, precision

_PROJECTED = ("q", "k", "v", "gate")
# The pair bias takes a multiple of this many columns, so that every line starts a 32-byte sector.
_BIAS_STEP = 16
# Below this the update stays in the cache, and rows are too short for a batched product.
SMALLEST_ADDED_STRAIGHT = 2**24


class _Operands(NamedTuple):
    """In the order of attention's arguments."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor
    mask: Tensor | None


class _Projections:
    def __init__(self, call: Call) -> None:
        self.call, self.stages = call, call.stages
        self.grid = Grid(*call.x.shape[:3])
        self.heads, channels = call.weight("bias_weight").shape
        self.hidden = len(call.weight("q_weight"))
        parts = [call.weight(f"{name}_weight") for name in (*_PROJECTED, "bias")]
        parts.append(parts[0].new_zeros(-self.heads % _BIAS_STEP, channels))
        self.weight = torch.cat(parts).to(self.stages.dtype)
        self.main_weight, self.bias_weight = self.weight.tensor_split([4 * self.hidden])
        self.mask = fused.key_mask(call)
        self.flags = precision.flags(self.weight.dtype)
        # Softmax ignores what a row's keys share, but it magnifies the rounding of the logits'
        # gradient. Only float32 rounds so little else that this would show.
        self.centres_keys = self.stages.dtype is torch.float32

    def project(self, y: Tensor, is_training: bool) -> tuple[_Operands, Tensor, Tensor | None]:
        """Attention's operands, the gate and, in training, the means that v has lost."""
        bias = self.by_pair(self.stages.product(y, self.bias_weight.T))
        gathered = self.call.shards.gather_rows(bias) if self.call.shards else None
        *qkv, gate = self.stages.product(y, self.main_weight.T).chunk(4, 1)
        means = self.stages.centre(qkv[2], self.grid, self.mask) if is_training else None
        if is_training and self.centres_keys:
            self.stages.centre(qkv[1], self.grid, self.mask)
        q, k, v = map(self.by_head, qkv)
        bias = self.as_pair_bias(gathered() if gathered else bias)
        return _Operands(q, k, v, bias, fused.over_heads(self.mask)), gate, means

    def by_head(self, matrix: Tensor) -> Tensor:
        return matrix.view(*self.grid, self.heads, -1)

    def by_pair(self, matrix: Tensor) -> Tensor:
        """The pair bias, or its gradient, as [batch, rows, columns, heads]."""
        return matrix.view(*self.grid, -1)[..., : self.heads]

    def as_pair_bias(self, by_pair: Tensor) -> Tensor:
        bias = by_pair.permute(0, 3, 1, 2).unsqueeze(1)
        return bias.mT if self.call.options.is_bias_transposed else bias

    def gated(self, attended: Tensor, gate: Tensor, means: Tensor | None = None) -> Gated:
        gate_bias = self.call.weights["gate_bias"]
        return Gated(attended, None, gate, gate_bias, Activation.SIGMOID, means=means)


def _forward(call: Call, is_saving: bool) -> Sequence[Tensor]:
    stages, p = call.stages, _Projections(call)
    if call.is_lean and not is_saving:
        _forward_by_rows(call, p)
        return []
    operands, gate, means = p.project(stages.norm(call.x, p.grid, call.norm("norm")), is_saving)
    attended, statistics = attention.forward(
        *operands, None, "tokens", p.flags, is_saving, stages.place
    )
    saved = [] if statistics is None else [attended, statistics]

    attended = attended.view(-1, p.hidden)
    gated = stages.empty(*attended.shape) if is_saving else attended
    stages.gate(p.gated(attended, gate, means), gated)
    del operands, gate
    out_weight = call.matrix("out_weight").T
    if _adds_straight_into_x(call):
        stages.add_product(call.x[0], gated.view(*p.grid[1:], -1), out_weight)
        return saved
    update = stages.product(gated, out_weight)
    output = Gated(update, call.weights["out_bias"], update_mask=call.update_mask)
    stages.finish(output, p.grid, call.residual(call.x), call.result_stream())
    return saved


def _adds_straight_into_x(call: Call) -> bool:
    """Whether the last product can end a call in place, so that the update is never stored."""
    is_plain = call.update_mask is None and call.weights["out_bias"] is None
    is_one_large_pair = len(call.x) == 1 and call.elements >= SMALLEST_ADDED_STRAIGHT
    is_in_place = call.result is not None and call.result.dtype is call.stages.dtype
    return is_plain and is_one_large_pair and is_in_place


def _forward_by_rows(call: Call, p: _Projections) -> None:
    """The lean pass. Once the pair bias is known, each row needs only itself."""
    stages, (batch, side, _, channels) = call.stages, call.x.shape
    # The bias is held whole, and attention stages a float32 copy.
    room = LEAN_SHARE * call.x.numel() - (batch + 2.5) * p.heads * side**2
    count = min(max(int(room // ((channels + 5 * p.hidden) * side)), 1), side)
    count = math.ceil(side / math.ceil(side / count))
    grid, out_weight = Grid(1, count, side), call.matrix("out_weight")
    y = stages.empty(grid.tokens(), channels)
    projections = stages.empty(grid.tokens(), max(4 * p.hidden, len(p.bias_weight)))
    bias = stages.empty(*p.grid, p.heads)
    # Every block has one shape, so attention's own memory serves them all.
    place = stages.place and placement.reusing(stages.place)

    def blocks() -> Iterator[tuple[tuple[slice, slice], int]]:
        """With y filled in. The last block repeats some rows, and they are counted."""
        for entry, start in itertools.product(range(batch), range(0, side, count)):
            first = min(start, side - count)
            rows = slice(entry, entry + 1), slice(first, first + count)
            stages.norm(call.x[rows], grid, call.norm("norm"), y)
            yield rows, start - first

    for rows, _ in blocks():
        wide = front(projections.view(-1), len(y), len(p.bias_weight))
        bias[rows] = stages.product(y, p.bias_weight.T, wide).view(*grid, -1)[..., : p.heads]
    pair_bias = p.as_pair_bias(bias)

    for (entries, span), repeated in blocks():
        both = front(projections.view(-1), len(y), 4 * p.hidden)
        *qkv, gate = stages.product(y, p.main_weight.T, both).chunk(4, 1)
        q, k, v = (matrix.view(*grid, p.heads, -1) for matrix in qkv)
        mask = None if p.mask is None else fused.over_heads(p.mask[entries, span])
        attended, _statistics = attention.forward(
            q, k, v, pair_bias[entries], mask, None, "tokens", p.flags, False, place
        )
        stages.gate(p.gated(attended.view(-1, p.hidden), gate), gate)
        update = stages.product(gate, out_weight.T, y)[repeated * side :]
        fresh = entries, slice(span.start + repeated, span.stop)
        output = Gated(update, call.weights["out_bias"])
        call.finish_rows(output, Grid(1, count - repeated, side), fresh)


def _backward(call: Call, dout: Tensor, saved: Sequence[Tensor], is_learning: bool) -> Gradients:
    stages, p = call.stages, _Projections(call)
    attended, statistics = aligned(saved[0].contiguous()), saved[1]
    gradients: Gradients = {}
    y = stages.norm(call.x, p.grid, call.norm("norm"))
    operands, gate, means = p.project(y, is_training=True)
    dprojections = stages.empty(len(y), len(p.weight))
    widths = [p.hidden] * 4 + [len(p.bias_weight)]
    dq, dk, dv, dgate, dbias = dprojections.split(widths, 1)

    # The output's projection and gate. The gated values take the gate's place.
    dupdate = call.as_matrix(dout, p.grid, call.update_mask)
    dattended = stages.product(dupdate, call.matrix("out_weight"))
    gated = p.gated(attended.view(-1, p.hidden), gate, means)
    stages.gate_backward(gated, dattended, dattended, dgate, gate if is_learning else None)
    if is_learning:
        gradients |= call.linear_gradients("out", dupdate, gate) | call.bias_gradient("gate", dgate)
    del dupdate, gated, gate

    into = p.by_head(dq), p.by_head(dk), p.by_head(dv)
    dpair_bias = attention.backward(
        p.by_head(dattended), *operands, attended, statistics,
        None, "tokens", p.flags, True, False, into,
    )[3]  # fmt: skip
    assert dpair_bias is not None
    dbias = p.by_pair(dbias.zero_())
    if call.shards:
        call.shards.sum_rows(dpair_bias[:, 0].permute(0, 2, 3, 1), dbias)
    else:
        p.as_pair_bias(dbias).copy_(dpair_bias)
    del operands, dattended, dpair_bias

    if is_learning:
        *dweights, dbias_weight = stages.sum_over_tokens(dprojections, y).split(widths)
        gradients |= {f"{n}_weight": d for n, d in zip(_PROJECTED, dweights, strict=True)}
        gradients["bias_weight"] = dbias_weight[: p.heads]
    if is_learning and p.centres_keys:  # these gradients sum to zero along each row
        stages.centre(y, p.grid, p.mask)
        gradients["k_weight"] = stages.sum_over_tokens(dk, y)
        if not call.options.is_bias_transposed:
            gradients["bias_weight"] = stages.sum_over_tokens(dprojections[:, -widths[-1] :], y)[
                : p.heads
            ]
    dy = stages.product(dprojections, p.weight, out=y)
    gradients["norm_weight"], gradients["norm_bias"] = stages.norm_backward(
        call.x, p.grid, call.norm("norm"), dy, call.residual(dout), call.result_stream()
    )
    return gradients


def _measure(weights: Weights) -> dict[str, int]:
    assert weights["q_weight"] is not None and weights["bias_weight"] is not None
    return {"H": weights["bias_weight"].shape[0], "H·D": weights["q_weight"].shape[0]}


def _saved(x: Shape, sizes: dict[str, int], dtype: torch.dtype) -> list[tuple[Shape, torch.dtype]]:
    batch, side, heads = math.prod(x[:-3]), x[-2], sizes["H"]
    attended = batch, side, side, heads, sizes["H·D"] // heads
    return [(attended, dtype), ((batch, side, heads, side, 2), torch.float32)]


SELF_ATTENTION = Layer(
    name="triangle_self_attention",
    takes_pairs=True,
    axes={
        "norm_weight": ("C",),
        "norm_bias": ("C",),
        "q_weight": ("H·D", "C"),
        "k_weight": ("H·D", "C"),
        "v_weight": ("H·D", "C"),
        "bias_weight": ("H", "C"),
        "gate_weight": ("H·D", "C"),
        "gate_bias": ("H·D",),
        "out_weight": ("C", "H·D"),
        "out_bias": ("C",),
    },
    required=("q_weight", "k_weight", "v_weight", "bias_weight", "gate_weight", "out_weight"),
    measure=_measure,
    origin="C is the last axis of x, H the first of bias_weight, and H·D the first of q_weight",
    forward=_forward,
    backward=_backward,
    saved=_saved,
    saved_count=2,
    fused=fused.PASSES,
)

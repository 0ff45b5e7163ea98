"""The attention layer as two kernels around attention itself."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from evoformer._ops.attention import passes as attention
from evoformer._ops.pair_layers.fused.abi import MAX_HEADS, Stage
from evoformer._ops.pair_layers.fused.stages import FusedStages, line_sums
from evoformer._ops.pair_layers.layer import LEAN_SHARE, Call, Gradients
from evoformer._ops.pair_layers.plan import Grid
from evoformer._ops.pair_layers.stages import aligned

_STRIP = 16  # planes hold a multiple of this many tokens


def fits(sizes: dict[str, int]) -> bool:
    return sizes["H·D"] == sizes["C"] and sizes["H"] <= MAX_HEADS


class _Projections(FusedStages):
    def __init__(self, call: Call, is_backward: bool = False) -> None:
        self.heads = len(call.weight("bias_weight"))
        super().__init__(call, is_backward, self.heads)
        self.grid = Grid(*call.x.shape[:3])
        self.mask = None if call.mask is None else call.mask[:, :, None, None]

    def bias_planes(self) -> Tensor:
        return self.empty(self.heads, -(-self.grid.tokens() // _STRIP) * _STRIP)

    def project(self) -> tuple[Tensor, Tensor]:
        """q, k and v side by side, and the pair bias's planes."""
        qkv, planes = self.empty(self.grid.tokens(), 3 * self.channels), self.bias_planes()
        self.launch(
            Stage.QKV,
            self.grid,
            0,
            3 * self.channels,
            x=self.call.x,
            projections=qkv,
            planes=planes,
        )
        return qkv, planes

    def by_head(self, matrix: Tensor, grid: Grid) -> Sequence[Tensor]:
        """Each of the tensors that lie side by side, as attention takes it."""
        return matrix.view(*grid, -1, self.heads, self.channels // self.heads).unbind(3)

    def pair_bias(self, planes: Tensor) -> Tensor:
        batch, side, _ = self.grid
        steps = (1, side) if self.call.options.is_bias_transposed else (side, 1)
        strides = side * side, 0, planes.stride(0), *steps
        return planes.as_strided((batch, 1, self.heads, side, side), strides)


def forward(call: Call, is_saving: bool) -> Sequence[Tensor]:
    p = _Projections(call)
    if call.is_lean and not is_saving:
        _forward_by_rows(call, p)
        return []
    qkv, planes = p.project()
    q, k, v = p.by_head(qkv, p.grid)
    attended, statistics = attention.forward(
        q, k, v, p.pair_bias(planes), p.mask, None, "tokens", 0, is_saving
    )
    saved = [] if statistics is None else [attended, statistics, qkv, planes]
    del q, k, v, qkv
    p.launch(
        Stage.ATTENDED, p.grid, x=call.x, attended=attended.view(-1, p.channels),
        update_mask=call.update_mask, result=call.result_stream(),
    )  # fmt: skip
    return saved


def _forward_by_rows(call: Call, p: _Projections) -> None:
    """The lean pass. Once the pair bias is known, each row needs only itself."""
    batch, side, _, channels = call.x.shape
    # The bias is held whole, and attention stages a float32 copy.
    room = LEAN_SHARE * call.x.numel() - (batch + 2.5) * p.heads * side**2
    count = min(max(int(room // (4.1 * channels * side)), 1), side)
    count = math.ceil(side / math.ceil(side / count))
    grid = Grid(1, count, side)
    qkv, planes = p.empty(grid.tokens(), 3 * channels), p.bias_planes()
    p.launch(Stage.QKV, p.grid, x=call.x, planes=planes)
    (q, k, v), bias = p.by_head(qkv, grid), p.pair_bias(planes)

    # Every block has one shape, so attention's own memory serves them all. The last repeats rows.
    for entry, start in itertools.product(range(batch), range(0, side, count)):
        entries, first = slice(entry, entry + 1), min(start, side - count)
        rows, fresh = (entries, slice(first, first + count)), (entries, slice(start, first + count))
        p.launch(Stage.QKV, grid, 0, 3 * channels, x=call.x[rows], projections=qkv)
        mask = None if p.mask is None else p.mask[rows]
        attended, _statistics = attention.forward(
            q, k, v, bias[entries], mask, None, "tokens", 0, False, p.allocate
        )
        p.launch(
            Stage.ATTENDED, Grid(1, first + count - start, side), x=call.x[fresh],
            attended=attended.view(-1, channels)[(start - first) * side :],
            update_mask=None if call.update_mask is None else call.update_mask[fresh],
            result=call.result_stream()[fresh],
        )  # fmt: skip


def backward(call: Call, dout: Tensor, saved: Sequence[Tensor], is_learning: bool) -> Gradients:
    p = _Projections(call, is_backward=True)
    tokens, channels = p.grid.tokens(), p.channels
    attended, statistics = aligned(saved[0].contiguous()), saved[1]
    dprojections, dattended = p.empty(tokens, 4 * channels), p.empty(tokens, channels)
    gradients: Gradients = {}
    standardised = gated = unwritten = None
    if is_learning:
        standardised, gated = p.empty(tokens, channels), p.empty(tokens, channels)
        dupdate, unwritten = p.dupdate(dout, call.update_mask)
    p.launch(
        Stage.ATTENDED, p.grid, x=call.x, dout=dout, update_mask=call.update_mask,
        attended=attended.view(-1, channels), dhidden=dattended, dprojections=dprojections,
        hidden=gated, standardised=standardised, dupdate=unwritten,
    )  # fmt: skip
    if gated is not None:
        gradients = call.linear_gradients("out", dupdate, gated)
        del dupdate, unwritten, gated

    qkv, planes = [aligned(t.contiguous()) for t in saved[2:]] or _Projections(call).project()
    (q, k, v), (dq, dk, dv, _) = p.by_head(qkv, p.grid), p.by_head(dprojections, p.grid)
    dbias = attention.backward(
        dattended.view(attended.shape), q, k, v, p.pair_bias(planes), p.mask, attended, statistics,
        None, "tokens", 0, True, False, (dq, dk, dv),
    )[3]  # fmt: skip
    assert dbias is not None
    del q, k, v, qkv, dattended
    dbias = (dbias.mT if call.options.is_bias_transposed else dbias)[:, 0].permute(0, 2, 3, 1)
    dbias_matrix = p.empty(tokens, MAX_HEADS)
    p.launch(
        Stage.QKV, p.grid, x=call.x, dout=dout, dprojections=dprojections, dbias=dbias,
        dhidden=dbias_matrix, result=call.result_stream(),
    )  # fmt: skip
    if standardised is None:
        return {}
    sums = p.empty(4 * channels + MAX_HEADS, channels, dtype=torch.float32)
    line_sums(dprojections, standardised, sums[:-MAX_HEADS])
    line_sums(dbias_matrix, standardised, sums[-MAX_HEADS:])
    return gradients | p.weight_gradients(Stage.QKV, sums, but="out")

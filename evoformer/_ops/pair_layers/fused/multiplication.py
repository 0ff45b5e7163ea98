"""The multiplication as two kernels around torch's batched product."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from evoformer._ops.pair_layers.fused.abi import STORED_MEAN, Stage
from evoformer._ops.pair_layers.fused.stages import FusedStages, line_sums
from evoformer._ops.pair_layers.layer import LEAN_SHARE, Call, Gradients, front
from evoformer._ops.pair_layers.plan import Grid
from evoformer._ops.pair_layers.stages import Norm, aligned
from evoformer._ops.pair_layers.triangles import SIDE_STEP, padded_side, shrinkage

_ALL = slice(None)
# A lean pass multiplies a band in this many parts, each of which takes the last one's place.
_PARTS = 4


def fits(sizes: dict[str, int]) -> bool:
    return sizes["hidden"] == sizes["C"]


class _Triangles(FusedStages):
    def __init__(self, call: Call, is_backward: bool = False) -> None:
        super().__init__(call, is_backward)
        batch, side = call.x.shape[:2]
        self.grid = Grid(batch, padded_side(side), padded_side(side))
        self.left, self.right = (1, 0) if call.options.is_transposed else (0, 1)
        self.mask = call.mask
        if self.mask is not None and self.mask.dtype not in (torch.bool, call.options.dtype):
            self.mask = self.mask.float()
        self.mask = None if self.mask is None else self.mask.resolve_neg()
        # As in the general path, float16 stores the product as a mean, of edges that may shrink.
        is_narrow = call.options.dtype is torch.float16
        self.shrinkage, self.scale = (shrinkage(call), float(side)) if is_narrow else (None, 1.0)

    def edges(self, grid: Grid, rows: tuple[slice, slice], first: int, planes: Tensor) -> Tensor:
        x, mask = self.call.x[rows], None if self.mask is None else self.mask[rows]
        self.launch(
            Stage.EDGES, grid, first, len(planes),
            x=x, mask=mask, shrinkage=self.shrinkage, planes=planes,
        )  # fmt: skip
        return planes

    def all_edges(self) -> Tensor:
        return self.edges(self.grid, (_ALL, _ALL), 0, self.planes(2))

    def finish(self, grid: Grid, rows: tuple[slice, slice], product: Tensor) -> None:
        call = self.call
        self.launch(
            Stage.PRODUCT, grid, scale=self.scale,
            x=call.x[rows], planes=product, shrinkage=self.shrinkage,
            update_mask=None if call.update_mask is None else call.update_mask[rows],
            result=call.result_stream()[rows],
        )  # fmt: skip

    def planes(self, count: int = 1) -> Tensor:
        return self.empty(count * self.channels, self.grid.tokens())

    def squares(self, planes: Tensor) -> Tensor:
        return planes.view(-1, *self.grid[1:])

    def sides(self, planes: Tensor) -> tuple[Tensor, Tensor]:
        both = self.squares(planes).chunk(2)
        return both[self.left], both[self.right]


def forward(call: Call, is_saving: bool) -> Sequence[Tensor]:
    t = _Triangles(call)
    if call.is_lean and not is_saving:
        _forward_by_bands(call, t)
        return []
    edges, product = t.all_edges(), t.planes()
    left, right = t.sides(edges)
    call.stages.batched_product(left, right.mT, t.squares(product), 1 / t.scale)
    saved = [product, edges] if is_saving else []
    del edges, left, right
    t.finish(t.grid, (_ALL, _ALL), product)
    return saved


def _forward_by_bands(call: Call, t: _Triangles) -> None:
    """The lean pass. Only the right edges are whole, and each band's product reads them all."""
    side, padded, channels = call.x.shape[1], t.grid.columns, t.channels
    part = channels // _PARTS
    room = (LEAN_SHARE * side**2 - padded**2) * channels / ((channels + part) * padded)
    count = math.ceil(padded / (max(room // SIDE_STEP, 1) * SIDE_STEP))
    height = padded_side(math.ceil(padded / count))
    right, memory = t.empty(channels, padded**2), t.empty((channels + part) * height * padded)

    for entry in range(len(call.x)):
        entries = slice(entry, entry + 1)
        t.edges(Grid(1, padded, padded), (entries, _ALL), t.right * channels, right)
        for first in range(0, padded, height):
            grid = Grid(1, min(height, padded - first), padded)
            rows = entries, slice(first, first + grid.rows)
            band = front(memory, channels + part, grid.tokens())
            left, product = t.edges(grid, rows, t.left * channels, band[part:]), band[:-part]
            for parts in zip(
                *(planes.split(part) for planes in (left, right, product)), strict=True
            ):
                a, b, out = (planes.view(part, -1, padded) for planes in parts)
                call.stages.batched_product(a, b.mT, out, 1 / t.scale)
            t.finish(grid, rows, product)


def backward(call: Call, dout: Tensor, saved: Sequence[Tensor], is_learning: bool) -> Gradients:
    t, product = _Triangles(call, is_backward=True), aligned(saved[0].contiguous())
    tokens, channels = t.grid.tokens(), t.channels
    common = {"x": call.x, "dout": dout, "shrinkage": t.shrinkage}
    dprojections, dproduct = t.empty(tokens, 5 * channels), t.planes()
    # The edges' gradients later take the place of these two.
    dedges = t.planes(2)
    dvalue, normalised = dedges.view(2, tokens, channels)
    t.launch(
        Stage.PRODUCT, t.grid, scale=t.scale, **common, update_mask=call.update_mask,
        planes=product, dplanes=dproduct, dhidden=dvalue, dprojections=dprojections,
        hidden=normalised if is_learning else None,
    )  # fmt: skip
    sums = t.empty(6 * channels, channels, dtype=torch.float32)
    if is_learning:
        line_sums(dvalue, normalised, sums[5 * channels :])

    # product = left @ right.T, so each side's gradient needs the other side.
    edges = aligned(saved[1].contiguous()) if len(saved) > 1 else _Triangles(call).all_edges()
    (left, right), (dleft, dright) = t.sides(edges), t.sides(dedges)
    call.stages.batched_product(t.squares(dproduct), right, dleft)
    call.stages.batched_product(t.squares(dproduct).mT, left, dright)
    del edges, left, right, dproduct
    t.launch(
        Stage.EDGES, t.grid, **common, mask=t.mask,
        dplanes=dedges, dprojections=dprojections, result=call.result_stream(),
    )  # fmt: skip
    if not is_learning:
        return {}
    # Found only now, in the place of the edges' gradients, to lower the peak.
    offset = Norm(None, sums.new_full((channels,), STORED_MEAN), call.eps)
    standardised = call.stages.norm(call.x, t.grid, offset, dvalue)
    line_sums(dprojections, standardised, sums[: 5 * channels])
    return t.weight_gradients(Stage.EDGES, sums)

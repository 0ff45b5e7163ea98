"""The multiplication as two kernels around torch's batched product."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from evoformer._ops.pair_layers.fused.abi import ONES, Stage, forward_operands
from evoformer._ops.pair_layers.fused.stages import (
    FusedStages,
    address,
    addresses,
    outline,
)
from evoformer._ops.pair_layers.layer import (
    LEAN_SHARE,
    Call,
    FusedPasses,
    Gradients,
    Inputs,
    Results,
    Run,
)
from evoformer._ops.pair_layers.plan import Grid
from evoformer._ops.pair_layers.stages import aligned
from evoformer._ops.pair_layers.triangles import padded_side, shrinkage
from evoformer._torch.placement import Place

# A lean pass's groups of channels are multiples of the first if memory allows, which wastes no
# part of a slab, or else of the second.
_GROUP_STEPS = 16, 4


def _fits(sizes: dict[str, int]) -> bool:
    return sizes["hidden"] == sizes["C"]


class _Triangles(FusedStages):
    def __init__(self, call: Call, is_backward: bool = False) -> None:
        mask = call.mask
        if mask is not None and mask.dtype not in (torch.bool, call.options.dtype):
            mask = mask.float()
        super().__init__(call, is_backward, mask=mask)
        batch, self.side = call.x.shape[:2]
        self.grid = Grid(batch, padded_side(self.side), padded_side(self.side))
        self.order = (1, 0) if call.options.is_transposed else (0, 1)  # of left and right

    def shrinkage(self) -> Tensor | None:
        return shrinkage(self.weights, self.side, self.stages.dtype)

    def planes(self, count: int = 1) -> Tensor:
        return self.empty(count * self.channels, self.grid.tokens())

    def squares(self, planes: Tensor) -> Tensor:
        return planes.view(-1, *self.grid[1:])

    def sides(self, planes: Tensor) -> tuple[Tensor, Tensor]:
        both = self.squares(planes).chunk(2)
        return both[self.order[0]], both[self.order[1]]


def _forward(call: Call, is_saving: bool) -> Sequence[Tensor]:
    t = _Triangles(call)
    if call.is_lean and not is_saving:
        _forward_by_groups(call, t)
        return []
    return t.repeat(_plan_forward, is_saving)


def _plan_forward(t: _Triangles) -> Run:
    lines, tokens, side, dtype = 2 * t.channels, t.grid.tokens(), t.side, t.stages.dtype
    for_edges = t.allocation(lines, tokens)
    for_product = t.allocation(t.channels * t.grid.batch, *t.grid[1:])
    edges, for_planes = outline(*for_edges), (t.channels, tokens)
    first = t.plan(Stage.EDGES, t.grid, lines, x=t.call.x, mask=t.mask, planes=edges)
    left, right = t.sides(edges)
    of_left, of_right = ((s.shape, s.stride(), s.storage_offset()) for s in (left, right.mT))
    last, for_result = t.plan_last(Stage.PRODUCT, t.grid, planes=edges[: t.channels])

    def run(place: Place, inputs: Inputs, result: Tensor | None, is_saving: bool) -> Results:
        (_, stream, allocate), (x, mask, update_mask, weights) = place, inputs
        shrink = shrinkage(weights, side, dtype)
        at_x, at_weights, at_shrink = x.data_ptr(), addresses(weights), address(shrink)
        edges, product = allocate(*for_edges), allocate(*for_product)
        operands = forward_operands(
            at_weights, at_x, mask=address(mask), planes=edges.data_ptr(), shrinkage=at_shrink
        )
        _workspace, packed = first.launch_and_keep(stream, allocate, operands)

        product.baddbmm_(edges.as_strided(*of_left), edges.as_strided(*of_right), beta=0)
        saved = (product.view(for_planes), edges) if is_saving else ()
        del edges

        result = allocate(*for_result) if result is None else result
        operands = forward_operands(
            at_weights, at_x, planes=product.data_ptr(), shrinkage=at_shrink, packed=packed,
            result=result.data_ptr(), update_mask=address(update_mask),
        )  # fmt: skip
        last.launch(stream, allocate, operands)
        return result, saved

    return run


def _forward_by_groups(call: Call, t: _Triangles) -> None:
    """The lean pass. Only the product is whole, and it fills memory from the far end.

    The planes that it has not reached hold the edges of a group of channels, left and right by
    turns. Each group reads x again, and at 128 channels there are three.
    """
    channels, grid, shrink = t.channels, t.grid._replace(batch=1), t.shrinkage()
    room = LEAN_SHARE * call.elements - 16 * channels**2  # less the copies of the weights
    spare = max(int(room / grid.tokens()) - channels, _GROUP_STEPS[-1] + 1)
    memory = t.empty(spare + channels, grid.tokens())
    squares = t.squares(memory)
    for name in "p_in_weight", "p_in_bias", "g_in_weight", "g_in_bias":
        if (weight := t.weights[name]) is not None:
            t.weights[name] = torch.stack(weight.chunk(2), 1).view(weight.shape)

    for entry in range(len(call.x)):
        x, mask, update_mask = (
            None if stream is None else stream[entry : entry + 1]
            for stream in (call.x, t.mask, call.update_mask)
        )
        for first, count in _groups(channels, spare):
            t.launch(
                Stage.EDGES, grid, 2 * first, 2 * count,
                x=x, mask=mask, shrinkage=shrink, planes=memory[: 2 * count],
            )  # fmt: skip
            product = squares[spare + first :]
            while count:
                # No product may lie on edges that have yet to be read.
                start = max(2 * count - spare - first, 0)
                left, right = (squares[2 * start + side : 2 * count : 2] for side in t.order)
                call.stages.batched_product(left, right.mT, product[start:count])
                count = start
        t.launch(
            Stage.PRODUCT, grid, x=x, planes=memory[spare:], shrinkage=shrink,
            update_mask=update_mask, result=call.result_stream()[entry : entry + 1],
        )  # fmt: skip


def _groups(channels: int, spare: int) -> Iterator[tuple[int, int]]:
    """The first channel of each and their number, from the last channels down."""
    while channels:
        most = min((spare + channels - 1) // 2, channels)
        count = next(most - most % step for step in _GROUP_STEPS if most >= step)
        channels -= count
        yield channels, count


def _backward(call: Call, dout: Tensor, saved: Sequence[Tensor], is_learning: bool) -> Gradients:
    t, product = _Triangles(call, is_backward=True), aligned(saved[0].contiguous())
    tokens, channels = t.grid.tokens(), t.channels
    shrink = t.shrinkage()
    # An adder takes the first fifth of each line, which can then lie on the line before.
    first = channels if t.has_adders() else 0
    pitch = 5 * channels - first
    dprojections = t.empty(first + tokens * pitch).as_strided((tokens, 5 * channels), (pitch, 1))
    dproduct = t.planes()
    shares = t.shares() if is_learning else None
    # The edges' gradients later take the place of the two matrices that an adder has no need of.
    memory = t.empty(2 * channels + (0 if shares is not None else ONES), tokens)
    dedges, dvalue = memory[: 2 * channels], memory[:channels].view(tokens, channels)
    is_stored = is_learning and shares is None
    normalised = memory[channels:].view(tokens, -1) if is_stored else None
    t.launch(
        Stage.PRODUCT, t.grid, x=call.x, dout=dout, shrinkage=shrink,
        update_mask=call.update_mask, planes=product, dplanes=dproduct, dhidden=dvalue,
        dprojections=dprojections, hidden=normalised, sums=shares,
    )  # fmt: skip
    sums = t.sums(6 * channels)
    if shares is not None:
        torch.sum(shares, 0, out=sums[5 * channels :])
    elif normalised is not None:
        call.stages.sum_over_tokens(dvalue, normalised, sums[5 * channels :])

    # product = left @ right.T, so each side's gradient needs the other side.
    edges = aligned(saved[1].contiguous()) if len(saved) > 1 else t.planes(2)
    if len(saved) == 1:
        _Triangles(call).launch(
            Stage.EDGES, t.grid, 0, len(edges),
            x=call.x, mask=t.mask, shrinkage=shrink, planes=edges,
        )  # fmt: skip
    (left, right), (dleft, dright) = t.sides(edges), t.sides(dedges)
    call.stages.batched_product(t.squares(dproduct), right, dleft)
    call.stages.batched_product(t.squares(dproduct).mT, left, dright)
    del edges, left, right, dproduct
    # Each strip of these takes the place of its edges' gradients, to lower the peak.
    standardised = dedges[: channels + ONES] if is_learning else None
    t.launch(
        Stage.EDGES, t.grid, 0, channels, x=call.x, dout=dout, mask=t.mask,
        dplanes=dedges, dprojections=dprojections, planes=standardised, sums=shares,
        result=call.result_stream(),
    )  # fmt: skip
    if standardised is None:
        return {}
    if shares is not None:
        torch.sum(shares, 0, out=sums[:first])
    call.stages.sum_over_tokens(dprojections[:, first:], standardised.T, sums[first : 5 * channels])
    return t.weight_gradients(Stage.EDGES, sums)


PASSES = FusedPasses(_fits, _forward, _backward)

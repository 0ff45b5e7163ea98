"""The multiplication as two kernels around the batched product."""

from collections.abc import Iterator

from evoformer._ops.fused.abi import ONES, FusedFlag
from evoformer._ops.fused.steps import Fused
from evoformer._ops.layer.call import LEAN_SHARE, Call, Gradients
from evoformer._ops.multiplication.abi import Kernel, Problem
from evoformer._ops.multiplication.triangles import padded_grid, shrinkage
from evoformer._program.recorder import Views
from evoformer._program.view import View
from evoformer.runtime.abi import Type

# A lean pass's groups of channels are multiples of the first if memory allows, which wastes no
# part of a slab, or else of the second.
_GROUP_STEPS = 16, 4


class _Triangles(Fused):
    def __init__(self, call: Call) -> None:
        super().__init__(call, Problem)
        self.mask, self.grid, self.shrinkage = call.mask, padded_grid(call), shrinkage(call)
        if self.mask and self.mask.type not in (Type.BOOL, call.type):
            self.mask = self.r.cast(self.mask, Type.F32)
        self.order = (1, 0) if call.options.transposed else (0, 1)  # of left and right

    def planes(self, count: int = 1) -> View:
        return self.call.empty(count * self.channels, self.grid.tokens)

    def squares(self, planes: View) -> View:
        return planes.view(-1, *self.grid[1:])

    def sides(self, planes: View) -> tuple[View, View]:
        both = self.squares(planes).chunk(2)
        return both[self.order[0]], both[self.order[1]]

    def edges(self, flags: int = 0) -> tuple[View, View | None]:
        """Both sides', and the packed weights."""
        edges = self.planes(2)
        reads = {"x": self.call.x, "mask": self.mask, "shrinkage": self.shrinkage}
        writes = {"edges": edges}
        return edges, self.launch(
            Kernel.EDGES, self.grid, reads, writes, lines=len(edges), flags=flags
        )


def forward(call: Call, is_saving: bool) -> Views:
    t = _Triangles(call)
    if call.is_lean and not is_saving:
        _forward_by_groups(call, t)
        return {}
    (edges, packed), product = t.edges(FusedFlag.PACKS_AHEAD), t.planes()
    left, right = t.sides(edges)
    call.r.product(left, right.T, t.squares(product))
    reads = {"x": call.x, "update_mask": call.update_mask, "shrinkage": t.shrinkage}
    reads |= {"product": product, "packed": packed}
    t.launch(Kernel.PRODUCT, t.grid, reads, {"result": call.result})
    return {"product": product, "edges": edges}


def _forward_by_groups(call: Call, t: _Triangles) -> None:
    """The lean pass. Only the product is whole, and it fills memory from the far end.

    The planes that it has not reached hold the edges of a group of channels, left and right by
    turns. Each group reads x again, and at 128 channels there are three.
    """
    channels, grid = t.channels, t.grid._replace(batch=1)
    room = LEAN_SHARE * call.elements - 16 * channels**2  # less the copies of the weights
    spare = max(int(room / grid.tokens) - channels, _GROUP_STEPS[-1] + 1)
    memory = call.empty(spare + channels, grid.tokens)
    squares = t.squares(memory)
    for name in "p_in_weight", "p_in_bias", "g_in_weight", "g_in_bias":
        if weight := t.weights[name]:
            by_turns = weight.view(2, channels, -1).transpose(0, 1)
            t.weights[name] = call.r.reshape(by_turns, *weight.shape)

    for index in range(call.grid.batch):
        entry = slice(index, index + 1)
        common = {"x": call.x[entry], "shrinkage": t.shrinkage}
        for first, count in _groups(channels, spare):
            reads, edges = common | {"mask": t.mask and t.mask[entry]}, memory[: 2 * count]
            t.launch(
                Kernel.EDGES, grid, reads, {"edges": edges}, first_line=2 * first, lines=2 * count
            )
            product = squares[spare + first :]
            while count:
                # No product may lie on edges that have yet to be read.
                start = max(2 * count - spare - first, 0)
                left, right = (squares[2 * start + side : 2 * count : 2] for side in t.order)
                call.r.product(left, right.T, product[start:count])
                count = start
        update_mask = call.update_mask and call.update_mask[entry]
        reads = common | {"product": memory[spare:], "update_mask": update_mask}
        t.launch(Kernel.PRODUCT, grid, reads, {"result": call.result[entry]})


def _groups(channels: int, spare: int) -> Iterator[tuple[int, int]]:
    """The first channel of each and their number, from the last channels down."""
    while channels:
        most = min((spare + channels - 1) // 2, channels)
        count = next(most - most % step for step in _GROUP_STEPS if most >= step)
        channels -= count
        yield channels, count


def backward(call: Call, dout: View, is_learning: bool) -> Gradients:
    r, t = call.r, _Triangles(call)
    tokens, channels = t.grid.tokens, t.channels
    # An adder takes the first fifth of each line, which can then lie on the line before.
    first = channels * t.has_adders
    pitch = 5 * channels - first
    dprojections = call.empty(first + tokens * pitch).as_strided((tokens, 5 * channels), (pitch, 1))
    dproduct, sums = t.planes(), t.sums(6 * channels)
    shares = t.shares() if is_learning else None
    # The edges' gradients later take the place of the two matrices that an adder has no need of.
    memory = call.empty(2 * channels + (0 if shares else ONES), tokens)
    dedges, dvalue = memory[: 2 * channels], memory[:channels].view(tokens, channels)
    stored = memory[channels:].view(tokens, -1) if is_learning and not shares else None
    t.launch(
        Kernel.PRODUCT_BACKWARD,
        t.grid,
        {"x": call.x, "dout": dout, "update_mask": call.update_mask}
        | {"product": call.saved("product"), "shrinkage": t.shrinkage},
        {"dproduct": dproduct, "dvalue": dvalue, "dprojections": dprojections}
        | {"standardised_product": stored, "sums": shares},
    )
    if shares:
        r.sum(shares, 0, sums[5 * channels :])
    elif stored:
        r.product(dvalue.T, stored, sums[5 * channels :])

    # product = left @ right.T, so each side's gradient needs the other side.
    left, right = t.sides(call.saved("edges") if call.views["edges"] else t.edges()[0])
    dleft, dright = t.sides(dedges)
    r.product(t.squares(dproduct), right, dleft)
    r.product(t.squares(dproduct).T, left, dright)
    # Each strip of these takes the place of its edges' gradients, to lower the peak.
    standardised = dedges[: channels + ONES] if is_learning else None
    t.launch(
        Kernel.EDGES_BACKWARD,
        t.grid,
        {"x": call.x, "dout": dout, "mask": t.mask, "dedges": dedges},
        {"result": call.result, "dprojections": dprojections}
        | {"standardised_x": standardised, "sums": shares},
    )
    if standardised is None:
        return {}
    if shares:
        r.sum(shares, 0, sums[:first])
    r.product(dprojections[:, first:].T, standardised.T, sums[first : 5 * channels])
    return t.weight_gradients(Kernel.EDGES_BACKWARD, sums)

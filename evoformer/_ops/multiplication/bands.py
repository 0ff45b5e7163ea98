"""The general multiplication's lean forward pass."""

from collections.abc import Iterator

from evoformer._ops.layer.call import LEAN_SHARE, front
from evoformer._ops.multiplication.triangles import SIDE_STEP, Triangles
from evoformer._ops.tokenwise import steps
from evoformer._ops.tokenwise.steps import Grid
from evoformer._program.view import View


class Bands:
    """Only the right edges are whole, and the rest go by bands of rows.

    Each band's product reads all the right edges, so bands are as tall as memory allows. Within a
    band, the tokenwise kernels take a few rows at a time.
    """

    _PARTS = 8  # of the channels; a part's product takes the place of the part before it

    def __init__(self, t: Triangles) -> None:
        self.t, self.call, self.r = t, t.call, t.r
        call, self.padded = t.call, t.grid.columns
        self.part = -(-t.hidden // self._PARTS)
        self.step = max(self.padded // (32 * SIDE_STEP), 1) * SIDE_STEP

        self.right = call.empty(t.hidden, self.padded**2)
        self.y = call.empty(self.step * self.padded * call.channels)
        self.projections = call.empty(2 * self.step * self.padded * max(call.channels, t.hidden))
        taken = self.right.size + self.y.size + self.projections.size + self.padded**2
        per_step = (self.part + t.hidden) * self.step * self.padded
        count = max(int((LEAN_SHARE * call.elements - taken) // per_step), 1)
        self.band_rows, self.band = count * self.step, call.empty(count * per_step)

    def record(self) -> None:
        for entry in range(self.call.grid.batch):
            self._project(self.t.right, entry, 0, self.right)
            for first in range(0, self.padded, self.band_rows):
                rows = min(self.band_rows, self.padded - first)
                band = front(self.band, self.part + self.t.hidden, rows * self.padded)
                self._project(self.t.left, entry, first, band[self.part :])
                self._finish(entry, first, self._multiply(band))

    def _few_rows(
        self, entry: int, first: int, planes: View
    ) -> Iterator[tuple[tuple[slice, slice], Grid, View, View]]:
        """For each few rows of the planes: their place in x, their grid, their planes, and y."""
        for index, part in enumerate(planes.split(self.step * self.padded, 1)):
            grid = Grid(1, part.shape[1] // self.padded, self.padded)
            row = first + index * self.step
            rows = slice(entry, entry + 1), slice(row, row + grid.rows)
            y = front(self.y, grid.tokens, self.call.channels)
            yield rows, grid, part, self.call.normalised("norm_in", grid, self.call.x[rows], y)

    def _project(self, side: int, entry: int, first: int, planes: View) -> None:
        for rows, _, edges, y in self._few_rows(entry, first, planes):
            gated, _both = self.t.project(side, y, front(self.projections, 2 * len(edges), len(y)))
            keep = gated.keep and gated.keep.view(*self.t.grid)[rows].view(-1)
            steps.gate(self.r, gated._replace(keep=keep), edges)

    def _multiply(self, band: View) -> View:
        left, product = band[self.part :], band[: -self.part]
        for parts in zip(*(t.split(self.part) for t in (left, self.right, product)), strict=True):
            a, b, result = (planes.view(len(planes), -1, self.padded) for planes in parts)
            self.r.product(a, b.T, result)
        return steps.plane_norm(self.r, product, self.t.norm_out, product)

    def _finish(self, entry: int, first: int, normalised: View) -> None:
        for rows, grid, planes, y in self._few_rows(entry, first, normalised):
            value, gate = front(self.projections, 2 * len(y), self.call.channels).chunk(2)
            self.r.product(planes.T, self.t.out_weight.T, value)
            self.call.finish(self.t.output(value, y, gate), grid, rows)

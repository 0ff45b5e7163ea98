"""The multiplication's lean forward pass."""

from collections.abc import Iterator

from torch import Tensor

from evoformer._ops.pair_layers.layer import LEAN_SHARE, front
from evoformer._ops.pair_layers.plan import Grid
from evoformer._ops.pair_layers.triangles import SIDE_STEP, Triangles


class Bands:
    """Only the right edges are whole, and the rest go by bands of rows.

    Each band's product reads all the right edges, so bands are as tall as memory allows. Within a
    band, the stages on tokens take a few rows at a time.
    """

    _PARTS = 8  # of the channels; a part's product takes the place of the part before it

    def __init__(self, t: Triangles) -> None:
        self.t, self.call, self.stages = t, t.call, t.stages
        _, side, _, self.channels = t.call.x.shape
        self.padded, widest = t.grid.columns, max(self.channels, t.hidden)
        self.part = -(-t.hidden // self._PARTS)
        self.step = max(self.padded // (32 * SIDE_STEP), 1) * SIDE_STEP

        self.right = self.stages.empty(t.hidden, self.padded**2)
        self.y = self.stages.empty(self.step * self.padded * self.channels)
        self.projections = self.stages.empty(2 * self.step * self.padded * widest)
        taken = sum(map(Tensor.numel, (self.right, self.y, self.projections))) + self.padded**2
        steps = (LEAN_SHARE * side**2 * self.channels - taken) // (
            (self.part + t.hidden) * self.step * self.padded
        )
        self.band_rows = max(int(steps), 1) * self.step
        self.band = self.stages.empty((self.part + t.hidden) * self.band_rows * self.padded)

    def run(self) -> None:
        for entry in range(len(self.call.x)):
            self._project(self.t.right, entry, 0, self.right)
            for first in range(0, self.padded, self.band_rows):
                rows = min(self.band_rows, self.padded - first)
                band = front(self.band, self.part + self.t.hidden, rows * self.padded)
                self._project(self.t.left, entry, first, band[self.part :])
                self._finish(entry, first, self._multiply(band))

    def _steps(
        self, entry: int, first: int, planes: Tensor
    ) -> Iterator[tuple[tuple[slice, slice], Grid, Tensor, Tensor]]:
        """For each few rows of the planes: their place in x, their grid, their planes, and y."""
        for index, part in enumerate(planes.split(self.step * self.padded, 1)):
            grid, row = (
                Grid(1, part.shape[1] // self.padded, self.padded),
                first + index * self.step,
            )
            rows = slice(entry, entry + 1), slice(row, row + grid.rows)
            y = front(self.y, grid.tokens(), self.channels)
            self.stages.norm(self.call.x[rows], grid, self.call.norm("norm_in"), y)
            yield rows, grid, part, y

    def _project(self, side: int, entry: int, first: int, planes: Tensor) -> None:
        for rows, _, edges, y in self._steps(entry, first, planes):
            gated, _both = self.t.project(side, y, front(self.projections, 2 * len(edges), len(y)))
            if gated.keep is not None:
                gated = gated._replace(keep=gated.keep.view(self.t.grid)[rows].view(-1))
            self.stages.gate(gated, edges)

    def _multiply(self, band: Tensor) -> Tensor:
        left, product = band[self.part :], band[: -self.part]
        for parts in zip(*(t.split(self.part) for t in (left, self.right, product)), strict=True):
            a, b, out = (planes.view(len(planes), -1, self.padded) for planes in parts)
            self.stages.batched_product(a, b.mT, out)
        self.stages.plane_norm(product, self.t.norm_out, product)
        return product

    def _finish(self, entry: int, first: int, normalised: Tensor) -> None:
        for rows, grid, planes, y in self._steps(entry, first, normalised):
            value, gate = front(self.projections, 2, *y.shape)
            self.stages.product(planes.T, self.t.out_weight.T, value)
            self.call.finish_rows(self.t.output(value, y, gate), grid, rows)

"""What passes between the ranks that each hold some rows of a pair tensor.

No step gathers a pair tensor. The product is exchanged by channels, so a rank multiplies whole
planes, but only its share of them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# The product goes through in this many parts, each exchanged while the last is multiplied.
_ROUNDS = 4


def chunk_sizes(total: int, ranks: int) -> list[int]:
    """As DTensor splits an axis. The last ones may be empty."""
    step = -(-total // ranks)
    return [max(min(step, total - rank * step), 0) for rank in range(ranks)]


class Shards:
    def __init__(self, group: Any, side: int, is_transposed: bool = False) -> None:
        self._group, self._rank, self._side = group, dist.get_rank(group), side
        self._counts = chunk_sizes(side, dist.get_world_size(group))
        self.count = self._counts[self._rank]  # of this rank's rows
        self.is_transposed = is_transposed  # the product is of the incoming edges

    def gather_rows(self, rows: Tensor) -> Callable[[], Tensor]:
        """Starts to join a small [batch, rows, ...] tensor, and returns what waits for it."""
        padded = rows.new_zeros(len(rows), self._counts[0], *rows.shape[2:])
        padded[:, : self.count] = rows[:, : self.count]
        parts = [torch.empty_like(padded) for _ in self._counts]
        work: Any = dist.all_gather(parts, padded, self._group, async_op=True)

        def wait() -> Tensor:
            work.wait()
            return torch.cat(parts, 1)[:, : self._side]

        return wait

    def sum_rows(self, whole: Tensor, rows: Tensor) -> None:
        """The gradient of gather_rows: this rank's rows of the ranks' sum."""
        total = whole.to(torch.promote_types(whole.dtype, torch.float32), copy=True).contiguous()
        dist.all_reduce(total, group=self._group)
        rows[:, : self.count] = total.split(self._counts, 1)[self._rank]

    def transpose(self, rows: Tensor) -> Tensor:
        """This rank's rows of the transpose, for [batch, rows, columns, channels]."""
        batch, _, _, channels = rows.shape
        outgoing = [block.transpose(1, 2) for block in rows.split(self._counts, 2)]
        shapes = [(batch, self.count, count, channels) for count in self._counts]
        return torch.cat(self._exchange(outgoing, shapes)(), 2)

    def multiply(
        self, a: Tensor, b: Tensor, out: Tensor, product: Callable[[Tensor, Tensor, Tensor], None]
    ) -> None:
        """Runs `product(a, b, out)` on whole squares. These are [channels, batch, rows, columns].

        The columns are padded with zeros, as the squares' rows then are.
        """
        ranks = len(self._counts)
        rounds = max(min(_ROUNDS, len(a) // ranks), 1)
        parts = list(zip(*(planes.tensor_split(rounds) for planes in (a, b, out)), strict=True))
        out[:, :, self.count :] = 0
        arriving, leaving = [self._to_channels(p) for p in parts[0][:2]], None
        for index, (_, _, destination) in enumerate(parts):
            operands = [wait() for wait in arriving]
            if index + 1 < rounds:
                arriving = [self._to_channels(planes) for planes in parts[index + 1][:2]]
            result = torch.empty_like(operands[0])
            if result.numel():
                left, right = (squares.flatten(0, 1) for squares in operands)
                product(left, right, result.flatten(0, 1))
                del left, right
            del operands
            if leaving:
                leaving()
            leaving = self._to_rows(result, destination)
        assert leaving
        leaving()

    def _to_channels(self, planes: Tensor) -> Callable[[], Tensor]:
        outgoing = planes[:, :, : self.count].tensor_split(len(self._counts))
        channels, (_, batch, _, padded) = len(outgoing[self._rank]), planes.shape
        received = self._exchange(outgoing, [(channels, batch, n, padded) for n in self._counts])

        def wait() -> Tensor:
            padding = planes.new_zeros(channels, batch, padded - self._side, padded)
            squares = torch.cat([*received(), padding], 2)
            return squares.mT if self.is_transposed else squares

        return wait

    def _to_rows(self, squares: Tensor, planes: Tensor) -> Callable[[], None]:
        squares = squares.mT if self.is_transposed else squares
        destinations = planes[:, :, : self.count].tensor_split(len(self._counts))
        outgoing = squares[:, :, : self._side].split(self._counts, 2)
        received = self._exchange(outgoing, [destination.shape for destination in destinations])

        def wait() -> None:
            for destination, part in zip(destinations, received(), strict=True):
                destination.copy_(part)

        return wait

    def _exchange(
        self, outgoing: Sequence[Tensor], shapes: Sequence[Sequence[int]]
    ) -> Callable[[], list[Tensor]]:
        """Starts to send each rank a tensor, and returns what waits for the one from each."""
        sent, received = [part.numel() for part in outgoing], [math.prod(s) for s in shapes]
        packed, arrived = outgoing[0].new_empty(sum(sent)), outgoing[0].new_empty(sum(received))
        for flat, part in zip(packed.split(sent), outgoing, strict=True):
            flat.view(part.shape).copy_(part)
        work: Any = dist.all_to_all_single(arrived, packed, received, sent, self._group, True)

        def wait() -> list[Tensor]:
            work.wait()
            return [flat.view(s) for flat, s in zip(arrived.split(received), shapes, strict=True)]

        return wait

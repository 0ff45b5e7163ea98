"""What passes between the ranks that each hold some rows of a pair tensor.

No step gathers a pair tensor. The product is exchanged by channels, so a rank multiplies whole
planes, but only its share of them.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from evoformer._torch.precision import wide

# The product goes through in this many parts, each exchanged while the last is multiplied.
_ROUNDS = 4
_WIDENED_PARTS = 16


def chunk_sizes(total: int, ranks: int) -> list[int]:
    """As DTensor splits an axis. The last ones may be empty."""
    step = -(-total // ranks)
    return [max(min(step, total - rank * step), 0) for rank in range(ranks)]


@dataclass(frozen=True)
class Ranks:
    """Programs are kept under it, so it must not keep a group that has been destroyed."""

    _reference: Callable[[], Any]
    _rank: int
    _side: int
    _counts: tuple[int, ...]

    @staticmethod
    def of(group: Any, side: int) -> "Ranks":
        counts = tuple(chunk_sizes(side, dist.get_world_size(group)))
        return Ranks(weakref.ref(group), dist.get_rank(group), side, counts)

    @property
    def _group(self) -> Any:
        if (group := self._reference()) is None:
            raise RuntimeError("This call's process group was destroyed. Finish backward() first.")
        return group

    @property
    def count(self) -> int:
        """Of this rank's rows."""
        return self._counts[self._rank]

    def start_gathering(self, state: dict[str, Any], rows: Tensor) -> None:
        """Starts to join a small [batch, rows, ...] tensor."""
        padded = rows.new_zeros(len(rows), self._counts[0], *rows.shape[2:])
        padded[:, : self.count] = rows[:, : self.count]
        parts = [torch.empty_like(padded) for _ in self._counts]
        state["gathering"] = dist.all_gather(parts, padded, self._group, async_op=True), parts

    def finish_gathering(self, state: dict[str, Any], whole: Tensor) -> None:
        work, parts = state.pop("gathering")
        work.wait()
        whole.copy_(torch.cat(parts, 1)[:, : self._side])

    def sum_rows(self, state: dict[str, Any], whole: Tensor, rows: Tensor) -> None:
        """The gradient of gathering: this rank's rows of the ranks' sum."""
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
        self,
        state: dict[str, Any],
        a: Tensor,
        b: Tensor,
        result: Tensor,
        form: str,
        is_incoming: bool,
    ) -> None:
        """Multiplies whole squares. These are [channels, batch, rows, columns].

        The columns are padded with zeros, as the squares' rows then are. `form` is "ab", with "T"
        after a side that is transposed.
        """
        rounds = max(min(_ROUNDS, len(a) // len(self._counts)), 1)
        parts = list(zip(*(planes.tensor_split(rounds) for planes in (a, b, result)), strict=True))
        result[:, :, self.count :] = 0
        turns = (form[1] == "T") != is_incoming, (form[-1] == "T") != is_incoming
        arriving, leaving = [self._to_channels(p) for p in parts[0][:2]], None
        for index, (_, _, destination) in enumerate(parts):
            left, right = (w().mT if turn else w() for w, turn in zip(arriving, turns, strict=True))
            if index + 1 < rounds:
                arriving = [self._to_channels(planes) for planes in parts[index + 1][:2]]
            squares = _product(right.mT, left.mT) if is_incoming else _product(left, right)
            del left, right
            if leaving:
                leaving()
            leaving = self._to_rows(squares, destination)
        assert leaving
        leaving()

    def _to_channels(self, planes: Tensor) -> Callable[[], Tensor]:
        outgoing = planes[:, :, : self.count].tensor_split(len(self._counts))
        channels, (_, batch, _, padded) = len(outgoing[self._rank]), planes.shape
        received = self._exchange(outgoing, [(channels, batch, n, padded) for n in self._counts])

        def wait() -> Tensor:
            padding = planes.new_zeros(channels, batch, padded - self._side, padded)
            return torch.cat([*received(), padding], 2)

        return wait

    def _to_rows(self, squares: Tensor, planes: Tensor) -> Callable[[], None]:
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


def _product(a: Tensor, b: Tensor) -> Tensor:
    """In float32 on a CPU, and for bfloat16 before Ampere, where cuBLAS takes no batch of it."""
    if a.is_cuda and (
        a.dtype is not torch.bfloat16 or torch.cuda.get_device_capability(a.device)[0] >= 8
    ):
        return a @ b
    result, dtype = a.new_empty(a.shape), wide(a.dtype)
    for left, right, part in zip(*(t.chunk(_WIDENED_PARTS) for t in (a, b, result)), strict=True):
        part.copy_(left.to(dtype) @ right.to(dtype))
    return result

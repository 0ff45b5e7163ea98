"""What an op's planner takes and gives. Free of torch, so that any front end can use a planner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from evoformer.runtime.abi import Type


class Buffer(NamedTuple):
    """A tensor without its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    type: Type


# Takes a stream, and the addresses of the workspace and the operands.
Run = Callable[[int, int, Sequence[int]], None]


@dataclass(frozen=True)
class Plan:
    """All of a pass that does not depend on addresses."""

    run: Run | None  # None when the problem is empty, and there is nothing to launch
    workspace_bytes: int
    results: tuple[Buffer, ...]  # for the front end to allocate
    needs_sums: bool = False  # some gradient does not yet have its operand's shape and dtype


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Those of a tensor with no gaps. `order` lists its axes from the outermost in memory."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)

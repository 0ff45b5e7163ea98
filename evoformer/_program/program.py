"""A recorded pass with its memory laid out. It holds no address, and is bound to no GPU."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from evoformer._program import arena
from evoformer._program.abi import Product
from evoformer._program.recorder import Recorder, Step
from evoformer._program.view import Buffer, Shape, View
from evoformer.runtime.abi import StepProblem, Type
from evoformer.runtime.steps import ABSENT, Operands


class Allocation(NamedTuple):
    slot: int
    shape: Shape
    strides: Shape
    type: Type


class Part(NamedTuple):
    """Steps that the launcher runs in one call, or else one that the framework runs."""

    allocations: list[Allocation]  # to make first
    steps: list[Step]
    is_launched: bool
    frees: list[int]  # the slots that no later part needs

    @property
    def multiplies(self) -> bool:
        """Whether the launcher needs cuBLAS for it."""
        return self.is_launched and any(isinstance(step.work, Product) for step in self.steps)


def has_problem(step: Step) -> bool:
    return isinstance(step.work, StepProblem)


class Program:
    """Each input, result and arena has a slot. The inputs have the first, in order.

    `is_launched` says which steps are the launcher's. If `is_apart`, no two buffers share memory.
    If `is_whole`, it is not cut to spare memory.
    """

    def __init__(
        self,
        recorder: Recorder,
        inputs: Sequence[View | None],
        results: Sequence[View | None],
        is_launched: Callable[[Step], bool] = has_problem,
        is_apart: bool = False,
        is_whole: bool = False,
    ) -> None:
        self._places = {view.buffer: (slot, 0) for slot, view in enumerate(inputs) if view}
        owned: dict[Buffer, View] = {}
        results = [view and _own(recorder, view, inputs, owned) for view in results]
        steps = recorder.steps
        overwriting = [
            index
            for index, step in enumerate(steps)
            if any(view.buffer in self._places for view in step.writes.values())
        ]

        lives = _lives(steps, owned, set(self._places))
        alone = [i for i, step in enumerate(steps) if is_apart or not is_launched(step)]
        needed = {0, *alone, *(index + 1 for index in alone if index + 1 < len(steps))}
        # Once an input is overwritten, nothing may fail for want of memory.
        latest = 0 if is_whole else min(overwriting, default=len(steps))
        cuts = arena.choose_cuts(lives, needed, latest)
        self.parts = [
            Part([], steps[start:end], bool(steps) and is_launched(steps[start]), [])
            for start, end in zip(cuts, [*cuts[1:], len(steps)], strict=True)
        ]

        self.slots = len(inputs)
        for first, last, size, offsets in arena.lay_out(lives, cuts, is_apart):
            self._places |= {buffer: (self.slots, offset) for buffer, offset in offsets.items()}
            if view := owned.get(next(iter(offsets))):
                allocation = Allocation(self.slots, view.shape, view.strides, view.type)
            else:
                allocation = Allocation(self.slots, (size,), (1,), Type.BOOL)
                self.parts[last].frees.append(self.slots)
            self.parts[first].allocations.append(allocation)
            self.slots += 1
        self.results = [self._places[view.buffer][0] if view else None for view in results]

    def place(self, view: View) -> tuple[int, int]:
        """Its slot, and its offset there in bytes."""
        slot, offset = self._places[view.buffer]
        return slot, offset + view.offset * view.type.bytes

    def launches(self, part: Part) -> list[tuple[StepProblem, Operands]]:
        """As the launcher takes them: plain bytes and numbers."""
        found: list[tuple[StepProblem, Operands]] = []
        for step in part.steps:
            assert isinstance(step.work, StepProblem)
            views, names = step.views, ("workspace", *step.work.operands)
            found.append(
                (step.work, [self.place(views[n]) if n in views else ABSENT for n in names])
            )
        return found


def _own(
    recorder: Recorder, view: View, inputs: Sequence[View | None], owned: dict[Buffer, View]
) -> View:
    """A result is an input that was overwritten, or has a whole buffer. A part of one is copied."""
    if any(view is given for given in inputs):
        return view
    is_whole = view.size == view.span and view.size * view.type.bytes == view.buffer.bytes
    is_taken = view.buffer in owned or any(v and v.buffer is view.buffer for v in inputs)
    if is_taken or not is_whole:
        view = recorder.clone(view)
    owned[view.buffer] = view
    return view


def _lives(
    steps: Sequence[Step], results: dict[Buffer, View], inputs: set[Buffer]
) -> list[arena.Life]:
    end = max(len(steps) - 1, 0)
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for index, step in enumerate(steps):
        for view in step.views.values():
            first.setdefault(view.buffer, index)
            last[view.buffer] = index
    last |= dict.fromkeys(results, end)
    return [
        arena.Life(buffer, first.get(buffer, end), last[buffer], buffer in results)
        for buffer in last
        if buffer not in inputs
    ]

"""Takes like calls from the model's code to their replay, or says why it cannot.

The first call is the model's, so that whatever it sets up is not recorded. So is the second, which
is then rehearsed for the recorder. The third is checked against the model's code, and replayed.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evoformer.compat.replay import Refused, ShortOfMemory, state
from evoformer.compat.replay.call import Call
from evoformer.compat.replay.recorder import Keep
from evoformer.compat.replay.recording import Outcome, Recording, expect_alike
from evoformer.compat.replay.tape import leaves


class Series:
    def __init__(
        self,
        record: Callable[[Call, Sequence[Tensor], Keep | None], Recording],
        on_refusal: Callable[[Refused], None],
    ) -> None:
        self._record, self._on_refusal = record, on_refusal
        self.recording: Recording | None = None
        self.is_refused = self._is_warm = self._is_checked = False

    def run(
        self, call: Call, snapshot: state.Snapshot, weights: Sequence[Tensor]
    ) -> tuple[Any, bool]:
        """The result, and whether it was replayed. `weights` are those that change too."""
        if self.recording and not self._is_checked:
            self._is_checked = self._attempt(lambda: self._check(call, weights))
        if self.recording:
            return self.recording.replay(call.inputs, weights), True
        if self.is_refused or not self._is_warm:
            self._is_warm = True
            return call.run(), False
        result, refusal = _watched(call, snapshot)
        if refusal:
            self.refuse(refusal)
        else:
            self._attempt(lambda: setattr(self, "recording", self._record(call, weights, None)))
        return result, False

    def refuse(self, refusal: Refused) -> None:
        self.recording, self.is_refused = None, True
        self._on_refusal(refusal)

    def _check(self, call: Call, weights: Sequence[Tensor]) -> None:
        assert self.recording
        self.recording.check(call, weights)

    def _attempt(self, work: Callable[[], None]) -> bool:
        """It works on copies, so whatever goes wrong, the model's code can still run."""
        if refusal := _failure_of(work):
            self.refuse(refusal)
        return not refusal


class _Unchecked(NamedTuple):
    call: Call
    snapshot: state.Snapshot
    generators: list[Tensor]  # their states, before the call
    outcome: Outcome


class HastySeries(Series):
    """For a loop that can take its steps again, which must call `settle` before it ends.

    The first call is recorded as it runs. The second is replayed, and so are more, before it is
    checked: the GPU is then busy while the host runs the model's code. If anything is amiss, this
    goes on as a plain Series, which says why if it fails too.
    """

    _is_hasty = True
    _first: _Unchecked | None = None
    unchecked = 0  # replays

    def run(
        self, call: Call, snapshot: state.Snapshot, weights: Sequence[Tensor]
    ) -> tuple[Any, bool]:
        if not self._is_warm:
            self._is_warm = True
            return self._run_and_record(call), False
        if not (self._is_hasty and self.recording):
            self._is_hasty = False
            return super().run(call, snapshot, weights)
        device = call.inputs[0].device
        before = None if self._first else state.generators(device)
        result = self.recording.replay(call.inputs, weights)
        if before:
            self._first = _Unchecked(call, snapshot, before, Outcome.of(result, device))
        self.unchecked += 1
        return result, False

    def settle(self) -> Any:
        """None if the replays stand. Otherwise the true result of the first unchecked call, with
        the generators as that leaves them."""
        assert self._first
        call, snapshot, before, replayed = self._first
        device = call.inputs[0].device
        now = state.generators(device)

        def again() -> list[Tensor]:
            state.set_generators(before, device)
            return list(leaves(call.run(), Tensor))

        state.set_generators(before, device)
        result, refusal = _watched(call, snapshot)
        own = Outcome.of(result, device)
        refusal = refusal or _failure_of(lambda: expect_alike(replayed, own, again))
        state.set_generators(own.generators if refusal else now, device)
        self._first, self.unchecked, self._is_hasty = None, 0, False
        if refusal:
            self.recording = None
            return result
        self._is_checked = True
        return None

    def _run_and_record(self, call: Call) -> Any:
        device, results = call.inputs[0].device, list[Any]()
        before, drawn = state.generators(device), state.host_generators()

        def record() -> None:
            recording = self._record(call, (), results.append)
            if not recording.writes_to_inputs and state.host_generators() == drawn:
                self.recording = recording

        _failure_of(record)
        if results:
            return results[0]
        state.set_generators(before, device)
        return call.run()


def _watched(call: Call, snapshot: state.Snapshot) -> tuple[Any, Refused | None]:
    """The result of the model's code, and anything that it did which no recorder sees."""
    structure, drawn = snapshot.read_structure(), state.host_generators()
    result = call.run()
    if snapshot.read_structure() != structure:
        return result, Refused("its code changes its own state on each call")
    if state.host_generators() != drawn:
        return result, Refused("it draws random numbers on the host")
    return result, None


def _failure_of(work: Callable[[], None]) -> Refused | None:
    try:
        work()
    except Refused as refusal:
        return refusal.with_traceback(None)  # or its frames would hold the memory
    except torch.cuda.OutOfMemoryError:
        return ShortOfMemory()
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        return Refused(f"recording it raised {type(error).__name__}: {first_line}")
    return None

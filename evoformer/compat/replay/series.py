"""Takes like calls from the model's code to their replay, or says why it cannot.

The first call is the model's, so that whatever it sets up is not recorded. So is the second, which
is then rehearsed for the recorder. The third is checked against the model's code, and replayed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from evoformer.compat.replay import Refused, ShortOfMemory, state
from evoformer.compat.replay.call import Call
from evoformer.compat.replay.recording import Recording


class Series:
    def __init__(
        self,
        record: Callable[[Call, Sequence[Tensor]], Recording],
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
        structure, drawn = snapshot.read_structure(), state.host_generators()
        result = call.run()
        if snapshot.read_structure() != structure:
            self.refuse(Refused("its code changes its own state on each call"))
        elif state.host_generators() != drawn:
            self.refuse(Refused("it draws random numbers on the host"))
        else:
            self._attempt(lambda: setattr(self, "recording", self._record(call, weights)))
        return result, False

    def refuse(self, refusal: Refused) -> None:
        self.recording, self.is_refused = None, True
        self._on_refusal(refusal)

    def _check(self, call: Call, weights: Sequence[Tensor]) -> None:
        assert self.recording
        self.recording.check(call, weights)

    def _attempt(self, work: Callable[[], None]) -> bool:
        """It works on copies, so whatever goes wrong, the model's code can still run."""
        try:
            work()
        except Refused as refusal:
            found = refusal.with_traceback(None)  # or its frames would hold the memory
        except torch.cuda.OutOfMemoryError:
            found = ShortOfMemory()
        except Exception as error:
            first_line = str(error).partition("\n")[0]
            found = Refused(f"recording it raised {type(error).__name__}: {first_line}")
        else:
            return True
        self.refuse(found)
        return False

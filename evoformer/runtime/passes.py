"""A pass that is planned and bound, and so ready to run."""

import ctypes
import struct
import threading
from collections.abc import Sequence

from evoformer.runtime import abi
from evoformer.runtime.launcher import Launcher, failure


class _ThreadError(threading.local):
    """Where the launcher describes a thread's failure. Kept, so that no call makes one."""

    def __init__(self) -> None:
        self.error = abi.Error()
        self.reference = ctypes.byref(self.error)


_thread = _ThreadError()


class Pass:
    """A forward or backward pass of one problem on one GPU. It can run any number of times."""

    __slots__ = (
        *("problem", "units", "workspace_bytes"),
        *("_address", "_attempt", "_pack", "_plan", "_run"),
    )

    def __init__(
        self, launcher: Launcher, place: str, problem: abi.OpProblem, plan: abi.Plan
    ) -> None:
        self.problem = type(problem).from_buffer_copy(problem)  # the caller may reuse its own
        self.units = tuple(dict.fromkeys(k.unit.decode() for k in plan.kernels if k.name))
        self.workspace_bytes: int = plan.workspace_bytes
        self._plan, self._address = plan, ctypes.addressof(plan)
        self._attempt = f"run {problem.op} with {' and '.join(self.units)} on {place}"
        # An evo_call. One pack is several times cheaper than filling a ctypes structure.
        self._pack = struct.Struct(f"{len(abi.Call._fields_) + len(problem.operands)}P").pack
        self._run = launcher.run

    def run(self, stream: int, workspace: int, operands: Sequence[int]) -> None:
        """Queues the pass on `stream`. The others are addresses, and 0 is an absent operand."""
        call = self._pack(self._address, stream, workspace, *operands)
        if status := self._run(call, _thread.reference):
            raise failure(status, _thread.error, self._attempt)

"""Steps that are planned and bound to a GPU, and so ready to run."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from itertools import starmap

from evoformer.errors import InstallationError
from evoformer.runtime import abi
from evoformer.runtime.launcher import Launcher, failure

# The workspace and then each operand: an index into a call's addresses, and a byte offset.
Operands = Sequence[tuple[int, int]]
ABSENT = -1, 0


class _ThreadError(threading.local):
    """Where the launcher describes a thread's failure. Kept, so that no call makes one."""

    def __init__(self) -> None:
        self.error = abi.Error()
        self.reference = ctypes.byref(self.error)


_thread = _ThreadError()


class Plan:
    """One problem, on one GPU."""

    def __init__(
        self, launcher: Launcher, gpu: str, problem: abi.StepProblem, native: abi.Plan
    ) -> None:
        self.launcher, self.gpu = launcher, gpu
        self.step, self.operands, self.native = problem.step, problem.operands, native
        self.units = tuple(dict.fromkeys(k.unit.decode() for k in native.kernels if k.name))
        self.workspace_bytes: int = native.workspace_bytes


class Steps:
    """They run in one call of the launcher, any number of times and from any thread."""

    def __init__(self, steps: Sequence[tuple[Plan, Operands]], addresses: int) -> None:
        self._plans = [plan for plan, _ in steps]
        self._operands = [(abi.Operand * len(at))(*starmap(abi.Operand, at)) for _, at in steps]
        self._steps = (abi.Step * (len(steps) + 1))()
        for index, (plan, at) in enumerate(steps):
            assert len(at) == 1 + len(plan.operands) and max(at)[0] < addresses
            self._steps[index].plan = ctypes.addressof(plan.native)
            self._steps[index].operands = ctypes.addressof(self._operands[index])
        self.first = ctypes.addressof(self._steps)
        # An evo_call. One pack is several times cheaper than filling a ctypes structure.
        self._pack = struct.Struct(f"{len(abi.Call._fields_) + addresses}P").pack
        self._run = self._plans[0].launcher.run

    def run(self, stream: int, blas: int, blas_handle: int, addresses: Sequence[int]) -> None:
        """Queues them on `stream`. `blas` is the address of an abi.Blas, if any is a product."""
        call = self._pack(self.first, stream, blas, blas_handle, *addresses)
        if status := self._run(call, _thread.reference):
            plan = self._plans[_thread.error.step]
            means = " and ".join(plan.units) or "cuBLAS"
            raise failure(status, _thread.error, f"run {plan.step} with {means} on {plan.gpu}")


def find_blas(path: str) -> abi.Blas:
    """The cuBLAS that a loaded library links. Another copy would not know its handles."""
    library = ctypes.CDLL(path)
    names = "cublasSetMathMode", "cublasGemmEx", "cublasGemmStridedBatchedEx"
    try:
        return abi.Blas(*(ctypes.cast(library[name], ctypes.c_void_p) for name in names))
    except AttributeError:
        raise InstallationError(
            f"evoformer multiplies with the cuBLAS that {path} links, and finds none there. "
            "Install a build that links libcublas.so dynamically, as all published ones do."
        ) from None

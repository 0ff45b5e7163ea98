import ctypes
from typing import Any

from evoformer.runtime.abi import StepProblem


class Problem(StepProblem):
    step = "squares"
    operands = ("x", "dout", "result")

    _fields_ = (("count", ctypes.c_int64), ("type", ctypes.c_int32), ("flags", ctypes.c_int32))

    def plain(self, x: Any, result: Any, dout: Any = None) -> None:
        """What the kernels do, for the CPU path."""
        result[...] = x * x if dout is None else 2 * x * dout

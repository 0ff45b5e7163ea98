import ctypes

from evoformer.runtime.abi import Extent, OpProblem, Type


class Problem(OpProblem):
    op = "square"
    operands = ("x", "dout", "result")

    _fields_ = (("count", ctypes.c_int64), ("type", ctypes.c_int32), ("flags", ctypes.c_int32))

    def extent(self, operand: str) -> Extent:
        return Extent(self.count * Type(self.type).bytes, is_result=operand == "result")

"""The ctypes mirror of csrc/ops/attention/host/problem.h, which documents each field."""

import ctypes
import enum
import math

from evoformer.runtime.abi import Extent, Flag, OpProblem, Type


class AttentionFlag(enum.IntFlag):
    BIAS_PER_ROW = 16
    EXACT_MAXIMUM = 32


_AXES = ("batch", "row", "head", "token", "last")


class Strides(ctypes.Structure):
    """In elements; 0 broadcasts."""

    _fields_ = tuple((axis, ctypes.c_int64) for axis in _AXES)


class Problem(OpProblem):
    op = "attention"
    operands = (
        *("q", "k", "v", "mask", "bias", "out", "statistics"),
        *("dout", "dq", "dk", "dv", "dbias", "dmask"),
    )
    enums = (AttentionFlag,)

    _fields_ = (
        *(
            (size, ctypes.c_int64)
            for size in ("batch", "rows", "heads", "queries", "keys", "width")
        ),
        *((name, ctypes.c_int32) for name in ("type", "mask_type", "bias_type", "dbias_type")),
        ("flags", ctypes.c_int32),
        ("scale", ctypes.c_float),
        *((name, Strides) for name in ("q", "k", "v", "out", "mask", "bias")),
        *((name, Strides) for name in ("dout", "dq", "dk", "dv", "dbias")),
    )

    def extent(self, operand: str) -> Extent:
        is_backward = self.flags & Flag.BACKWARD
        results = ("dq", "dk", "dv", "dbias", "dmask") if is_backward else ("out", "statistics")
        if floats := {"statistics": 2 * self.queries, "dmask": self.keys}.get(operand):
            return Extent(4 * self.batch * self.rows * self.heads * floats, operand in results)
        shape, strides = self._shape(operand), getattr(self, operand)
        span = 1 + sum((n - 1) * getattr(strides, a) for n, a in zip(shape, _AXES, strict=True))
        element = Type(getattr(self, f"{operand}_type", self.type))
        return Extent(span * element.bytes, operand in results, span == math.prod(shape))

    def _shape(self, operand: str) -> tuple[int, ...]:
        if operand == "mask":
            return self.batch, self.rows, 1, 1, 1 if self.mask_type == Type.I32 else self.keys
        if operand in ("bias", "dbias"):
            rows = self.rows if self.flags & AttentionFlag.BIAS_PER_ROW else 1
            return self.batch, rows, self.heads, self.queries, self.keys
        tokens = self.keys if operand in ("k", "v", "dk", "dv") else self.queries
        return self.batch, self.rows, self.heads, tokens, self.width

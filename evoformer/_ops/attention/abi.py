"""The ctypes mirror of csrc/ops/attention/host/problem.h, which documents each field."""

import ctypes
import enum

from evoformer.runtime.abi import StepProblem


class AttentionFlag(enum.IntFlag):
    BIAS_PER_ROW = 16
    EXACT_MAXIMUM = 32


_AXES = ("batch", "row", "head", "token", "last")


class Strides(ctypes.Structure):
    """In elements; 0 broadcasts."""

    _fields_ = tuple((axis, ctypes.c_int64) for axis in _AXES)


class Problem(StepProblem):
    step = "attention"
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
        ("scale", ctypes.c_double),
        *((name, Strides) for name in ("q", "k", "v", "out", "mask", "bias")),
        *((name, Strides) for name in ("dout", "dq", "dk", "dv", "dbias")),
    )

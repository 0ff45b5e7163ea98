"""The ctypes mirror of csrc/ops/basic/host/problem.h, which documents each field."""

import ctypes
import enum

from evoformer.runtime.abi import StepProblem

MAX_AXES, MAX_COPIES = 6, 8


class ReductionFlag(enum.IntFlag):
    ADDS = 16


class Reduction(StepProblem):
    step = "reduction"
    operands = ("source", "result")
    enums = (ReductionFlag,)

    _fields_ = (
        *((name, ctypes.c_int64 * MAX_AXES) for name in ("sizes", "source", "result")),
        *((name, ctypes.c_int64) for name in ("terms", "term_stride")),
        *((name, ctypes.c_int32) for name in ("rank", "source_type", "result_type", "flags")),
        ("initial", ctypes.c_double),
    )


class Copies(StepProblem):
    step = "copies"
    operands = tuple(f"{end}{i}" for end in ("source", "result") for i in range(MAX_COPIES))

    _fields_ = tuple(
        (n, ctypes.c_int32 * MAX_COPIES) for n in ("counts", "source_types", "result_types")
    )


class ProductFlag(enum.IntFlag):
    ADDS = 16
    A_BY_COLUMNS = 32
    B_BY_COLUMNS = 64


class Product(StepProblem):
    step = "product"
    operands = ("a", "b", "result")
    enums = (ProductFlag,)

    _fields_ = (
        *((name, ctypes.c_int64) for name in ("batch", "rows", "columns", "terms")),
        *((f"{name}_pitch", ctypes.c_int64) for name in operands),
        *((f"{name}_batch", ctypes.c_int64) for name in operands),
        *((name, ctypes.c_int32) for name in ("type", "result_type", "flags", "halvings")),
    )

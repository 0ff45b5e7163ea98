"""The ctypes mirror of csrc/ops/tokenwise/host/problem.h, which documents each field."""

import ctypes
import enum

from evoformer.runtime.abi import StepProblem

VECTOR = 8
MAX_CHANNELS = 512


class Kernel(enum.IntEnum):
    NORM = 0
    PLANE_NORM = 1
    GATE = 2
    FINISH = 3
    CENTRE = 4


class Activation(enum.IntEnum):
    NO_ACTIVATION = 0
    RELU = 1
    SIGMOID = 2
    SILU = 3


class TokenwiseFlag(enum.IntFlag):
    PLANAR = 16
    MASKS_CHANNELS = 32
    BOOL_MASK = 64


TENSORS = ("x", "dout", "result", "update_mask", "mask")
MATRICES = ("value", "gate", "y", "dy", "dvalue", "dgate")
_VECTORS = ("weight", "bias", "gate_bias", "dweight", "dbias")
_SIZES = ("batch", "rows", "columns", "real_rows", "real_columns", "channels")


class Strides(ctypes.Structure):
    _fields_ = tuple((axis, ctypes.c_int64) for axis in ("batch", "row", "column"))


class Problem(StepProblem):
    step = "tokenwise"
    operands = (*TENSORS, *MATRICES, "keep", *_VECTORS, "means", "shrinkage")
    enums = (Kernel, Activation, TokenwiseFlag)

    _fields_ = (
        *((size, ctypes.c_int64) for size in _SIZES),
        *((n, ctypes.c_int32) for n in ("kernel", "activation", "flags", "type", "tensor_type")),
        ("eps", ctypes.c_double),
        *((name, Strides) for name in TENSORS),
        *((name, ctypes.c_int64) for name in MATRICES),
    )

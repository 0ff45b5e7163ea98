"""The ctypes mirror of csrc/ops/diffusion_block/host/problem.h."""

import ctypes
import enum

from evoformer.runtime.abi import StepProblem

LONGEST_LINE = 2304
VECTOR = 8  # of float16s, for cuBLAS's fastest kernels

_INTEGERS = (
    *("kernel", "parts", "lines", "channels", "tokens", "condition_samples", "mask_samples"),
    *("pitch", "conditioning_pitch", "scale_column", "gate_column"),
)
PRODUCT = ("sums", "line_scales", "columns")


class Kernel(enum.IntEnum):
    MEASURE_WEIGHT = 0
    STAGE_WEIGHT = 1
    CONDITION = 2
    ADD_AND_NORMALISE = 3
    UNSCALE = 4
    GATE_ATTENDED = 5
    ACTIVATE = 6


class Problem(StepProblem):
    step = "diffusion_block"
    operands = (
        *("x", "gain", "bias", "update_mask", "result", "operand", "scales", "balance"),
        *PRODUCT,
        *(f"conditioning_{name}" for name in PRODUCT),
    )
    enums = (Kernel,)

    _fields_ = (*((name, ctypes.c_int32) for name in _INTEGERS), ("eps", ctypes.c_double))

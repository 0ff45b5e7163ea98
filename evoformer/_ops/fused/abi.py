"""The ctypes mirror of csrc/ops/fused/host/problem.h, which documents each field."""

import ctypes
import enum
from collections.abc import Iterable

from evoformer.runtime.abi import StepProblem

MAX_HEADS, MAX_FACTOR, SLAB_LINES = 8, 4, 64
ONES = 16
SHARES, ADDER_CHANNELS = 144, 128


class FusedFlag(enum.IntFlag):
    RESIDUAL = 16
    GATED = 32
    WEIGHT_GRADIENTS = 64
    PACKS_AHEAD = 128


class _Size(enum.IntEnum):
    """Of csrc/ops/fused/params.h, so that the launcher checks them."""

    MAX_HEADS = MAX_HEADS
    MAX_FACTOR = MAX_FACTOR
    SLAB_LINES = SLAB_LINES
    SHARES = SHARES
    ONES = ONES
    ADDER_CHANNELS = ADDER_CHANNELS


class Layout(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64) for name in ("batch", "row", "column", "channel", "pitch", "type")
    )


class Settings(ctypes.Structure):
    _fields_ = (
        *((n, ctypes.c_int64) for n in ("batch", "rows", "columns", "real_rows", "real_columns")),
        *((n, ctypes.c_int32) for n in ("channels", "heads", "first_line", "lines")),
        *((n, ctypes.c_int32) for n in ("kernel", "flags", "type")),
        ("eps", ctypes.c_float),
    )


def problem_of(
    step: str, kernels: type[enum.IntEnum], own: Iterable[str], weights: Iterable[str]
) -> type[StepProblem]:
    """That of an op's fused kernels, whose last operands are its weights and their gradients."""
    operands = ("x", "dout", "result", "update_mask", *own, *weights, *(f"d{n}" for n in weights))
    fields = ("settings", Settings), ("layouts", Layout * len(operands))
    members = {"step": step, "operands": operands, "enums": (kernels, FusedFlag, _Size)}
    return type("Problem", (StepProblem,), {**members, "_fields_": fields})

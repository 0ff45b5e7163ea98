"""The ctypes mirror of csrc/ops/diffusion_transformer/host/problem.h, and params.h's sizes."""

import ctypes
import enum
from typing import Any

from evoformer.runtime.abi import StepProblem

SHORT_LINE, LONG_LINE = 128, 768
HEAD_WIDTHS = 32, 48  # atoms have only the first
VECTOR = 8  # of float16s, for cuBLAS's fastest kernels
PADDED_KEYS, WINDOW = 64, 32
RANGE_BITS = 15
HOPPER_TILINGS = {"project": 5, "attend": 3}
SCALES, BIASES, WEIGHT_SUMS, UNITS, GAINS, OFFSETS = range(6)  # the rows of a product's columns
NO_KEY_NORM, KEY_NORM_OF_X, KEY_NORM_OF_QUERIES = range(3)


def _integers(names: str) -> list[Any]:
    return [(name, ctypes.c_int32) for name in names.split()]


class WeightKernel(enum.IntEnum):
    MEASURE_WEIGHTS = 0
    STAGE_WEIGHTS = 1
    BOUND_NORMS = 2


class Weights(StepProblem):
    step = "diffusion_weights"
    operands = ("weight", "gain", "bias", "bounds", "result", "operand", "balance")
    enums = (WeightKernel,)

    _fields_ = (
        *_integers("kernel type layers lines channels gains"),
        *_integers("weight_step gain_step bounds_step balance_step lines_step columns_pitch"),
        ("bound", ctypes.c_double),
    )


class Bias(StepProblem):
    step = "diffusion_bias"
    operands = ("pair", "mask", "result")

    _fields_ = (
        ("plane_pitch", ctypes.c_int64),
        *_integers("type pair_type rows keys planes window key_pitch"),
    )


class LineKernel(enum.IntEnum):
    CONDITION = 0
    NORMALISE = 1
    ACTIVATE = 2
    KEYS = 3
    SPLIT = 4
    HEADS = 5
    HOPPER_NORM = 6


class Lines(StepProblem):
    step = "diffusion_lines"
    operands = (
        *("x", "result", "operand", "scales", "balance", "bounds", "update_mask"),
        *("sums", "line_scales", "columns"),
        *("gates", "gate_columns", "norms", "norm_columns", "moments"),
    )
    enums = (LineKernel,)

    _fields_ = (
        *_integers("kernel type lines channels samples tokens conditions key_norm is_parallel"),
        *_integers("halvings"),
        *_integers("pitch columns_pitch gates_pitch norms_pitch conditioning_columns_pitch"),
        ("eps", ctypes.c_double),
    )


class Attention(StepProblem):
    step = "diffusion_attention"
    operands = ("sums", "line_scales", "columns", "keys", "key_units", "bias", "indices", "result")

    _fields_ = (
        ("bias_batch", ctypes.c_int64),
        *_integers("type batch samples tokens key_count heads width"),
        *_integers("pitch columns_pitch keys_pitch tiling"),
        ("scale_log2", ctypes.c_double),
    )


class Epilogue(enum.IntEnum):
    IN_UNITS = 0
    CONDITIONING = 1
    HIDDEN_UNITS = 2


class Projection(StepProblem):
    step = "diffusion_projection"
    operands = ("operand", "weights", "columns", "line_terms", "result", "result_scales")
    enums = (Epilogue,)

    _fields_ = (
        *_integers("tiling epilogue planes lines terms factors width columns_pitch"),
        *_integers("channels runs shift_runs gate_runs"),
    )


class Update(StepProblem):
    step = "diffusion_update"
    operands = (
        *("operand", "weights", "x", "line_scales", "columns", "update_mask"),
        *("gates", "norms", "norm_columns", "bounds", "result", "normalised", "squares"),
    )

    _fields_ = (
        *_integers("lines terms samples tokens conditions gates_pitch norms_pitch key_norm"),
        ("eps", ctypes.c_double),
    )

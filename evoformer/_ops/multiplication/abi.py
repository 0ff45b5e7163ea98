"""The ctypes mirror of csrc/ops/multiplication/host/problem.h, which documents each operand."""

import ctypes
import enum

from evoformer._ops.fused.abi import problem_of
from evoformer.runtime.abi import StepProblem

AXES = {
    "norm_in_weight": ("C",),
    "norm_in_bias": ("C",),
    "p_in_weight": ("2·hidden", "C"),
    "p_in_bias": ("2·hidden",),
    "g_in_weight": ("2·hidden", "C"),
    "g_in_bias": ("2·hidden",),
    "norm_out_weight": ("hidden",),
    "norm_out_bias": ("hidden",),
    "p_out_weight": ("C", "hidden"),
    "p_out_bias": ("C",),
    "g_out_weight": ("C", "C"),
    "g_out_bias": ("C",),
}


class Kernel(enum.IntEnum):
    EDGES = 0
    PRODUCT = 1
    EDGES_BACKWARD = 5
    PRODUCT_BACKWARD = 6


_OPERANDS = (
    *("mask", "edges", "dedges", "product", "dproduct", "dvalue", "dprojections"),
    *("standardised_x", "standardised_product", "shrinkage", "packed", "sums"),
)
Problem = problem_of("multiplication", Kernel, _OPERANDS, AXES)


class Shrinkage(StepProblem):
    step = "shrinkage"
    operands = (*list(AXES)[:6], "result")

    _fields_ = (
        *((name, ctypes.c_int32) for name in ("side", "channels", "hidden")),
        ("types", ctypes.c_int32 * len(operands)),
    )

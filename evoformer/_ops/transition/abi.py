"""The ctypes mirror of csrc/ops/transition/host/problem.h, which documents each operand."""

import enum

from evoformer._ops.fused.abi import problem_of

AXES = {
    "norm_weight": ("C",),
    "norm_bias": ("C",),
    "up_weight": ("width", "C"),
    "up_bias": ("width",),
    "gate_weight": ("width", "C"),
    "gate_bias": ("width",),
    "down_weight": ("C", "width"),
    "down_bias": ("C",),
}


class Kernel(enum.IntEnum):
    TRANSITION = 4
    TRANSITION_BACKWARD = 8


_OPERANDS = "hidden", "dprojections", "standardised_x", "dupdate", "sums"
Problem = problem_of("transition", Kernel, _OPERANDS, AXES)

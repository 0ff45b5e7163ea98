"""The ctypes mirror of csrc/ops/self_attention/host/problem.h, which documents each operand."""

import enum

from evoformer._ops.fused.abi import problem_of

AXES = {
    "norm_weight": ("C",),
    "norm_bias": ("C",),
    "q_weight": ("H·D", "C"),
    "k_weight": ("H·D", "C"),
    "v_weight": ("H·D", "C"),
    "bias_weight": ("H", "C"),
    "gate_weight": ("H·D", "C"),
    "gate_bias": ("H·D",),
    "out_weight": ("C", "H·D"),
    "out_bias": ("C",),
}


class Kernel(enum.IntEnum):
    QKV = 2
    ATTENDED = 3
    ATTENDED_BACKWARD = 7
    GRADIENT_OF_X = 9


_OPERANDS = (
    *("means", "dbias", "qkv", "bias", "attended", "dattended", "gated", "dbias_lines"),
    *("dprojections", "standardised_x", "dupdate", "packed", "sums"),
)
Problem = problem_of("self_attention", Kernel, _OPERANDS, AXES)

"""The rigid alignment, by its formula in float64."""

import torch
from torch import Tensor

from evoformer._ops.rigid_alignment import OP, Options, Problem


def align(problem: Problem, result: Tensor, **inputs: Tensor) -> None:
    result.copy_(OP.formula(torch, Options(), **{name: t.double() for name, t in inputs.items()}))

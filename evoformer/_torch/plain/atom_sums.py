"""What the kernel in csrc/ops/atom_sums does."""

import torch
from torch import Tensor

from evoformer._ops.atom_sums import Problem


def run(problem: Problem, x: Tensor, rows: Tensor, starts: Tensor, **t: Tensor) -> None:
    starts = starts.long().clamp(0, problem.terms)
    counts = starts.diff().clamp(min=0)
    sums = torch.repeat_interleave(counts)
    terms = torch.arange(len(sums), device=x.device) + (starts[1:] - counts.cumsum(0))[sums]
    is_present = (rows[terms] >= 0) & (rows[terms] < problem.lines)
    sums, terms = sums[is_present], terms[is_present]
    values = x[rows[terms]].float()
    values = values.relu_() if problem.is_rectified else values
    result = t["result"].copy_(t["addend"]) if "addend" in t else t["result"].zero_()
    result.index_add_(0, sums, values.mul_(t["weights"][terms, None]))

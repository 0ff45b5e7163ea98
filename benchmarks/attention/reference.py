"""Attention in float64, which each result is held to before it is timed."""

import torch
from torch import Tensor

from benchmarks.attention.cases import Inputs
from benchmarks.op import Contender

CHECKED_ROWS = 4


def relative_error(contender: Contender, x: Inputs) -> float:
    """The worst relative L2 error of the output, dq, dk and dv in the first rows.

    A guard against timing a wrong answer. Accuracy is the test suite's job.
    """
    out = contender.forward()
    gradients = torch.autograd.grad(out, contender.leaves, contender.dout)
    got = [contender.restore(t)[:, :CHECKED_ROWS] for t in (out.detach(), *gradients[:3])]
    errors = [(a - b).norm() / b.norm() for a, b in zip(got, _in_float64(x), strict=True)]
    return float(torch.stack(errors).max())


def _in_float64(x: Inputs) -> tuple[Tensor, ...]:
    q, k, v, dout, mask = (
        t[:, :CHECKED_ROWS].double() for t in (x.q, x.k, x.v, x.dout, x.additive)
    )
    leaves = [t.requires_grad_() for t in (q, k, v)]
    logits = torch.einsum("bnqhd,bnkhd->bnhqk", q, k) * q.shape[-1] ** -0.5
    out = torch.einsum("bnhqk,bnkhd->bnqhd", (logits + mask + x.bias).softmax(-1), v)
    return out.detach(), *torch.autograd.grad(out, leaves, dout)

"""The layers in float32, which each result is held to before it is timed."""

import dataclasses
from functools import partial

import torch
from torch import Tensor

from benchmarks.op import Contender
from benchmarks.pair_layers import implementations
from benchmarks.pair_layers.cases import Inputs

ROWS_AT_A_TIME = 16


def relative_error(contender: Contender, inputs: Inputs) -> float:
    """The relative L2 error of the update.

    A guard against timing a wrong answer. Accuracy is the test suite's job.
    """
    exact = dataclasses.replace(inputs, x=inputs.x.float(), dtype=torch.float32)
    reference = implementations.contender(partial(implementations.plain, attend=_by_rows), exact)
    with torch.no_grad():
        expected = reference.forward()
        return float((contender.forward() - expected).norm() / (expected - exact.x).norm())


def _by_rows(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, keep: Tensor) -> Tensor:
    parts = zip(*(t.split(ROWS_AT_A_TIME, 1) for t in (q, k, v, keep)), strict=True)
    return torch.cat([implementations.sdpa(q, k, v, bias, keep) for q, k, v, keep in parts], 1)

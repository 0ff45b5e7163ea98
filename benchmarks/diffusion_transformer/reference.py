"""The transformer in float32, which each result is held to before it is timed."""

import dataclasses

import torch

from benchmarks.diffusion_transformer.cases import Inputs
from benchmarks.diffusion_transformer.implementations import plain
from benchmarks.op import Contender


def relative_error(contender: Contender, inputs: Inputs) -> float:
    """The relative L2 error of the update.

    A guard against timing a wrong answer. Accuracy is the test suite's job.
    """
    with torch.no_grad():
        expected = plain(dataclasses.replace(inputs, dtype=torch.float32))()
        return float((contender.forward() - expected).norm() / (expected - inputs.x).norm())

"""This GPU's peak rates, from which each op works out its floor."""

import subprocess
from dataclasses import dataclass

import torch

from benchmarks.measure import gpu_milliseconds

EXPONENTIALS_PER_CLOCK = 16  # of each SM's special function units, from Volta to Hopper


@dataclass(frozen=True)
class Rates:
    """Each is per second."""

    exponentials: float
    flops: float
    bytes: float


def measure_rates(dtype: torch.dtype) -> Rates:
    """The rate of exponentials follows from the clock; the other two are measured."""
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    size = 8192
    matrix = torch.randn(size, size, dtype=dtype, device="cuda")
    source, target = torch.empty(2, 2**27, device="cuda")
    return Rates(
        EXPONENTIALS_PER_CLOCK * properties.multi_processor_count * _clock_hertz(properties),
        2 * size**3 / gpu_milliseconds(lambda: matrix @ matrix.T, 10) * 1e3,
        2 * source.nbytes / gpu_milliseconds(lambda: target.copy_(source), 10) * 1e3,
    )


def _clock_hertz(properties: object) -> float:
    if kilohertz := getattr(properties, "clock_rate", None):  # only recent torch has it
        return 1e3 * float(kilohertz)
    query = ["nvidia-smi", "--query-gpu=clocks.max.sm", "--format=csv,noheader,nounits"]
    return 1e6 * float(subprocess.check_output(query, text=True).split()[0])

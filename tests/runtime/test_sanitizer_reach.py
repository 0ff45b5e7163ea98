"""compute-sanitizer vouches only for the kernels that tests/ops/sanitize.py launches."""

import pytest
import torch

from evoformer._ops.registry import UNITS
from evoformer.runtime import devices
from tests.ops import sanitize
from tests.standin.driver import A10, H100, P100, T4, V100
from tests.standin.emulation import cpu_as_gpu


def _zeros(shape, strides, dtype):
    """No kernel runs here, and the script checks that its results are finite."""
    return torch.empty_strided(shape, strides, dtype=dtype).zero_()


@pytest.mark.parametrize("gpu", [P100, V100, T4, A10, H100], ids=lambda gpu: gpu.name)
def test_the_sanitizers_calls_reach_every_kernel(boot, gpu):
    driver = boot([gpu]).driver
    with cpu_as_gpu(_zeros):
        sanitize.main(["--device", "cpu"])
    units = UNITS[devices.device(0).selection.module.family]
    built = {kernel for unit in units for kernel in unit.kernels}
    assert {launch.function.name for launch in driver.launches} == built

"""Ways of dealing out blocks that only large problems reach, on shapes small enough to emulate.

Lengths are padded to 64, so many heads of few tokens are as large to the launcher as a real crop.
"""

import pytest
import torch

from evoformer.runtime import devices
from tests.ops.attention.cases import draw, run
from tests.ops.attention.reference import assert_right
from tests.standin.emulation import emulated
from tests.standin.kernels import KernelFault

pytestmark = pytest.mark.slow


def test_a_bias_that_overflows_the_cache_is_shared_by_a_band_of_rows():
    # Two batches of nine groups: one whole band that straddles the batches, and one short one.
    case = draw(batch=(2,), rows=17, queries=2, heads=769, width=8)
    with emulated("sm80"):
        got = run(case, wanted=())
    assert_right(got, case)


def test_a_deterministic_bias_gradient_summed_over_several_launches():
    case = draw(rows=9, queries=3, heads=200, width=8)
    torch.use_deterministic_algorithms(True)
    try:
        with emulated("sm80") as driver:
            got = run(case)
    finally:
        torch.use_deterministic_algorithms(False)
    assert sum("backward_queries" in launch.function.name for launch in driver.launches) > 1
    assert_right(got, case)


def test_a_kernel_that_oversteps_the_workspace_is_reported(monkeypatch):
    with emulated("sm80"):
        device = devices.device(0)
        needed = device.workspace_bytes
        monkeypatch.setattr(device, "workspace_bytes", lambda problem: needed(problem) - 128)
        with pytest.raises(KernelFault, match=r"evoformer_stage.*out of bounds"):
            run(draw())

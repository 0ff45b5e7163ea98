"""Before Ampere every family has the same kernels, so one is emulated for all three."""

import pytest

from evoformer._ops.fused.units import FUSING
from evoformer._ops.tokenwise import steps
from evoformer.runtime import devices
from tests.ops.conftest import CPU, CUDA, EMULATED, backend_fixture

backend = backend_fixture(
    [*CPU, EMULATED[0], EMULATED[-1], *CUDA],
    "The PyTorch path, both kinds of kernels, and the GPU.",
)


@pytest.fixture
def fused(one_family, monkeypatch):
    """Where the fused kernels run, without a step that each layer's general path needs."""
    if one_family.name == "cpu" or not devices.device(0).family().has(FUSING):
        pytest.skip("has no fused kernels")
    monkeypatch.delattr(steps, "gate")
    return one_family

"""Before Ampere every family has the same stages, so one is emulated for all three."""

import pytest

from evoformer._ops.pair_layers import gpu
from tests.ops.common import BF16
from tests.ops.conftest import CPU, CUDA, EMULATED, backend_fixture

backend = backend_fixture(
    [*CPU, EMULATED[0], EMULATED[-1], *CUDA], "The PyTorch path, both kinds of stages, and the GPU."
)


@pytest.fixture
def fused(one_family, monkeypatch):
    """Where the fused kernels run, without a stage that each layer's general path needs."""
    stages = gpu.KernelStages((0, 0, None), BF16)
    if one_family.name == "cpu" or not stages.has_fused_kernels(64, is_training=True):
        pytest.skip("has no fused kernels")
    monkeypatch.delattr(gpu.KernelStages, "gate")
    return one_family

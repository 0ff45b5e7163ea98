"""Before Ampere every family has the same stages, so one is emulated for all three."""

from tests.ops.conftest import CPU, CUDA, EMULATED, backend_fixture

backend = backend_fixture(
    [*CPU, EMULATED[0], EMULATED[-1], *CUDA], "The PyTorch path, both kinds of stages, and the GPU."
)

"""What every suite shares: the GPU skip, and settings that make runs repeatable."""

import os

import pytest
from hypothesis import HealthCheck, settings

# A test that builds must see real compilations, and must leave nothing in the caller's cache.
os.environ.pop("_EVOFORMER_UNIT_CACHE", None)
# Without it, torch refuses a product on a GPU when it is asked for repeatable results.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
if "PYTEST_XDIST_WORKER" in os.environ:
    # Each core has a worker already. torch reads these when it is imported, as do child processes.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if {"jax", "alphafolds"} & set(item.nodeid.split("/")):
        if pytest.importorskip("jax").default_backend() != "gpu":
            pytest.skip("needs a GPU, and JAX finds none")
    else:
        torch = pytest.importorskip("torch")
        if torch.version.cuda is None:
            pytest.skip(f"needs a GPU, and torch {torch.__version__} is built without CUDA")
        if not torch.cuda.is_available():
            pytest.skip("needs a GPU, and torch finds none")

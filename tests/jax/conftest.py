"""These need jax, and no torch. ci/jaxes runs them on several releases."""

import importlib.util
import os

import pytest

if importlib.util.find_spec("jax") is None:
    collect_ignore_glob = ["*"]
else:
    # Two devices to shard over, and less time spent compiling the references.
    _FLAGS = (
        "--xla_force_host_platform_device_count=2 --xla_llvm_disable_expensive_passes "
        "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false"
    )
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {_FLAGS}"
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

_EMULATED = [pytest.mark.slow, pytest.mark.emulated]


def _backend(*families):
    places = [
        "cpu",
        *(pytest.param(family, marks=_EMULATED) for family in families),
        pytest.param("cuda", marks=pytest.mark.gpu),
    ]

    @pytest.fixture(params=places)
    def use(request):
        import jax

        name = request.param
        with (
            jax.default_device(jax.devices("cuda" if name == "cuda" else "cpu")[0]),
            jax.default_matmul_precision("float32"),
        ):
            if name in families:
                from tests.jax.emulation import emulated

                with emulated(name) as driver:
                    yield name
                    assert driver.launches
            else:
                yield name

    return use


backend = _backend("sm70", "sm80")
one_family = _backend("sm80")

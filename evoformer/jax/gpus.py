"""The GPUs that JAX has, and the cuBLAS that it multiplies with."""

import contextlib
import functools
import re
import sys
from pathlib import Path

import jax

from evoformer.errors import InstallationError
from evoformer.runtime import devices, xla

PLATFORM = "cuda"


def usable() -> list[devices.Device]:
    """Any of them may run what is being compiled. One that no module covers may well stay idle."""
    found = [devices.device(ordinal) for ordinal in ordinals()]
    covered = [device for device in found if device.selection.module]
    return covered or found[:1]  # which then raises, with the reason and the cure


def ordinals() -> list[int]:
    return [device.local_hardware_id for device in jax.local_devices(backend=PLATFORM)]


@functools.cache
def blas() -> xla.Blas:
    """By its name, the loader gives the copy that JAX has loaded. Else pip has put one by it."""
    version = jax.local_devices(backend=PLATFORM)[0].client.platform_version
    name = f"libcublas.so.{int(re.findall(r'cuda ([0-9]+)', version)[0]) // 1000}"
    from_pip = (path for entry in sys.path for path in Path(entry).glob(f"nvidia/*/lib/{name}"))
    for path in (name, *from_pip):
        with contextlib.suppress(OSError):
            return xla.open_blas(str(path))
    raise InstallationError(
        f"evoformer multiplies with JAX's own cuBLAS, and cannot load {name}. Put its folder in "
        "LD_LIBRARY_PATH, or install JAX with its libraries: pip install 'jax[cuda12]'."
    )

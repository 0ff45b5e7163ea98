"""Reads the installed build of JAX, and says which to install for a GPU that it lacks."""

import importlib
import importlib.util
from pathlib import Path

from evoformer.archs.gpus import Version
from evoformer.audit.reader.scan import scan
from evoformer.doctor.builds import FIRST_IN_CUDA_13, Build

_CUDA_13 = Version(13, 0)


def installed_jax() -> Build:
    """Raises whatever importing jax raises, or if it is too old. It does not start CUDA."""
    importlib.import_module("evoformer.jax")
    version = importlib.import_module("jax").__version__
    jaxlib = importlib.import_module("jax._src.lib")
    if not jaxlib.cuda_versions:
        return Build(version, None, ())
    major, rest = divmod(jaxlib.cuda_versions.cuda_runtime_build_version(), 1000)
    # XLA compiles most kernels as a program runs. Some, such as its sorts, are built in.
    plugin = f"jax_plugins.xla_cuda{major}"
    is_plugin = importlib.util.find_spec("jax_plugins") and importlib.util.find_spec(plugin)
    folder = Path(importlib.import_module(plugin if is_plugin else "jaxlib").__path__[0])
    binaries = scan(map(str, folder.glob("xla_*.so"))).binaries
    targets = {image.target for binary in binaries for image in binary.images}
    in_order = sorted(targets, key=lambda target: (target.is_ptx, target.capability))
    return Build(version, Version(major, rest // 10), tuple(in_order))


def recommend(gpus: list[Version], driver: Version) -> str:
    """A cure that serves all of `gpus` at once."""
    major = 13 if driver >= _CUDA_13 and min(gpus) >= FIRST_IN_CUDA_13 else 12
    return (
        f"Install JAX for CUDA {major}, at a version that the model allows, with no other CUDA "
        f"plugin beside it: pip install 'jax[cuda{major}]==VERSION'"
    )

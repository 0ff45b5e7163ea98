"""Tells a framework's CUDA builds from its others, by the file in which each describes itself."""

import re

from evoformer.archs.gpus import Version
from evoformer.audit.inventory import Framework
from evoformer.audit.reader.sources import Source

_ENOUGH_BYTES = 16 << 10
_TORCH_CUDA = re.compile(rb"^cuda\b.*= *(?:None|['\"](\d\d?)\.(\d\d?))", re.MULTILINE)
_TENSORFLOW_CUDA = re.compile(rb"is_cuda_build\W+(True|False)")
# jaxlib has no CUDA of its own. That is in a plugin, or before 0.4.32 in a folder of jaxlib's.
_JAX_CUDA = re.compile(r"/(?:jax_plugins/xla_cuda\d+/__init__\.py|jaxlib/cuda/\w+\.so)\Z")


def find_framework(file: Source, path: str, package: str) -> Framework | None:
    if path.endswith("/torch/version.py"):
        if found := _TORCH_CUDA.search(file.head(_ENOUGH_BYTES)):
            cuda = Version(int(found[1]), int(found[2])) if found[1] else None
            return Framework("torch", package, cuda is not None, cuda)
    elif path.endswith("/tensorflow/python/platform/build_info.py"):
        if found := _TENSORFLOW_CUDA.search(file.head(_ENOUGH_BYTES)):
            return Framework("tensorflow", package, found[1] == b"True")
    elif path.endswith("/jaxlib/version.py"):
        return Framework("jaxlib", package, False)
    elif _JAX_CUDA.search(path):
        return Framework("jaxlib", package, True)
    return None

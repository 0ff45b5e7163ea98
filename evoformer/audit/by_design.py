"""The gaps that makers leave on purpose in their libraries, known by file name."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from evoformer.archs.gpus import Version
from evoformer.archs.targets import Target
from evoformer.audit.coverage import Code, Coverage
from evoformer.audit.inventory import Binary
from evoformer.audit.names import library_of


def _libraries(names: str) -> re.Pattern[str]:
    """Also matches a static library's members, and the hash that auditwheel adds to a name."""
    ending = r"(?:[-.][0-9a-f]{8})*\.(?:so(?:\.\d+)*|a(?:\([^/]*\))?)"
    return re.compile(rf"lib(?:{names})(?:_static\w*)?{ending}")


_NVIDIA = _libraries(
    r"cublas(?:Lt|Mp)?|cudnn(?:_(?:adv|cnn|ops|engines|graph|heuristic|ext)\w*)?|cudss|cufftw?|"
    r"cufftMp|cufile|curand|cusolver(?:Mg|Mp)?|cusparse(?:Lt)?|cutensor(?:Mg)?|custatevec|"
    r"cutensornet|nccl|npp(?:c|s|i(?:al|cc|dei|f|g|m|st|su|tc))|nvjpeg(?:2k)?|nvcomp|"
    r"nvshmem(?:_host|_device)?|nvinfer(?:_plugin|_lean)?"
)
_CUFILE = _libraries("cufile")
_TORCH = _libraries("torch_cuda")
_TORCH_KERNELS = _libraries("torch_cuda|torch_nvshmem")
_TORCH_MAGMA = _libraries("torch_cuda_linalg")
_TORCH_EXTRAS = _libraries("cusparseLt|cufile|nvshmem_host|nvshmem_device")
_CUEQUIVARIANCE = _libraries("cue_ops")
_PYTHON_SUFFIX = r"(?:\.abi3|\.cpython-[\w-]+)?\.so\Z"
# The host code of these chooses among kernels that are each written for some GPUs.
_VLLM = re.compile(rf"/vllm/_(?:moe_)?C(?:_stable_libtorch)?{_PYTHON_SUFFIX}")
_DISPATCHERS = re.compile(
    rf"{_VLLM.pattern}|/xformers/_C{_PYTHON_SUFFIX}"
    r"|/lib(?:bitsandbytes_cuda\w+|onnxruntime_providers_cuda)\.so\Z"
)
_NAMED_GPU = re.compile(r"[sS]m(1\d\d|[5-9]\d)")
_XLA_MULTICAST = "stream_executor3gpu19AllReduceKernelImpl"  # XLA asks if the GPUs can multicast
# Each holds kernels for the newest GPUs, and its package works without it.
_ADD_ONS = re.compile(
    r"/(?:xformers/_C_flash\w+|torchao/_C_(?:cutlass_\d+a|mxfp8)|libnccl_ep"
    r"|vllm/(?:vllm_flash_attn/_vllm_fa\d|_flashmla(?:_extension)?|_flashkda|_deepselect)_C"
    rf"|sgl_kernel/flash(?:mla)?_ops|cuequivariance_ops_torch_ext){_PYTHON_SUFFIX}"
)
_TURING = Version(7, 5)


class Excuse(NamedTuple):
    parts: frozenset[Coverage]  # those that do not count against the file
    reason: str  # a sentence
    can_fail: bool = False  # its maker knows of the gap, but a call can still run into it


def is_nvidias(path: str) -> bool:
    return _is(_NVIDIA, path)


def chosen_by_host(path: str, target: Target, kernels: set[str]) -> set[str]:
    """Of kernels with no code for a target, those that the host is known to keep from its GPUs."""
    if is_nvidias(path) or _is(_TORCH_KERNELS, path):
        return kernels
    if _DISPATCHERS.search(path):
        own = {"{}{}".format(*target.capability)}
        return {name for name in kernels if set(_NAMED_GPU.findall(name)) - own}
    return {name for name in kernels if _XLA_MULTICAST in name}


class Intentions:
    """Some gaps are intended only in view of other files, so this sees them all first."""

    def __init__(self, files: Iterable[tuple[Binary, dict[Version, set[Coverage]]]]) -> None:
        self._codes: dict[tuple[str, Version], set[Code]] = defaultdict(set)
        self._torch_gpus: set[Version] = set()
        for binary, gpus in files:
            for gpu, parts in gpus.items():
                codes = {part.code for part in parts}
                self._codes[library_of(binary.path), gpu] |= codes
                if Code.MACHINE in codes and _is(_TORCH, binary.path):
                    self._torch_gpus.add(gpu)

    def excuse(self, binary: Binary, gpu: Version, parts: set[Coverage]) -> Excuse | None:
        path, codes = binary.path, self._codes[library_of(binary.path), gpu]
        gaps = frozenset(part for part in parts if part.code is Code.NONE)
        ptx = frozenset(part for part in parts if part.code is Code.PTX)
        if not gaps and not ptx:
            return None
        if is_nvidias(path) and (Code.MACHINE in codes or (ptx and _is(_CUFILE, path))):
            return Excuse(gaps | ptx, "NVIDIA builds each part for the GPUs that use it.")
        if (_is(_CUEQUIVARIANCE, path) or _VLLM.search(path)) and Code.MACHINE in codes:
            absent = frozenset(part for part in gaps if not part.has_empty_slice)
            if absent:
                return Excuse(absent, "Its maker builds each part for the GPUs that use it.")
        if _ADD_ONS.search(path) and gaps and not _is_beyond_the_driver(binary, gpu, codes):
            return Excuse(gaps, "That code is for other GPUs, and its package works without it.")
        if _is(_TORCH_EXTRAS, path) and gpu in self._torch_gpus:
            return Excuse(gaps | ptx, "torch installs it for every GPU, and works without it.")
        if is_nvidias(path) and Code.PTX in codes and gaps:
            return Excuse(gaps, "NVIDIA builds each part for the GPUs that use it.")
        empty = frozenset(part for part in gaps if part.has_empty_slice)
        if _is(_TORCH_KERNELS, path) and empty and codes & {Code.MACHINE, Code.PTX}:
            return Excuse(empty, "torch checks the GPU before it calls the kernels left out.")
        if _is(_TORCH_MAGMA, path) and gpu == _TURING and gpu in self._torch_gpus and gaps:
            reason = (
                "PyTorch's newer builds leave this GPU out of MAGMA, so some LU "
                "factorisations, solves and determinants can fail on it. Set "
                "TORCH_LINALG_PREFER_CUSOLVER=1 on those nodes."
            )
            return Excuse(gaps, reason, can_fail=True)
        return None


def _is_beyond_the_driver(binary: Binary, gpu: Version, codes: set[Code]) -> bool:
    return codes == {Code.NONE} and any(image.target.loads_on(gpu) for image in binary.images)


def _is(libraries: re.Pattern[str], path: str) -> bool:
    return bool(libraries.fullmatch(os.path.basename(path)))

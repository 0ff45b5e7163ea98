"""Follows torch's settings for autocast and TF32."""

from collections.abc import Sequence

import torch
from torch import Tensor

from evoformer._torch.routing import HAS_CUSTOM_OPS
from evoformer.runtime.abi import Flag

_ALLOW_TF32 = int(Flag.ALLOW_TF32)  # arithmetic on an enum.IntFlag takes microseconds
_HALVES = (torch.bfloat16, torch.float16)
_FLOAT32 = torch.float32

# Cheaper than a call of `autocast`, so ask it first, except under a tracer, which cannot follow it.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
# Since torch 2.9. Once a program has set it, reading the older allow_tf32 can raise.
HAS_FP32_PRECISION = hasattr(torch._C, "_get_fp32_precision_getter")


def flags(dtype: torch.dtype) -> int:
    """A problem's flags for products in this dtype."""
    if dtype is not _FLOAT32:
        return 0
    matmul = torch.backends.cuda.matmul
    allowed = matmul.fp32_precision == "tf32" if HAS_FP32_PRECISION else matmul.allow_tf32
    return _ALLOW_TF32 if allowed else 0


def sums_in_float16(dtype: torch.dtype) -> bool:
    """Whether torch has been asked to, for products in this dtype. Needs torch 2.7."""
    return dtype is torch.float16 and bool(torch.backends.cuda.matmul.allow_fp16_accumulation)


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    """Casts to the autocast dtype, unless the caller has chosen one 16-bit dtype for all."""
    first = tensors[0].dtype
    is_settled = first in _HALVES
    for tensor in tensors[1:]:
        is_settled = is_settled and tensor.dtype == first
    dtype = None if is_settled else autocast_dtype(tensors[0])
    if dtype is None:
        return tensors
    return [t.to(dtype) if t.dtype in (*_HALVES, _FLOAT32) else t for t in tensors]


def product_dtype(tensor: Tensor) -> torch.dtype:
    """What a layer multiplies this tensor in. Autocast applies to float32 alone, as above."""
    dtype = autocast_dtype(tensor) if tensor.dtype == _FLOAT32 else None
    return tensor.dtype if dtype is None else dtype


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device = "cuda" if tensor.is_cuda else "cpu"
    if HAS_CUSTOM_OPS:  # these two took a device in the same release
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    if device == "cuda":
        return torch.get_autocast_gpu_dtype() if torch.is_autocast_enabled() else None
    return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None

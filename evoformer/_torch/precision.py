"""Follows torch's settings for autocast and TF32."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from evoformer._torch.routing import HAS_CUSTOM_OPS

_HALVES = (torch.bfloat16, torch.float16)
_FLOAT32 = torch.float32

# Cheaper than a call of `autocast`, so ask it first, except under a tracer, which cannot follow it.
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
# Since torch 2.9. Once a program has set it, reading the older allow_tf32 can raise.
HAS_FP32_PRECISION = hasattr(torch._C, "_get_fp32_precision_getter")

# torch.backends takes several times as long to give these.
_settings: Any = torch._C
allows_tf32: Callable[[], bool] = (
    (lambda: _settings._get_fp32_precision_getter("cuda", "matmul") == "tf32")
    if HAS_FP32_PRECISION
    else _settings._get_cublas_allow_tf32
)


def wide(dtype: torch.dtype) -> torch.dtype:
    """What sums and statistics are taken in."""
    return dtype if dtype is torch.float64 else _FLOAT32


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

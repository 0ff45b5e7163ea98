"""Finds the GPU, the stream, the allocator and cuBLAS for a call."""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evoformer.runtime import abi, devices, steps

# Takes a shape, strides and a dtype.
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
# A GPU's ordinal, a stream on it, and what allocates on that stream.
Place = tuple[int, int, Allocator]

# torch.cuda.current_stream builds an object, at twenty times the cost. CPU builds lack this one.
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_current_ordinal: Any = getattr(torch._C, "_cuda_getDevice", None)
_current_blas_handle: Any = getattr(torch._C, "_cuda_getCurrentBlasHandle", None)
# What compiled graphs allocate with, since torch 2.3: it skips the argument parser and dispatcher.
_allocate_on_current_gpu: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


class _Thread(threading.local):
    functions = 0  # the address of torch's cuBLAS functions, once this thread may use them


_thread = _Thread()


def locate(tensor: Tensor) -> Place | None:
    """Where the kernels run for this tensor, or None if it takes the CPU path."""
    if not tensor.is_cuda:
        return None
    ordinal = tensor.get_device()
    if _allocate_on_current_gpu and ordinal == _current_ordinal():
        return ordinal, _current_stream(ordinal), _allocate_on_current_gpu
    return ordinal, _current_stream(ordinal), allocator(tensor.device)


def blas(ordinal: int) -> tuple[int, int]:
    """The address of torch's cuBLAS functions, and its handle for this thread and this GPU.

    torch sets the handle to the current stream, and gives it a workspace that only they use.
    """
    if ordinal != _current_ordinal():
        with torch.cuda.device(ordinal):
            return blas(ordinal)
    if not _thread.functions:
        devices.device(ordinal).attach_thread()  # autograd's may have no context, and torch warns
        _thread.functions = ctypes.addressof(_blas_functions())
    return _thread.functions, _current_blas_handle()


@functools.cache
def _blas_functions() -> abi.Blas:
    return steps.find_blas(torch._C.__file__)


def allocator(device: torch.device) -> Allocator:
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=device
    )

"""Finds the GPU, the stream and the allocator for a call."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Takes a shape, strides and a dtype.
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
# A GPU's ordinal, a stream on it, and what allocates on that stream.
Place = tuple[int, int, Allocator]

# torch.cuda.current_stream builds an object, at twenty times the cost. CPU builds lack this one.
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_current_ordinal: Any = getattr(torch._C, "_cuda_getDevice", None)
# What compiled graphs allocate with, since torch 2.3: it skips the argument parser and dispatcher.
_allocate_on_current_gpu: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def locate(tensor: Tensor) -> Place | None:
    """Where the kernels run for this tensor, or None if it takes the CPU path."""
    if not tensor.is_cuda:
        return None
    ordinal = tensor.get_device()
    if _allocate_on_current_gpu and ordinal == _current_ordinal():
        return ordinal, _current_stream(ordinal), _allocate_on_current_gpu
    return ordinal, _current_stream(ordinal), allocator(tensor.device)


def reusing(place: Place) -> Place:
    """The same place, which gives the same memory whenever it is asked for the same shape."""
    return place[0], place[1], functools.cache(place[2])


def allocator(device: torch.device) -> Allocator:
    return lambda shape, steps, dtype: torch.empty_strided(shape, steps, dtype=dtype, device=device)

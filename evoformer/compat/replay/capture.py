"""Makes CUDA graphs, and says how much memory they may take."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

_Result = TypeVar("_Result")


def captured(
    run: Callable[[], _Result], device: torch.device
) -> tuple[torch.cuda.CUDAGraph, _Result]:
    """Not by torch.cuda.graph, which waits for the GPU and may collect Python's garbage."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    # The first graph gives the generator tensors, which a later one may change in any mode.
    with torch.cuda.stream(_stream(device)), torch.inference_mode(False), torch.no_grad():
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            result = run()
        finally:
            _end(graph, pool, device)
    return graph, result


def has_native_allocator() -> bool:
    return torch.cuda.get_allocator_backend() == "native"


def available_memory(device: torch.device) -> int:
    """In bytes, with what torch has cached."""
    if not has_native_allocator():
        return 0
    free, total = torch.cuda.mem_get_info(device)
    statistics = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, used = (statistics[f"{kind}_bytes"]["all"]["current"] for kind in _KINDS)
    share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    return int(min(free + reserved, share * total) - used)


_KINDS = "reserved", "allocated"


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps its workspaces for a stream for ever, so they must not come from a graph."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        square = torch.ones(16, 16, device=device)
        torch.addmm(square[0], square @ square, square)
    stream.synchronize()
    return stream


def _end(graph: torch.cuda.CUDAGraph, pool: tuple[int, int], device: torch.device) -> None:
    """Where a capture fails, torch leaves its allocator and its generator as if it went on."""
    try:
        graph.capture_end()
    except RuntimeError:
        for name in "_cuda_endAllocateToPool", "_cuda_endAllocateCurrentStreamToPool":
            with contextlib.suppress(AttributeError, RuntimeError):
                getattr(torch._C, name)(device.index, pool)
                torch._C._cuda_releasePool(device.index, pool)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            empty = torch.cuda.CUDAGraph()
            empty.capture_begin(capture_error_mode="thread_local")
            empty.capture_end()
        raise

"""Turns a call's shapes and strides into the launcher's problem and the buffers that it needs."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from evoformer._ops.geometry import (
    Geometry,
    Layout,
    check_width,
    has_transposed_results,
    measure,
    result_strides,
)
from evoformer.runtime.abi import Flag, Problem, Strides, Type
from evoformer.runtime.devices import Device, Pass

WORKSPACE_ALIGNMENT = 128
MAX_LENGTH = 2**24 - 1
MAX_TILES = 2**29 - 1

_TYPES = {
    torch.float16: Type.F16,
    torch.bfloat16: Type.BF16,
    torch.float32: Type.F32,
    torch.float64: Type.F64,
    torch.bool: Type.BOOL,
    torch.int32: Type.LENGTHS,
}

# In the order of Pass.run's arguments.
_OPERANDS = (
    *("q", "k", "v", "mask", "bias", "out", "statistics"),
    *("dout", "dq", "dk", "dv", "dbias", "dmask"),
)
_WITH_CHANNELS = ("q", "k", "v", "out", "dout", "dq", "dk", "dv")
_CONTIGUOUS = ("statistics", "dmask")


class Buffer(NamedTuple):
    """A tensor without its memory."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


# A Buffer as a plain tuple, which Python passes on as arguments without copying it.
Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


@dataclass(frozen=True, slots=True)
class Plan:
    """All of a pass that does not depend on addresses."""

    # Takes Pass.run's arguments. None when there are no logits, and so nothing to launch.
    run: Callable[..., None] | None
    workspace: Allocation
    # In the order of those arguments.
    results: tuple[Allocation, ...]
    # The gradient of the bias or of the mask does not yet have its operand's shape and dtype.
    needs_sums: bool = False


def plan_forward(
    gpu: Device, inputs: dict[str, Tensor | None], scale: float | None, layout: Layout, flags: int
) -> Plan:
    q, geometry = _check(inputs, layout)
    results = {
        "out": _dense(geometry.output(layout), q.dtype, has_transposed_results(q, layout)),
        "statistics": _dense(geometry.statistics, torch.float32),
    }
    if _bias_varies_by_row(inputs["bias"], has_gradient=False):
        flags |= Flag.BIAS_PER_ROW
    run, workspace = _prepare(gpu, geometry, inputs, results, scale, layout, flags)
    return Plan(run, workspace[:], tuple(buffer[:] for buffer in results.values()))


def plan_backward(
    gpu: Device,
    inputs: dict[str, Tensor | None],
    scale: float | None,
    layout: Layout,
    flags: int,
    want_dbias: bool,
    want_dmask: bool,
) -> Plan:
    q, geometry = _check(inputs, layout)
    transposed = has_transposed_results(q, layout)
    results = {
        f"d{name}": _dense(tuple(tensor.shape), q.dtype, transposed)
        for name, tensor in inputs.items()
        if name in ("q", "k", "v") and tensor is not None
    }
    batch, rows, heads, queries, keys, _ = geometry
    bias = inputs["bias"]
    per_row = _bias_varies_by_row(bias, has_gradient=want_dbias)
    needs_sums = want_dmask
    if want_dbias and bias is not None:
        whole = (*batch, rows if per_row else 1, heads, queries, keys)
        if math.prod(whole) == bias.numel() > 0:
            results["dbias"] = _dense(tuple(bias.shape), bias.dtype)
        else:
            results["dbias"] = _dense(whole, torch.float32)
            needs_sums = True
    if want_dmask:
        results["dmask"] = _dense((*batch, rows, heads, 1, keys), torch.float32)
    flags |= Flag.BACKWARD | (Flag.BIAS_PER_ROW if per_row else 0)
    statistics = {"statistics": _dense(geometry.statistics, torch.float32)}
    run, workspace = _prepare(gpu, geometry, inputs, statistics | results, scale, layout, flags)
    return Plan(run, workspace[:], tuple(buffer[:] for buffer in results.values()), needs_sums)


def _check(inputs: dict[str, Tensor | None], layout: Layout) -> tuple[Tensor, Geometry]:
    q, k, v = inputs["q"], inputs["k"], inputs["v"]
    assert q is not None and k is not None and v is not None
    geometry = measure(q, k, v, inputs["bias"], inputs["mask"], layout)
    check_width(geometry)
    if q.dtype == torch.float64:
        raise TypeError(
            "q, k and v are float64, which only the CPU path takes. "
            "Cast them to float32, or move them to the CPU."
        )
    length = max(geometry.queries, geometry.keys)
    if length > MAX_LENGTH:
        raise ValueError(
            f"a row has {length} tokens, and the limit is {MAX_LENGTH}. "
            "Check that the axes of q, k and v are in the right order."
        )
    tiles = math.prod(geometry.logits[:-2]) * -(-length // 64)
    if tiles > MAX_TILES:
        raise ValueError(
            f"batch x rows x heads x ceil(length / 64) is {tiles}, and the limit is {MAX_TILES}. "
            "Split the call over its rows."
        )
    return q, geometry


def _bias_varies_by_row(bias: Tensor | None, has_gradient: bool) -> bool:
    """An expanded bias is shared, unless each row's gradient is needed apart."""
    if bias is None or bias.dim() < 4 or bias.shape[-4] == 1:
        return False
    return has_gradient or bias.stride(-4) != 0


def _dense(shape: tuple[int, ...], dtype: torch.dtype, transposed: bool = False) -> Buffer:
    return Buffer(tuple(shape), result_strides(shape, transposed), dtype)


def _prepare(
    gpu: Device,
    geometry: Geometry,
    inputs: dict[str, Tensor | None],
    results: dict[str, Buffer],
    scale: float | None,
    layout: Layout,
    flags: int,
) -> tuple[Callable[..., None] | None, Buffer]:
    """A plan's `run` and its workspace."""
    if 0 in geometry.logits or geometry.width == 0:
        return None, _dense((0,), torch.uint8)
    buffers = results | {
        name: Buffer(tuple(tensor.shape), tensor.stride(), tensor.dtype)
        for name, tensor in inputs.items()
        if tensor is not None
    }
    strides = {name: _broadcast(buffer, len(geometry.logits)) for name, buffer in buffers.items()}
    if layout == "tokens":
        for name in strides.keys() & _WITH_CHANNELS:
            strides[name][-3], strides[name][-2] = strides[name][-2], strides[name][-3]

    looped = _count_looped_axes(geometry.batch, list(strides.values()))
    offsets = None
    if looped:
        offsets = _offsets(geometry.batch[:looped], buffers, strides)
        columns = [_OPERANDS.index(name) for name in _WITH_CHANNELS]
        if any(launch[column] % 16 for launch in offsets for column in columns):
            flags &= ~int(Flag.ALIGNED)

    problem = Problem(math.prod(geometry.batch[looped:]), *geometry[1:])
    problem.flags = flags
    problem.scale = geometry.scale(scale)
    problem.type = _TYPES[buffers["q"].dtype]
    for name in buffers.keys() & {"mask", "bias", "dbias"}:
        setattr(problem, f"{name}_type", _TYPES[buffers[name].dtype])
    merged = [axis for axis in range(looped, len(geometry.batch)) if geometry.batch[axis] > 1]
    for name in strides.keys() - _CONTIGUOUS:
        batch_stride = strides[name][merged[-1]] if merged else 0
        setattr(problem, name, Strides(batch_stride, *strides[name][-4:]))

    prepared = gpu.prepare(problem)
    workspace = _dense((prepared.workspace_bytes + WORKSPACE_ALIGNMENT,), torch.uint8)
    run = prepared.run if offsets is None else functools.partial(_run_each, prepared, offsets)
    return run, workspace


def _run_each(
    prepared: Pass, launches: list[tuple[int, ...]], stream: int, workspace: int, *addresses: int
) -> None:
    """Each launch has a byte offset into each operand."""
    for offsets in launches:
        pairs = zip(addresses, offsets, strict=False)
        prepared.run(stream, workspace, *(at and at + offset for at, offset in pairs))


def _broadcast(buffer: Buffer, rank: int) -> list[int]:
    """A stride for each of `rank` axes; 0 where the buffer has size 1 or lacks the axis."""
    pairs = zip(buffer.shape, buffer.strides, strict=True)
    return [0] * (rank - len(buffer.shape)) + [0 if size == 1 else step for size, step in pairs]


def _count_looped_axes(batch: Sequence[int], strides: list[list[int]]) -> int:
    """The kernels have one batch axis. Leading axes that cannot merge into it take a loop."""
    axes = [axis for axis, size in enumerate(batch) if size > 1]
    for outer, inner in reversed(list(itertools.pairwise(axes))):
        if any(steps[outer] != steps[inner] * batch[inner] for steps in strides):
            return outer + 1
    return 0


def _offsets(
    sizes: Sequence[int], buffers: dict[str, Buffer], strides: dict[str, list[int]]
) -> list[tuple[int, ...]]:
    def offset(name: str, index: tuple[int, ...]) -> int:
        if name not in buffers:
            return 0
        elements = sum(i * step for i, step in zip(index, strides[name], strict=False))
        return elements * buffers[name].dtype.itemsize

    indices = itertools.product(*map(range, sizes))
    return [tuple(offset(name, index) for name in _OPERANDS) for index in indices]

"""Turns a call's shapes and strides into the launcher's problem and the buffers that it needs."""

import functools
import itertools
import math
from collections.abc import Sequence

from evoformer._ops.attention.abi import AttentionFlag, Problem, Strides
from evoformer._ops.attention.geometry import (
    Geometry,
    Layout,
    check_width,
    has_transposed_results,
    result_strides,
)
from evoformer.runtime.abi import Flag, Type
from evoformer.runtime.devices import Device
from evoformer.runtime.passes import Pass
from evoformer.runtime.plan import Buffer, Plan, Run

MAX_LENGTH = 2**24 - 1
MAX_TILES = 2**29 - 1

_WITH_CHANNELS = ("q", "k", "v", "out", "dout", "dq", "dk", "dv")
_CONTIGUOUS = ("statistics", "dmask")


def plan_forward(
    gpu: Device,
    geometry: Geometry,
    inputs: dict[str, Buffer],
    scale: float | None,
    layout: Layout,
    flags: int,
) -> Plan:
    """Its results are the output and the statistics."""
    q = inputs["q"]
    _check_limits(q, geometry)
    results = {
        "out": _dense(geometry.output(layout), q.type, has_transposed_results(q.strides, layout)),
        "statistics": _dense(geometry.statistics, Type.F32),
    }
    if _bias_varies_by_row(inputs.get("bias"), has_gradient=False):
        flags |= int(AttentionFlag.BIAS_PER_ROW)
    run, workspace_bytes = _prepare(gpu, geometry, inputs | results, scale, layout, flags)
    return Plan(run, workspace_bytes, tuple(results.values()))


def plan_backward(
    gpu: Device,
    geometry: Geometry,
    inputs: dict[str, Buffer],
    scale: float | None,
    layout: Layout,
    flags: int,
    want_dbias: bool,
    want_dmask: bool,
) -> Plan:
    """Its results are dq, dk and dv, then those of dbias and dmask that are wanted.

    The first three are dense, unless `inputs` describes them.
    """
    q, bias = inputs["q"], inputs.get("bias")
    _check_limits(q, geometry)
    transposed = has_transposed_results(q.strides, layout)
    results = {
        f"d{name}": inputs.get(f"d{name}") or _dense(inputs[name].shape, q.type, transposed)
        for name in "qkv"
    }
    batch, rows, heads, queries, keys, _ = geometry
    per_row = _bias_varies_by_row(bias, has_gradient=want_dbias)
    needs_sums = want_dmask
    if want_dbias and bias is not None:
        whole = (*batch, rows if per_row else 1, heads, queries, keys)
        if math.prod(whole) == math.prod(bias.shape) > 0:
            results["dbias"] = _dense(bias.shape, bias.type)
        else:
            results["dbias"] = _dense(whole, Type.F32)
            needs_sums = True
    if want_dmask:
        results["dmask"] = _dense((*batch, rows, heads, 1, keys), Type.F32)
    flags |= int(Flag.BACKWARD) | (int(AttentionFlag.BIAS_PER_ROW) if per_row else 0)
    buffers = inputs | results | {"statistics": _dense(geometry.statistics, Type.F32)}
    run, workspace_bytes = _prepare(gpu, geometry, buffers, scale, layout, flags)
    return Plan(run, workspace_bytes, tuple(results.values()), needs_sums)


def _check_limits(q: Buffer, geometry: Geometry) -> None:
    check_width(geometry)
    if q.type == Type.F64:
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


def _bias_varies_by_row(bias: Buffer | None, has_gradient: bool) -> bool:
    """An expanded bias is shared, unless each row's gradient is needed apart."""
    if bias is None or len(bias.shape) < 4 or bias.shape[-4] == 1:
        return False
    return has_gradient or bias.strides[-4] != 0


def _dense(shape: tuple[int, ...], element: Type, transposed: bool = False) -> Buffer:
    return Buffer(tuple(shape), result_strides(shape, transposed), element)


def _prepare(
    gpu: Device,
    geometry: Geometry,
    buffers: dict[str, Buffer],
    scale: float | None,
    layout: Layout,
    flags: int,
) -> tuple[Run | None, int]:
    """A plan's `run` and the size of its workspace."""
    if 0 in geometry.logits or geometry.width == 0:
        return None, 0
    strides = {name: _broadcast(buffer, len(geometry.logits)) for name, buffer in buffers.items()}
    if layout == "tokens":
        for name in strides.keys() & _WITH_CHANNELS:
            strides[name][-3], strides[name][-2] = strides[name][-2], strides[name][-3]

    looped = _count_looped_axes(geometry.batch, list(strides.values()))
    offsets = None
    if looped:
        offsets = _offsets(geometry.batch[:looped], buffers, strides)
        columns = [Problem.operands.index(name) for name in _WITH_CHANNELS]
        if any(launch[column] % 16 for launch in offsets for column in columns):
            flags &= ~int(Flag.ALIGNED)

    problem = Problem(math.prod(geometry.batch[looped:]), *geometry[1:])
    problem.flags = flags
    problem.scale = geometry.scale(scale)
    problem.type = buffers["q"].type
    for name in buffers.keys() & {"mask", "bias", "dbias"}:
        setattr(problem, f"{name}_type", buffers[name].type)
    merged = [axis for axis in range(looped, len(geometry.batch)) if geometry.batch[axis] > 1]
    for name in strides.keys() - _CONTIGUOUS:
        batch_stride = strides[name][merged[-1]] if merged else 0
        setattr(problem, name, Strides(batch_stride, *strides[name][-4:]))

    prepared = gpu.prepare(problem)
    run = prepared.run if offsets is None else functools.partial(_run_each, prepared, offsets)
    return run, prepared.workspace_bytes


def _run_each(
    prepared: Pass,
    launches: list[tuple[int, ...]],
    stream: int,
    workspace: int,
    operands: Sequence[int],
) -> None:
    """Each launch has a byte offset into each operand."""
    for offsets in launches:
        pairs = zip(operands, offsets, strict=True)
        prepared.run(stream, workspace, [at and at + offset for at, offset in pairs])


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
        return elements * buffers[name].type.bytes

    indices = itertools.product(*map(range, sizes))
    return [tuple(offset(name, index) for name in Problem.operands) for index in indices]

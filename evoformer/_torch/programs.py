"""Runs a pass of any op. The first of its kind is checked and recorded, and then kept.

A core that has slept between passes has cold caches, so each further function on a repeated call's
path costs a microsecond or two.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evoformer import _usage
from evoformer._ops import passes
from evoformer._ops.op import Op
from evoformer._program.program import Part, Program, has_problem
from evoformer._program.recorder import Gpu, Recorder
from evoformer._program.view import VECTOR_BYTES, Buffer, View, dense_strides
from evoformer._torch import arguments, placement, plain
from evoformer._torch.arguments import DTYPES, TYPES, Tensors
from evoformer._torch.cache import Cache
from evoformer.runtime import devices
from evoformer.runtime.abi import Stream, Type

cache: Cache["Bound | None"] = Cache()  # None is for tensors to convert first

_ALLOCATED = {**DTYPES, Type.BOOL: torch.uint8}
_is_deterministic = torch._C._get_deterministic_algorithms


def run(
    op: Op,
    which: passes.Pass,
    tensors: Any,
    options: tuple[Any, ...],
    allows_tf32: bool,
    counted: str | None = None,
) -> list[Any]:
    """`counted` is the function that the line at exit gives this call to."""
    place = placement.locate(tensors[0])
    addresses = [0 if t is None else t.data_ptr() for t in tensors]
    # With the tensors' layouts, this is all that the recorder is given.
    kind = (
        op, which, options, allows_tf32, _is_deterministic(), place and place[0],
        addresses.count(0),
        math.gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES
        or tuple([address % VECTOR_BYTES for address in addresses]),
    )  # fmt: skip
    if (bound := cache.find(kind, tensors, _record)) is None:
        return _run_converted(op, which, tensors, options, allows_tf32, counted)
    if counted and bound.is_served:
        _usage.calls[counted] += 1

    held = [*tensors, *bound.room]
    addresses += bound.no_addresses
    _, stream, allocate = place or (0, 0, placement.allocator(tensors[0].device))
    blas, handle = placement.blas(bound.ordinal) if bound.multiplies else (0, 0)
    state: dict[str, Any] = {}
    for allocations, steps, frees in bound.parts:
        for slot, allocation in allocations:
            held[slot] = allocate(*allocation)
            addresses[slot] = held[slot].data_ptr()
        if type(steps) is Part:
            plain.run(bound.program, steps, held, state)
        else:
            if bound.is_unrehearsed:
                steps.run(Stream.REHEARSAL, blas, handle, addresses)
            steps.run(stream, blas, handle, addresses)
        # Safe, since torch reuses memory only in the stream's order.
        for slot in frees:
            held[slot] = None
    for slot in bound.overwritten:
        bound.is_unrehearsed = False
        if not held[slot].is_inference():  # so that a graph which saved it refuses to use it
            torch.autograd.graph.increment_version(held[slot])
    return [held[slot] for slot in bound.results]


class Bound:
    """A program in torch's terms, with its steps linked for one GPU."""

    def __init__(self, program: Program, inputs: int, ordinal: int, is_served: bool) -> None:
        self.program, self.ordinal, self.is_served = program, ordinal, is_served
        # The last slot stays empty, for the results that are absent.
        self.room: list[Any] = [None] * (program.slots - inputs + 1)
        self.no_addresses = [0] * (program.slots - inputs)
        self.results = [-1 if slot is None else slot for slot in program.results]
        self.overwritten = [slot for slot in self.results if 0 <= slot < inputs]
        # It may write to an input many times, so its first run checks every step before any starts.
        self.is_unrehearsed = bool(self.overwritten)
        self.multiplies = any(part.multiplies for part in program.parts)
        self.parts: list[tuple[Any, Any, list[int]]] = []
        for part in program.parts:
            sizes = [(a.slot, (a.shape, a.strides, _ALLOCATED[a.type])) for a in part.allocations]
            launches = program.launches(part) if part.is_launched else None
            steps = devices.device(ordinal).link(launches, program.slots) if launches else part
            self.parts.append((sizes, steps, part.frees))


def lay_out(r: Recorder, given: Sequence[View | None], results: Sequence[View | None]) -> Program:
    is_launched = (lambda step: False) if r.is_plain else has_problem
    return Program(r, given, results, is_launched, is_apart=r.is_plain)


def _record(kind: tuple[Any, ...], tensors: Tensors) -> Bound | None:
    op, which, options, allows_tf32, is_deterministic, ordinal = kind[:6]
    start = 0 if isinstance(which, int) else 1
    inputs = tensors[start : start + len(op.inputs)]
    is_taken = which in (passes.PREPARING, passes.PREPARED) or arguments.check(op, inputs, options)
    bound = None
    while bound is None and not any(map(_must_convert, tensors)):
        gpu = Gpu.of(devices.device(ordinal)) if ordinal is not None and is_taken else None
        r, given = Recorder(gpu, allows_tf32, is_deterministic), list(map(_view, tensors))
        results = passes.record(r, op, which, given, arguments.as_options(op, options))
        # Plain PyTorch on a GPU is not ours.
        is_served = op.is_counted and (is_taken or ordinal is None)
        bound = Bound(lay_out(r, given, results), len(given), ordinal or 0, is_served)
        if gpu and gpu.family != devices.device(ordinal).family():
            bound = None  # the driver refused a unit, and another module took its place
    return bound


def _view(tensor: Tensor | None) -> View | None:
    if tensor is None:
        return None
    shape = tuple(tensor.shape)
    strides = dense_strides(shape) if tensor.is_contiguous() else tensor.stride()
    return View(Buffer(0, tensor.data_ptr() % VECTOR_BYTES), 0, shape, strides, TYPES[tensor.dtype])


def _must_convert(tensor: Tensor | None) -> bool:
    """A mask can have any dtype, and a lazily negated view's memory holds the wrong sign.

    A gradient can have no memory at all: it may be a zero, or a collective's future result.
    """
    if tensor is None:
        return False
    is_hollow = not (tensor.data_ptr() or tensor.is_meta or tensor.numel() == 0)
    return is_hollow or tensor.is_neg() or tensor.dtype not in TYPES


def _convert(tensor: Tensor) -> Tensor:
    dtype = tensor.dtype if tensor.dtype in TYPES else torch.float32
    copy = torch.empty(tensor.shape, dtype=dtype, device=tensor.device)
    copy.copy_(tensor)
    return copy


def _run_converted(op: Op, which: passes.Pass, tensors: Any, *rest: Any) -> list[Any]:
    converted = [_convert(t) if _must_convert(t) else t for t in tensors]
    results = run(op, which, converted, *rest)
    for given, copy in zip(tensors, converted, strict=True):
        if copy is not given:
            results = [given.copy_(copy) if result is copy else result for result in results]
    return results

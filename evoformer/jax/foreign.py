"""Lowers a pass to one call of the launcher.

The call holds a key and no address, since XLA's compilation cache outlives the process. JAX lowers
a function before it looks in that cache, so by then this process has its own program for the key.
"""

import functools
import hashlib
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from evoformer._ops import passes
from evoformer._program.program import Program
from evoformer._program.recorder import Gpu, Recorder
from evoformer._program.view import Buffer, Shape, View, dense_strides
from evoformer.archs.families import Feature
from evoformer.jax import gpus, versions
from evoformer.jax.passes import Pass, describe, is_deterministic, type_of
from evoformer.runtime import devices, xla
from evoformer.runtime.abi import Type
from evoformer.runtime.steps import ABSENT

# What NVIDIA advises for cuBLAS, from Hopper on and before it.
_BLAS_BYTES, _OLDER_BLAS_BYTES = 32 << 20, 4 << 20
_LEAST_SCRATCH_BYTES = 256

_lock = threading.Lock()


class _Linked(NamedTuple):
    key: str
    scratch_bytes: int
    aliases: dict[int, int]  # by operand, the result that overwrites it


def lower(context: Any, *operands: Any, call: Pass) -> Sequence[Any]:
    arrays = context.avals_in
    call.op.check(describe(call.op, call.named(arrays)), call.options, True)
    with _lock:
        _register()
        given = tuple((array.shape, type_of(array)) for array in arrays)
        key, scratch_bytes, aliases = _link(call, given, is_deterministic())
    scratch = versions.shaped(arrays[0], (scratch_bytes,), jnp.dtype("uint8"))
    context = context.replace(avals_out=[*context.avals_out, scratch])
    return list(versions.call_handler(context, operands, key, aliases))[:-1]


@functools.cache
def _register() -> None:
    versions.register_handler(xla.handler(versions.IS_LEGACY), gpus.PLATFORM.upper())


@functools.cache
def _link(call: Pass, given: tuple[tuple[Shape, Type], ...], is_repeatable: bool) -> _Linked:
    """A call's buffers are its operands, its results, and then one of scratch."""
    text = repr((call.op.name, call[1:], given, is_repeatable))
    key = hashlib.sha256(text.encode()).hexdigest()[: xla.KEY_LENGTH]
    scratch, scratch_bytes = len(given) + len(call.results), _LEAST_SCRATCH_BYTES
    names = passes.given_names(call.op, call.which)
    operands = {names.index(name): index for index, name in enumerate(call.given)}
    for device in gpus.usable():
        family = None
        while family != device.family():  # the driver may refuse a unit, and so change the module
            family = device.family()
            program = _record(call, given, device, is_repeatable)
            (part,) = program.parts
            size = _BLAS_BYTES if family.has(Feature.WGMMA) else _OLDER_BLAS_BYTES
            blas_bytes = size * part.multiplies
            # By the program's slot: a buffer, and an offset. Its one arena follows cuBLAS's bytes.
            places = {slot: (index, 0) for slot, index in operands.items()}
            slots = [slot for slot in program.results if slot is not None]
            places |= {slot: (len(given) + i, 0) for i, slot in enumerate(slots)}
            places |= dict.fromkeys(part.frees, (scratch, blas_bytes)) | {ABSENT[0]: ABSENT}
            launches = [
                (problem, [(places[slot][0], places[slot][1] + offset) for slot, offset in at])
                for problem, at in program.launches(part)
            ]
            steps = device.link(launches, scratch + 1)
        xla.add(key, steps, scratch + 1, gpus.blas() if blas_bytes else None, blas_bytes)
        arena_bytes = sum(a.shape[0] for a in part.allocations if a.slot in part.frees)
        scratch_bytes = max(scratch_bytes, blas_bytes + arena_bytes)
    aliases = {operands[slot]: i for i, slot in enumerate(slots) if slot in operands}
    return _Linked(key, scratch_bytes, aliases)


def _record(
    call: Pass, given: Sequence[tuple[Shape, Type]], device: devices.Device, is_repeatable: bool
) -> Program:
    views = call.named([View(Buffer(0), 0, shape, dense_strides(shape), t) for shape, t in given])
    inputs = [views.get(name) for name in passes.given_names(call.op, call.which)]
    r = Recorder(Gpu.of(device), call.allows_tf32, is_repeatable)
    found = passes.record(r, call.op, call.which, inputs, call.options)
    named = dict(zip(call.op.inputs if call.is_backward else call.results, found, strict=False))
    results = [view and r.contiguous(view) for view in map(named.get, call.results)]
    # XLA holds all of a call's buffers from its start to its end, so a cut would spare nothing.
    return Program(r, inputs, results, is_whole=True)

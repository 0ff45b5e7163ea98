"""Runs the public ops on the real launcher and emulated kernels, with CPU tensors."""

import contextlib
import ctypes
import functools
import math
import tempfile
import threading
from pathlib import Path
from unittest import mock

from evoformer._ops import kernels
from evoformer.build.families import UNITS
from evoformer.runtime import abi, devices
from tests.standin.driver import A10, P100, T4, V100
from tests.standin.kernels import unit_library
from tests.standin.machine import Machine

# The GPU with the least shared memory in each family.
_GPUS = {"generic": P100, "sm70": V100, "sm75": T4, "sm80": A10}
FAMILIES = tuple(_GPUS)

_ELEMENT_BYTES = {
    **{abi.Type.ABSENT: 0, abi.Type.BOOL: 1, abi.Type.F16: 2, abi.Type.BF16: 2},
    **{abi.Type.F32: 4, abi.Type.LENGTHS: 4, abi.Type.F64: 8},
}
_OPERANDS = abi.CALL_FIELDS[abi.CALL_FIELDS.index("q") :]
_POISON = 0xFF  # a NaN in every float type

_run = devices.Pass.run
_call = threading.local()


@contextlib.contextmanager
def emulated(family):
    """Yields the stand-in driver. A kernel that breaks a rule raises kernels.KernelFault."""
    machine = _machine(family)
    machine.driver.launches.clear()
    machine.driver.calls.clear()

    def run(prepared, stream, workspace, *addresses):
        _call.extents = _extents(prepared._owned[0], dict(zip(_OPERANDS, addresses, strict=False)))
        _call.extents.append((workspace, workspace + prepared.workspace_bytes, True))
        ctypes.memset(workspace, _POISON, prepared.workspace_bytes)
        try:
            _run(prepared, stream, workspace, *addresses)
        finally:
            machine.driver.raise_crash()

    with (
        machine.active(),
        mock.patch.object(devices.Pass, "run", run),
        mock.patch.multiple(kernels, locate=_locate, _plans={}),
    ):
        yield machine.driver


def _locate(tensor):
    assert not tensor.is_cuda, "emulated kernels cannot read a real GPU's memory"
    return (0, 0, kernels.allocator(tensor.device)) if tensor.is_cpu else None


@functools.cache
def _machine(family):
    directory = tempfile.TemporaryDirectory(prefix="evoformer-emulated-")
    # With one SM, even small problems put several rows in a block, as real ones do.
    machine = Machine(Path(directory.name), [_GPUS[family]._replace(multiprocessors=1)])
    machine.owned_directory = directory
    machine.driver.execute = _execute
    return machine


def _execute(launch, argument):
    module = launch.function.module
    shape = launch.blocks, launch.threads, launch.shared_bytes
    (unit,) = (unit for unit in UNITS[module.family] if unit.name == module.unit)
    unit_library(unit).launch(launch.function.name, *shape, argument, _call.extents)


def _extents(problem, addresses):
    """The (begin, end, writable) of each operand. Dense results are poisoned on the way."""
    batch, rows, heads = problem.batch, problem.rows, problem.heads
    queries = batch, rows, heads, problem.queries, problem.width
    keys = batch, rows, heads, problem.keys, problem.width
    bias_rows = rows if problem.flags & abi.Flag.BIAS_PER_ROW else 1
    bias = batch, bias_rows, heads, problem.queries, problem.keys
    mask = batch, rows, 1, 1, 1 if problem.mask_type == abi.Type.LENGTHS else problem.keys
    shapes = {
        **dict.fromkeys(("q", "out", "dout", "dq"), queries),
        **dict.fromkeys(("k", "v", "dk", "dv"), keys),
        **{"mask": mask, "bias": bias, "dbias": bias},
    }
    floats_per_head = {"statistics": 2 * problem.queries, "dmask": problem.keys}
    backward = problem.flags & abi.Flag.BACKWARD
    results = ("dq", "dk", "dv", "dbias", "dmask") if backward else ("out", "statistics")

    extents = []
    for name, address in addresses.items():
        if not address:
            continue
        if name in floats_per_head:
            element, count = 4, batch * rows * heads * floats_per_head[name]
            span = count
        else:
            element = _ELEMENT_BYTES[getattr(problem, f"{name}_type", problem.type)]
            strides = [getattr(getattr(problem, name), axis) for axis, _ in abi.Strides._fields_]
            span = 1 + sum((n - 1) * step for n, step in zip(shapes[name], strides, strict=True))
            count = math.prod(shapes[name])
        if name in results and span == count:
            ctypes.memset(address, _POISON, span * element)
        extents.append((address, address + span * element, name in results))
    return extents

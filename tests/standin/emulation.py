"""Runs the public ops on the real launcher and emulated kernels, with CPU tensors."""

import contextlib
import ctypes
import functools
import tempfile
import threading
from pathlib import Path
from unittest import mock

from evoformer._ops.registry import UNITS
from evoformer._torch import placement, plans
from evoformer.archs import families
from evoformer.archs.gpus import GPUS
from evoformer.archs.targets import Target
from evoformer.runtime.passes import Pass
from tests.standin.driver import Gpu
from tests.standin.kernels import unit_library
from tests.standin.machine import TARGETS, Machine

FAMILIES = tuple(
    name for name, family in families.FAMILIES.items() if not family.has(families.Feature.WGMMA)
)

_POISON = 0xFF  # a NaN in every float type

_run = Pass.run
_call = threading.local()


@contextlib.contextmanager
def emulated(family):
    """Yields the stand-in driver. A kernel that breaks a rule raises kernels.KernelFault."""
    machine = _machine(family)
    machine.driver.launches.clear()
    machine.driver.calls.clear()

    def run(prepared, stream, workspace, operands):
        _call.extents = list(_extents(prepared.problem, operands))
        _call.extents.append((workspace, workspace + prepared.workspace_bytes, True))
        ctypes.memset(workspace, _POISON, prepared.workspace_bytes)
        try:
            _run(prepared, stream, workspace, operands)
        finally:
            machine.driver.raise_crash()

    with (
        machine.active(),
        mock.patch.object(Pass, "run", run),
        mock.patch.object(placement, "locate", _locate),
        mock.patch.object(plans, "cache", {}),
    ):
        yield machine.driver


def _locate(tensor):
    assert not tensor.is_cuda, "emulated kernels cannot read a real GPU's memory"
    return (0, 0, placement.allocator(tensor.device)) if tensor.is_cpu else None


@functools.cache
def _machine(family):
    """Has the GPU of that family with the least shared memory."""
    served = [gpu for gpu in GPUS if families.family_of(Target(False, gpu)).name == family]
    gpu = min(served, key=lambda gpu: GPUS[gpu].shared_kib)
    targets = dict.fromkeys([*TARGETS, str(Target(False, served[0]))])
    directory = tempfile.TemporaryDirectory(prefix="evoformer-emulated-")
    # With one SM, even small problems give a block several rows, as real ones do.
    smallest = Gpu(GPUS[gpu].examples, gpu, GPUS[gpu].shared_kib << 10, multiprocessors=1)
    machine = Machine(Path(directory.name), [smallest], targets)
    machine.owned_directory = directory
    machine.driver.execute = _execute
    return machine


def _execute(launch, argument):
    module = launch.function.module
    shape = launch.blocks, launch.threads, launch.shared_bytes
    (unit,) = (unit for unit in UNITS[module.family] if unit.name == module.unit)
    unit_library(unit).launch(launch.function.name, *shape, argument, _call.extents)


def _extents(problem, addresses):
    """The (begin, end, writable) of each operand.

    Dense results are poisoned on the way, unless they take an input's place.
    """
    for name, address in zip(problem.operands, addresses, strict=True):
        if address:
            extent = problem.extent(name)
            if extent.is_result and extent.is_dense and addresses.count(address) == 1:
                ctypes.memset(address, _POISON, extent.bytes)
            yield address, address + extent.bytes, extent.is_result

"""Runs the public ops on the real launcher and emulated kernels, with CPU tensors."""

import contextlib
import ctypes
import functools
import tempfile
import threading
from pathlib import Path
from unittest import mock

from evoformer._ops.registry import UNITS
from evoformer._torch import placement, programs
from evoformer.archs import families
from evoformer.archs.gpus import GPUS
from evoformer.archs.targets import Target
from evoformer.runtime import steps
from tests.standin.blas import Blas
from tests.standin.driver import Gpu
from tests.standin.kernels import unit_library
from tests.standin.machine import TARGETS, Machine

FAMILIES = tuple(
    name for name, family in families.FAMILIES.items() if not family.has(families.Feature.WGMMA)
)

_POISON = 0xFF  # a NaN in every float type

_call = threading.local()


@contextlib.contextmanager
def emulated(family):
    """Yields the stand-in driver. A kernel that breaks a rule raises kernels.KernelFault."""
    machine = _machine(family)
    machine.driver.launches.clear()
    machine.driver.calls.clear()

    blas = Blas(machine.driver.gpus[0].capability >= (8, 0), before=lambda: _call.enter_step())

    def raise_crash():
        machine.driver.raise_crash()
        if blas.crash:
            raise blas.crash

    class Bound(programs.Bound):
        def __init__(self, program, *arguments):
            super().__init__(program, *arguments)
            self.parts = [
                (sizes, own if own is part else _Watched(program, part, own, raise_crash), frees)
                for part, (sizes, own, frees) in zip(program.parts, self.parts, strict=True)
            ]

    with machine.active(), cpu_as_gpu(blas=blas), mock.patch.object(programs, "Bound", Bound):
        yield machine.driver


@contextlib.contextmanager
def cpu_as_gpu(allocate=None, stream=0, blas=None):
    """Sends CPU tensors to GPU 0 of the machine that is active. Products do nothing by default."""

    def locate(tensor):
        assert not tensor.is_cuda, "the stand-in driver cannot read a real GPU's memory"
        return (
            (0, stream, allocate or placement.allocator(tensor.device)) if tensor.is_cpu else None
        )

    with (
        mock.patch.multiple(placement, locate=locate, blas=(blas or Blas()).find),
        mock.patch.object(programs, "cache", {}),
    ):
        yield


class _Watched:
    """Runs a part of a program as it stands, and follows the launcher from step to step."""

    def __init__(self, program, part, linked, raise_crash):
        self._program, self._part, self._linked = program, part, linked
        self._raise_crash, self._first_uses = raise_crash, {}
        for step in (step for part in program.parts for step in part.steps):
            for view in step.views.values():
                self._first_uses.setdefault(view.buffer, step)

    def run(self, stream, blas, handle, addresses):
        _call.enter_step, _call.step = functools.partial(self._enter_step, addresses), None
        try:
            self._linked.run(stream, blas, handle, addresses)
        finally:
            self._raise_crash()

    def _enter_step(self, addresses):
        """The (begin, end, writable) of each of its views. A new buffer is poisoned on the way."""
        step, extents = self._part.steps[steps._thread.error.step], []
        is_new, _call.step = step is not _call.step, step
        for name, view in step.views.items():
            slot, offset = self._program.place(view)
            begin, size = addresses[slot] + offset, view.type.bytes
            if is_new and self._first_uses[view.buffer] is step:  # an input's has no bytes
                ctypes.memset(begin - view.offset * size, _POISON, view.buffer.bytes)
            extents.append((begin, begin + view.span * size, name in step.writes))
        return extents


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
    unit_library(unit).launch(launch.function.name, *shape, argument, _call.enter_step())

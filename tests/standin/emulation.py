"""Runs the public ops on the real launcher and emulated kernels, with CPU tensors."""

import contextlib
import ctypes
import functools
from unittest import mock

from evoformer._torch import placement, programs
from evoformer._torch.cache import Cache
from evoformer.runtime import steps
from tests.standin.blas import Blas
from tests.standin.families import POISON, machine_of, running


@contextlib.contextmanager
def emulated(family):
    """Yields the stand-in driver. A kernel that breaks a rule raises kernels.KernelFault."""
    machine = machine_of(family)
    machine.driver.launches.clear()
    machine.driver.calls.clear()

    blas = Blas(machine.driver.gpus[0].capability >= (8, 0), before=lambda: running.enter_step())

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
        mock.patch.object(programs, "cache", Cache()),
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
        running.enter_step, running.step = functools.partial(self._enter_step, addresses), None
        try:
            self._linked.run(stream, blas, handle, addresses)
        finally:
            self._raise_crash()

    def _enter_step(self, addresses):
        """The (begin, end, writable) of each of its views. A new buffer is poisoned on the way."""
        step, extents = self._part.steps[steps._thread.error.step], []
        is_new, running.step = step is not running.step, step
        for name, view in step.views.items():
            slot, offset = self._program.place(view)
            begin, size = addresses[slot] + offset, view.type.bytes
            if is_new and self._first_uses[view.buffer] is step:  # an input's has no bytes
                ctypes.memset(begin - view.offset * size, POISON, view.buffer.bytes)
            extents.append((begin, begin + view.span * size, name in step.writes))
        return extents

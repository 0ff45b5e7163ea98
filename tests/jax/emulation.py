"""Has XLA's CPU backend call the real handler, on the real launcher and emulated kernels."""

import contextlib
import ctypes
import functools
from pathlib import Path
from unittest import mock

import jax
import jaxlib
from jax.interpreters import mlir

from evoformer.jax import foreign, gpus, primitive, versions
from evoformer.runtime import xla
from tests.standin import blas as standin_blas
from tests.standin.compiler import CSRC, compile_cached, including
from tests.standin.driver import context_of
from tests.standin.families import POISON, machine_of, running

STREAM = 0x57

_Address, _Size = ctypes.c_void_p, ctypes.c_size_t
_Addresses = ctypes.POINTER(_Address)
_CPU_CONVENTION = 3  # the legacy one that has an opaque string: (results, operands, opaque, ...)


class Blas(standin_blas.Blas):
    """With the functions that make and set up a handle. A product needs both settings."""

    def __init__(self, is_ampere_or_later):
        super().__init__(is_ampere_or_later, before=self._check_handle)
        self._own = (
            ctypes.CFUNCTYPE(ctypes.c_int, _Addresses)(self._create),
            ctypes.CFUNCTYPE(ctypes.c_int, _Address, _Address)(self._set_stream),
            ctypes.CFUNCTYPE(ctypes.c_int, _Address, _Address, _Size)(self._set_workspace),
        )
        self.functions = xla.Blas(self.table, *(ctypes.cast(f, _Address) for f in self._own))

    def _create(self, handle):
        handle[0] = standin_blas.HANDLE
        return 0

    def _set_stream(self, handle, stream):
        self.stream, self.workspace = stream, None
        return 0

    def _set_workspace(self, handle, address, size):
        self.workspace = address, address + size
        return 0

    def _check_handle(self):
        begin, end, _ = running.enter_step()[-1]
        assert self.stream == STREAM and begin == self.workspace[0] and self.workspace[1] <= end
        ctypes.memset(begin, POISON, self.workspace[1] - begin)


class _Bridge:
    """XLA keeps a target's first handler, so one bridge leads to the active machine."""

    def __init__(self):
        self.machine, self.calls = None, {}  # by key: its operands, its results and their aliases
        if versions.IS_LEGACY:
            kind = ctypes.CFUNCTYPE(None, _Addresses, _Addresses, _Address, _Size, _Address)
            self._entry = kind(self._call_legacy)
        else:
            flags = ["-shared", "-w", f"-I{CSRC}", f"-I{Path(jaxlib.__file__).parent / 'include'}"]
            source = including(Path(__file__).with_name("shim.cpp"))
            self.shim = ctypes.CDLL(str(compile_cached("shim.so", source, flags)))
            self._entry = self.shim.shim
            self._own = ctypes.CFUNCTYPE(_Address, _Address, _Size, _Addresses, _Address)(
                self._call
            )
            _Address.in_dll(self.shim, "execute").value = ctypes.cast(self._own, _Address).value
            _Address.in_dll(self.shim, "stream").value = STREAM
        self._is_registered, self.ordinal = False, 0

    def lead_to(self, machine):
        self.machine, self._handler = machine, xla.handler(versions.IS_LEGACY)
        if not versions.IS_LEGACY:
            _Address.in_dll(self.shim, "handler").value = self._handler
        if not self._is_registered:
            versions.register_handler(ctypes.cast(self._entry, _Address).value, "cpu")
            self._is_registered = True

    def note(self, call_handler, context, operands, key, aliases):
        self.calls[key] = context.avals_in, context.avals_out, aliases
        return call_handler(context, operands, key, aliases)

    def _prepare(self, key, length, buffers):
        """Results start as NaN, and a kernel may touch nothing but this call's buffers."""
        self.machine.driver.thread.context = context_of(self.ordinal)
        operands, results, aliases = self.calls.get(
            ctypes.string_at(key, length).decode(), ((),) * 3
        )
        extents = []
        for index, array in enumerate((*operands, *results)):
            size, result = array.size * array.dtype.itemsize, index - len(operands)
            extents.append((buffers[index], buffers[index] + size, result >= 0 or index in aliases))
            if result >= 0 and result not in aliases.values():
                ctypes.memset(buffers[index], POISON, size)
        running.enter_step = lambda: extents

    def _call(self, key, length, buffers, frame):
        """From Python, since on XLA's threads a thread's state lasts for only one callback."""
        self._prepare(key, length, buffers)
        return ctypes.CFUNCTYPE(_Address, _Address)(self._handler)(frame)

    def _call_legacy(self, results, operands, key, length, status):
        counts = map(len, self.calls[ctypes.string_at(key, length).decode()][:2])
        addresses = operands[: next(counts)] + results[: next(counts)]
        buffers = (_Address * len(addresses))(*addresses)
        self._prepare(key, length, buffers)
        handler = ctypes.CFUNCTYPE(None, _Address, _Addresses, _Address, _Size)(self._handler)
        handler(STREAM, buffers, key, length)


bridge = functools.cache(_Bridge)
# The launcher keeps the first functions that it is given for a GPU.
blas_of = functools.cache(lambda machine: Blas(machine.driver.gpus[0].capability >= (8, 0)))


def emulated(family):
    return as_gpu(machine_of(family))


@contextlib.contextmanager
def as_gpu(machine):
    """Every CPU device stands for the GPU of the bridge's ordinal. Yields the stand-in driver."""
    blas = blas_of(machine)
    machine.driver.launches.clear()
    noting = functools.partial(bridge().note, versions.call_handler)
    ordinals = range(len(machine.driver.gpus))
    with (
        machine.active(),
        mock.patch.multiple(gpus, ordinals=lambda: ordinals, blas=lambda: blas.functions),
        mock.patch.multiple(versions, call_handler=noting, _LEGACY_CONVENTION=_CPU_CONVENTION),
        mock.patch.object(foreign, "_register", lambda: bridge().lead_to(machine)),
    ):
        try:
            _lower_with(primitive._lower_for_gpu)
            yield machine.driver
        finally:
            _lower_with(primitive._lower_plain)
            crash, blas.crash = blas.crash, None
            if crash:
                raise crash


def _lower_with(rule):
    mlir.register_lowering(primitive.PRIMITIVE, rule, platform="cpu")
    foreign._link.cache_clear()
    jax.clear_caches()

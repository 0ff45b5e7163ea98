"""Compiles CUDA sources for the emulator, and runs their kernels on host memory."""

import ctypes
import functools
import threading
from pathlib import Path

from tests.standin.compiler import CSRC, compile_cached, including

EMULATOR = Path(__file__).with_name("emulator")

# NVRTC fuses multiplies into adds, which changes the rounding of logits near a large mask.
_FUSE = ["-ffp-contract=fast", "-fexpensive-optimizations"]
if "fma" in Path("/proc/cpuinfo").read_text().split():
    _FUSE.append("-mfma")

_COMMON_FLAGS = ["-fvisibility=hidden", "-fno-strict-aliasing", "-fcf-protection=none"]
_KERNEL_FLAGS = [
    *("-O1", "-shared", "-nostdinc", *_FUSE, *_COMMON_FLAGS),
    *("-fsanitize=thread,alignment", "-fno-sanitize-recover=all", "-fno-exceptions"),
    "--param=tsan-instrument-func-entry-exit=0",
    # The hooks are the emulator's own, so the sanitizers' libraries must stay out.
    *("-nodefaultlibs", "-Wl,-z,defs"),
    *("-include", EMULATOR / "prelude.h", f"-I{EMULATOR}", f"-I{CSRC}"),
]

# An emulated library runs one block at a time, from static state.
_running = threading.Lock()


class KernelFault(Exception):
    pass


class _Extent(ctypes.Structure):
    _fields_ = (("begin", ctypes.c_void_p), ("end", ctypes.c_void_p), ("writable", ctypes.c_bool))


class _Launch(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint) for name in ("blocks", "threads", "shared_bytes", "extent_count")),
        ("extents", ctypes.POINTER(_Extent)),
        ("argument", ctypes.c_void_p),
        ("fault", ctypes.c_char * 256),
    )


class Library:
    """The CUDA text `source`, compiled for the host. Each kernel takes one struct by value."""

    def __init__(self, name, source, kernels, defines=()):
        source += "".join(f"\nEMULATOR_EXPORT({kernel})" for kernel in kernels)
        flags = [*_KERNEL_FLAGS, *(f"-D{define}" for define in defines)]
        objects = [*_runtime(), "-lstdc++", "-lm", "-lc", "-lgcc_s", "-lgcc"]
        self._library = ctypes.CDLL(str(compile_cached(f"{name}.so", source, flags, objects)))

    def launch(self, kernel, blocks, threads, shared_bytes, argument, extents):
        """`extents` lists the global memory that the kernel may touch: (begin, end, writable)."""
        table = (_Extent * len(extents))(*extents)
        launch = _Launch(blocks, threads, shared_bytes, len(extents), table, argument)
        with _running:
            self._library[f"emulate_{kernel}"](ctypes.byref(launch))
        if launch.fault:
            raise KernelFault(f"{kernel}, {launch.fault.decode()}")


@functools.cache
def unit_library(unit):
    """`unit` is an entry of the builder's table, evoformer._ops.registry.UNITS."""
    return Library(unit.name, including(unit.source), unit.kernels, unit.defines)


@functools.cache
def _runtime():
    flags = ["-O3", "-c", "-Wall", "-Wextra", *_COMMON_FLAGS]
    sources = sorted(EMULATOR.glob("*.cpp"))
    return [compile_cached(f"{path.stem}.o", including(path), flags) for path in sources]

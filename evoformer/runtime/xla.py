"""The mirror of csrc/xla: its handlers, and the table of programs that they run."""

import ctypes
from typing import Any

from evoformer.runtime import abi, devices
from evoformer.runtime.steps import Steps, find_blas

KEY_LENGTH = 32

_kept: list[Steps] = []  # an executable may call them for as long as the process lives


class Blas(ctypes.Structure):
    _fields_ = (
        ("products", abi.Blas),
        *((name, ctypes.c_void_p) for name in ("create", "set_stream", "set_workspace")),
    )


def open_blas(path: str) -> Blas:
    library = ctypes.CDLL(path)
    names = "cublasCreate_v2", "cublasSetStream_v2", "cublasSetWorkspace_v2"
    return Blas(find_blas(path), *(ctypes.cast(library[name], ctypes.c_void_p) for name in names))


def handler(is_legacy: bool) -> int:
    """Its address."""
    return devices.launcher().address("evo_xla_legacy_handler" if is_legacy else "evo_xla_handler")


def add(key: str, steps: Steps, buffers: int, blas: Blas | None, blas_bytes: int) -> None:
    """Checks every step first, so that little is left to fail inside an executable."""
    unread = [index << 40 for index in range(1, buffers + 1)]
    steps.run(abi.Stream.REHEARSAL, unread[0], unread[0], unread)
    _kept.append(steps)
    arguments: list[Any] = [key.encode(), ctypes.c_void_p(steps.first), ctypes.c_int64(buffers)]
    arguments += [blas and ctypes.byref(blas), ctypes.c_int64(blas_bytes)]
    devices.launcher().call("evo_xla_add", "give XLA a program", *arguments)

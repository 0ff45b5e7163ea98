"""A binding to NVRTC, and the program that ninja runs to compile one unit.

It imports nothing from the package, so that ninja can start it by path in a bare interpreter.
"""

import argparse
import ctypes
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

BUILTINS = "libnvrtc-builtins.so.*"  # beside the library

# What NVRTC says of every sound unit. It stays in the unit's log.
_ROUTINE = re.compile(r"^ptxas info(?!.*Performance Loss)|bytes stack frame|_75' are deprecated")


class Compilation(NamedTuple):
    succeeded: bool
    log: bytes
    ptx: bytes = b""
    cubin: bytes = b""


class Nvrtc:
    def __init__(self, library: Path) -> None:
        # NVRTC opens its builtins by name, which works off the loader's path only once loaded.
        for builtins in sorted(library.parent.glob(BUILTINS)):
            ctypes.CDLL(str(builtins))
        self._library = ctypes.CDLL(str(library))

    def version(self) -> tuple[int, int]:
        major, minor = ctypes.c_int(), ctypes.c_int()
        self._call("nvrtcVersion", ctypes.byref(major), ctypes.byref(minor))
        return major.value, minor.value

    def supported_archs(self) -> list[int]:
        count = ctypes.c_int()
        self._call("nvrtcGetNumSupportedArchs", ctypes.byref(count))
        archs = (ctypes.c_int * count.value)()
        self._call("nvrtcGetSupportedArchs", archs)
        return list(archs)

    def compile(
        self, name: str, source: bytes, headers: dict[str, bytes], options: Sequence[str]
    ) -> Compilation:
        """Everything is passed by value, so no folder's path can reach the output."""
        program = ctypes.c_void_p()
        self._call(
            "nvrtcCreateProgram",
            *(ctypes.byref(program), source, name.encode(), len(headers)),
            _strings(list(headers.values())),
            _strings([header.encode() for header in headers]),
        )
        try:
            status = self._library.nvrtcCompileProgram(
                program, len(options), _strings([option.encode() for option in options])
            )
            log = self._fetch(program, "ProgramLog").rstrip(b"\0")
            if status:
                return Compilation(False, log or f"NVRTC failed with status {status}".encode())
            ptx = self._fetch(program, "PTX").rstrip(b"\0")
            return Compilation(True, log, ptx, self._fetch(program, "CUBIN"))
        finally:
            self._call("nvrtcDestroyProgram", ctypes.byref(program))

    def _fetch(self, program: ctypes.c_void_p, what: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"nvrtcGet{what}Size", program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        self._call(f"nvrtcGet{what}", program, buffer)
        return buffer.raw

    def _call(self, function: str, *arguments: object) -> None:
        if status := self._library[function](*arguments):
            raise OSError(f"{function} failed with status {status}")


def _strings(values: Sequence[bytes]) -> "ctypes.Array[ctypes.c_char_p]":
    return (ctypes.c_char_p * len(values))(*values)


def main() -> int:
    parser = argparse.ArgumentParser(description="Writes STEM.cubin, STEM.ptx and STEM.log.")
    parser.add_argument("library", type=Path)
    parser.add_argument("stem")
    parser.add_argument("source", help="relative to csrc/, like the headers")
    parser.add_argument("headers", nargs="*")
    parser.add_argument("--option", action="append", default=[])
    arguments = parser.parse_args()

    # Beside a driver NVRTC caches its results, and a cached one comes with no resource report.
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    result = Nvrtc(arguments.library).compile(
        arguments.source,
        Path("csrc", arguments.source).read_bytes(),
        {name: Path("csrc", name).read_bytes() for name in arguments.headers},
        [*arguments.option, "--ptxas-options=-v"],
    )
    for line in result.log.decode(errors="replace").splitlines():
        if line.strip() and not _ROUTINE.search(line):
            print(line, file=sys.stderr)
    if not result.succeeded:
        return 1
    Path(f"{arguments.stem}.cubin").write_bytes(result.cubin)
    Path(f"{arguments.stem}.ptx").write_bytes(result.ptx)
    Path(f"{arguments.stem}.log").write_bytes(result.log)
    return 0


if __name__ == "__main__":
    sys.exit(main())

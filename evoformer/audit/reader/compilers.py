"""Finds run-time compilers, and the files that use one. What these compile cannot be audited."""

import os
import re
from collections.abc import Iterator

from evoformer._binary.elf import Elf
from evoformer.archs.gpus import Version
from evoformer.audit.inventory import RuntimeCompiler
from evoformer.audit.reader.sources import Source

# auditwheel adds a hash to the name of a library that it bundles.
_NVRTC_NAME = re.compile(rb"libnvrtc(?:-[0-9a-f]{8}|\.alt)?\.so((?:\.\d{1,3}){0,3})")
_NVRTC_FUNCTION = re.compile(rb"nvrtcCompileProgram\0")
_RELEASE = re.compile(rb"Cuda compilation tools, release (\d\d?)\.(\d\d?)")
_SHARED_SONAME = Version(11, 2)  # every NVRTC from 11.2 to 11.8 goes by it
_CHUNK, _OVERLAP = 4 << 20, 64


def find_compiler(file: Elf, path: str, package: str) -> RuntimeCompiler | None:
    """The compiler that this file is."""
    name = os.path.basename(path)
    nvrtc = _NVRTC_NAME.fullmatch(os.fsencode(name))
    if not (nvrtc or name.partition("-")[0] == "ptxas"):
        return None
    major, version = _version_in_name(nvrtc[1] if nvrtc else b"")
    for chunk in _chunks(file.starting_with(b".rodata\0")):
        if release := _RELEASE.search(chunk):
            version = Version(int(release[1]), int(release[2]))
            major = version.major
            break
    return RuntimeCompiler(path, package, "NVRTC" if nvrtc else "ptxas", major, version)


def find_use(file: Elf, path: str, package: str) -> RuntimeCompiler | None:
    """The NVRTC that this file links, or names to dlopen."""
    versions, names_function, can_load = set[bytes](), False, False
    for section in b".dynstr\0", b".rodata\0":
        for chunk in _chunks(file.starting_with(section)):
            versions.update(_NVRTC_NAME.findall(chunk))
            names_function = names_function or bool(_NVRTC_FUNCTION.search(chunk))
            can_load = can_load or b"dlopen\0" in chunk
        if versions or not can_load:
            break
    if not versions and not names_function:
        return None
    versions.discard(b"")
    # One that tries several names takes whichever is installed.
    major, version = _version_in_name(versions.pop() if len(versions) == 1 else b"")
    return RuntimeCompiler(path, package, "NVRTC", major, version)


def _version_in_name(suffix: bytes) -> tuple[int | None, Version | None]:
    numbers = list(map(int, suffix.split(b".")[1:]))
    if len(numbers) < 2 or tuple(numbers) == _SHARED_SONAME:
        return next(iter(numbers), None), None
    return numbers[0], Version(*numbers[:2])


def _chunks(sections: list[Source]) -> Iterator[bytes]:
    """Each ends with a whole string, so that no name or version is cut in two."""
    for section in sections:
        unfinished = b""
        for offset in range(0, section.size, _CHUNK):
            chunk = unfinished[-_OVERLAP:] + section.read_up_to(offset, _CHUNK)
            end = chunk.rfind(b"\0") + 1
            unfinished = chunk[end:]
            yield chunk[:end]

"""Checks the launcher's file without loading it, since the dynamic loader trusts what it reads.

Packagers strip the library and rewrite its RPATH, which moves and rewrites its tables. So the
hashes cover what the tables mean, and their layout is checked for consistency.
"""

import hashlib
import itertools
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from evoformer._binary.elf import NO_BITS, SHARED_LIBRARY, Elf, Section, Segment, string_at
from evoformer._binary.limits import Unreadable
from evoformer.archs.cpus import BY_ELF_MACHINE

_PAGE = 4096
_MAX_CHAIN = _MAX_SECTIONS = 100
_MAX_SEGMENT_BYTES = 1 << 30

_SHT_NOTE, _STT_SECTION = 7, 3
_SHF_WRITE, _SHF_ALLOC, _SHF_EXECUTE, _SHF_TLS = 1, 2, 4, 0x400
_PT_LOAD, _PT_DYNAMIC, _PT_GNU_STACK, _PT_GNU_RELRO = 1, 2, 0x6474E551, 0x6474E552
_PF_EXECUTE, _PF_WRITE, _PF_READ = 1, 2, 4

_DT_NEEDED, _DT_STRTAB, _DT_SYMTAB, _DT_STRSZ, _DT_SONAME = 1, 5, 6, 10, 14
_DT_RPATH, _DT_RUNPATH = 15, 29
# The entries of .dynamic that give the address of a table that patchelf may move.
_TABLES = {
    4: ".hash",
    _DT_STRTAB: ".dynstr",
    _DT_SYMTAB: ".dynsym",
    7: ".rela.dyn",
    23: ".rela.plt",
    0x6FFFFEF5: ".gnu.hash",
    0x6FFFFFF0: ".gnu.version",
    0x6FFFFFFE: ".gnu.version_r",
}
_DYNAMIC_ENTRY = struct.Struct("<QQ")
_NEEDED_FILE = struct.Struct("<4xIII")  # name, first version, next file
_NEEDED_VERSION = struct.Struct("<8xII")  # name, next version


class LauncherHash(NamedTuple):
    code: str  # of .text and .rodata
    loaded: str | None = None  # of all that the loader uses; the first manifests lack it


def hash_launcher(image: bytes) -> LauncherHash:
    """Raises ValueError, with a clause about the file, unless its tables agree with each other."""
    with _opened(image) as elf:
        _check_segments(elf)
        code = hashlib.sha256(elf.section(".text").data + elf.section(".rodata").data)
        loaded = hashlib.sha256()
        for fact in _loaded_facts(elf):
            loaded.update(fact if isinstance(fact, bytes) else ascii(fact).encode())
    return LauncherHash(code.hexdigest(), loaded.hexdigest())


def check_launcher(image: bytes, expected: LauncherHash | None) -> None:
    """Raises ValueError, with a clause about the file."""
    found = hash_launcher(image)
    if expected not in (found, LauncherHash(found.code)):
        raise ValueError("its hash is not the manifest's")


def cpu_mismatch(image: bytes, cpu: str) -> str | None:
    """A clause about the file, unless it is for `cpu`, which is named as by `uname -m`."""
    with _opened(image) as elf:
        machine = elf.header.machine
    if cpu not in BY_ELF_MACHINE.values() or BY_ELF_MACHINE.get(machine) == cpu:
        return None
    found = BY_ELF_MACHINE.get(machine, f"number {machine}")
    return f"it is for another CPU type ({found}, not {cpu})"


@contextmanager
def _opened(image: bytes) -> Iterator[Elf]:
    try:
        elf = Elf(image)
        # The checks read every section, so first see that their number and sizes do not lie.
        elf.starting_with(b"")
        if len(elf.section_headers) > _MAX_SECTIONS:
            raise ValueError("its section table is corrupt")
        yield elf
    except Unreadable as fault:
        raise ValueError(str(fault)) from None


def _loaded_sections(elf: Elf) -> list[Section]:
    # Notes only describe the file, and packagers add and remove them.
    return [s for s in elf.sections if s.flags & _SHF_ALLOC and s.size and s.kind != _SHT_NOTE]


def _loaded_facts(elf: Elf) -> Iterator[object]:
    """Manifests hold the hash of these, so their order and spelling are part of the format."""
    yield elf.source.head(24)
    yield sorted(_dynamic_entries(elf))
    yield list(_needed_versions(elf))
    for symbol in elf.symbols(dynamic=True):
        value = None if symbol.info & 0xF == _STT_SECTION else symbol.value
        yield symbol.name, symbol.info, symbol.other, symbol.section != 0, value, symbol.size
    for section in sorted(_loaded_sections(elf), key=lambda section: section.name):
        if section.name not in (".dynamic", ".dynstr", ".dynsym"):
            yield section.name, None if section.name in _TABLES.values() else section.address
            yield section.size
            yield section.data


def _dynamic_entries(elf: Elf) -> Iterator[tuple[int, str]]:
    table, names = elf.section(".dynamic").data, elf.section(".dynstr").data
    corrupt = ValueError("its .dynamic section is corrupt")
    if len(table) % _DYNAMIC_ENTRY.size:
        raise corrupt
    entries = list(itertools.takewhile(lambda entry: entry[0], _DYNAMIC_ENTRY.iter_unpack(table)))
    required = {_DT_STRSZ, *(tag for tag, name in _TABLES.items() if elf.section(name).size)}
    is_ended = len(entries) * _DYNAMIC_ENTRY.size < len(table)
    if not (is_ended and {_DT_STRTAB, _DT_SYMTAB} <= required <= dict(entries).keys()):
        raise corrupt
    for tag, value in entries:
        if tag in _TABLES:
            section = elf.section(_TABLES[tag])
            if section.size and value != section.address:
                raise corrupt
            yield tag, section.name if section.size else str(value)
        elif tag == _DT_NEEDED:
            yield tag, string_at(names, value)
        elif tag in (_DT_RPATH, _DT_RUNPATH, _DT_SONAME):
            string_at(names, value)  # any text will do, if it is there
        elif tag != _DT_STRSZ:
            yield tag, str(value)
        elif value != len(names):
            raise corrupt


def _needed_versions(elf: Elf) -> Iterator[str]:
    """The names in .gnu.version_r, such as libc.so.6 and GLIBC_2.17."""
    table, names = elf.section(".gnu.version_r").data, elf.section(".dynstr").data
    for start, file, first in _chain(_NEEDED_FILE, table, 0) if table else ():
        yield string_at(names, file)
        for _, version in _chain(_NEEDED_VERSION, table, start + first):
            yield string_at(names, version)


def _chain(record: struct.Struct, table: bytes, at: int) -> Iterator[tuple[int, ...]]:
    """Each record's offset and fields. Its last field is the step to the next record, or 0."""
    for _ in range(_MAX_CHAIN):
        if at + record.size > len(table):
            break
        *fields, step = record.unpack_from(table, at)
        yield at, *fields
        if not step:
            return
        at += step
    raise ValueError("its .gnu.version_r section is corrupt")


def _check_segments(elf: Elf) -> None:
    """The loader reads segments alone, so they must map each section where it says it is."""
    segments = elf.segments()
    loads = [segment for segment in segments if segment.kind == _PT_LOAD]
    dynamic = [segment for segment in segments if segment.kind == _PT_DYNAMIC]
    is_sound = (
        elf.header.kind == SHARED_LIBRARY
        and [segment.address for segment in dynamic] == [elf.section(".dynamic").address]
        and all(a.address + a.size <= b.address for a, b in itertools.pairwise(loads))
        and all(_is_sound(segment, loads, elf) for segment in segments)
    )
    if not is_sound:
        raise ValueError("its segment table is corrupt")
    for section in _loaded_sections(elf):
        is_per_thread = section.flags & _SHF_TLS and section.kind == NO_BITS  # mapped nowhere
        if not is_per_thread and not any(_maps(load, section) for load in loads):
            raise ValueError(f"its segments do not map {section.name!r}")


def _is_sound(segment: Segment, loads: list[Segment], elf: Elf) -> bool:
    start, end = segment.address, segment.address + segment.size
    if segment.kind == _PT_LOAD:
        return (
            segment.file_size <= segment.size < _MAX_SEGMENT_BYTES
            and segment.offset + segment.file_size <= elf.source.size
            and segment.alignment.bit_count() == 1
            and segment.alignment < _MAX_SEGMENT_BYTES
            and (start - segment.offset) % _PAGE == 0
        )
    if segment.kind == _PT_GNU_RELRO:
        # The loader makes these pages read-only, which must spare the code and the variables.
        start, end = start - start % _PAGE, end - end % _PAGE
        spared = [
            section
            for section in _loaded_sections(elf)
            if section.flags & _SHF_EXECUTE or section.name in (".data", ".bss")
        ]
        return any(_holds(load, segment.address, 0) for load in loads) and not any(
            section.address < end and start < section.address + section.size for section in spared
        )
    if segment.kind == _PT_DYNAMIC:
        # The loader writes to this table if the segment says that it may.
        flags = segment.flags & _PF_WRITE
        return segment.file_size > 0 and any(
            _holds(load, start, segment.size) and load.flags & flags == flags for load in loads
        )
    return (
        segment.kind == _PT_GNU_STACK
        or not segment.size
        or any(_holds(load, start, segment.size) for load in loads)
    )


def _holds(load: Segment, address: int, size: int) -> bool:
    return load.address <= address <= load.address + load.size - size


def _maps(load: Segment, section: Section) -> bool:
    rights = _PF_READ
    rights |= _PF_WRITE if section.flags & _SHF_WRITE else 0
    rights |= _PF_EXECUTE if section.flags & _SHF_EXECUTE else 0
    if load.flags & rights != rights or not _holds(load, section.address, section.size):
        return False
    inside = section.address - load.address
    if section.kind == NO_BITS:
        return inside >= load.file_size
    return section.offset == load.offset + inside and inside + section.size <= load.file_size

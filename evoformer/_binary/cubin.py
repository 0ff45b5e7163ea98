"""Reads a cubin's target, compiler, kernels and constants."""

import contextlib
import re
import sys
from collections.abc import Iterator
from itertools import compress, islice

from evoformer._binary import elf
from evoformer._binary.image import Image
from evoformer._binary.limits import MAX_NAME_BYTES, Unreadable
from evoformer._binary.sources import Memory, Source
from evoformer.archs.gpus import Version
from evoformer.archs.targets import Target

_FUNCTION = 2
_NAME_TOP_BYTE, _OTHER_AT = 3, 5  # offsets in a symbol
_ENTRY_POINT_BIT = bytes(other & 0x10 for other in range(256))  # marks a kernel

_NEW_ABI = 8  # moved the fields of e_flags, and the compiler's version from the header to a note
_RELEASE_START = b"Cuda compilation tools, release "
_RELEASE = re.compile(_RELEASE_START + rb"(\d\d?)\.(\d\d?)")
_SUFFIX = re.compile(rb"-arch[ =]sm_\d+([af])")
_NOTE_BYTES = 1024
_STRING_TABLE_START = b"\0.shstrtab\0.strtab\0.symtab\0"
_NOT_ZERO = re.compile(rb"[^\0]")
_CONSTANTS = b"\0.nv.constant0."


def read_cubin(source: Source) -> Image:
    header = _read_header(source)
    file = elf.Elf(source, header)
    table = next((s for s in file.section_headers if s.kind == elf.SYMBOL_TABLE), None)
    if table is None or table.size % elf.SYMBOL.size:
        raise Unreadable("its symbol table is missing or corrupt")
    names = file.contents(file.at(table.link)).whole()
    kernels = _kernels(file.contents(table).whole(), names, 0, len(names), whole_names=False)
    if len(file.starting_with(b".text.")) < len(kernels):
        raise Unreadable("it is corrupt: it names kernels that have no code")
    notes = file.starting_with(b".note.nv.tkinfo\0")
    return _image(header, notes[0].head(_NOTE_BYTES) if notes else b"", kernels)


def read_constants(source: Source) -> dict[str, int]:
    """The value that each 32-bit global starts with."""
    file = elf.Elf(source, _read_header(source))
    return {
        symbol.name: int.from_bytes(
            file.sections[symbol.section].data[symbol.value : symbol.value + 4], "little"
        )
        for symbol in file.symbols()
        if symbol.size == 4 and 0 < symbol.section < len(file.sections)
    }


class _Start:
    """The first bytes of a cubin, which grow as they are needed. Raises EOFError past its end."""

    def __init__(self, pieces: Iterator[bytearray]) -> None:
        self._pieces = pieces
        self.data = bytearray()

    def grow_to(self, size: int) -> None:
        while len(self.data) < size:
            if (data := next(self._pieces, None)) is None:
                raise EOFError
            self.data = data

    def find(self, text: bytes, position: int) -> int:
        while (found := self.data.find(text, position)) < 0:
            position = max(position, len(self.data) - len(text))
            self.grow_to(len(self.data) + 1)
        return found


def skim_cubin(pieces: Iterator[bytearray], size: int) -> Image:
    """Reads a cubin of `size` from a growing buffer, and stops once its kernels are known."""
    start = _Start(pieces)
    with contextlib.suppress(EOFError):
        if image := _read_start(start, size):
            return image
    start.grow_to(size)
    return read_cubin(Memory(start.data))


def _read_start(start: _Start, size: int) -> Image | None:
    """What read_cubin would give; None if in doubt.

    The section table is at the end, behind the code, and decompressing the code would take most
    of an audit's time. But ptxas begins a cubin with the section names, the symbol names and the
    symbols. Each kernel also has a section of constants, so the two lists check each other.
    """
    start.grow_to(elf.HEADER.size + len(_STRING_TABLE_START))
    data = start.data
    header = _read_header(Memory(data))
    if header.tables_end() > size or not data.startswith(_STRING_TABLE_START, elf.HEADER.size):
        return None
    names_at = start.find(_STRING_TABLE_START, elf.HEADER.size + 1)
    names_end = start.find(bytes(elf.SYMBOL.size), names_at) + 1  # up to the null symbol
    start.grow_to(names_end + 2 * elf.SYMBOL.size)
    if not (first_symbol := _NOT_ZERO.search(data, names_end)):
        return None
    symbols_at = first_symbol.start() & ~7
    note = b""
    if header.abi_version >= _NEW_ABI:
        note_at = start.find(_RELEASE_START, symbols_at)
        start.grow_to(note_at + _NOTE_BYTES)
        note = bytes(data[note_at : note_at + _NOTE_BYTES])
        if not _RELEASE.match(note):
            return None
    # No name lies 16 MB into the table, so the first entry that says so is past its end.
    top_bytes = slice(symbols_at + _NAME_TOP_BYTE, None, elf.SYMBOL.size)
    while not (past_end := _NOT_ZERO.search(data[top_bytes])):
        start.grow_to(len(data) + 1)
    table = data[symbols_at : symbols_at + past_end.start() * elf.SYMBOL.size]
    try:
        kernels = _kernels(table, data, names_at, names_end, whole_names=True)
    except Unreadable:  # as when a linker has put other strings first, and every offset is wrong
        return None
    if len(kernels) != data.count(_CONSTANTS, 0, names_at) or any(
        data.find(b"%s%s\0" % (_CONSTANTS, name.encode("latin-1")), 0, names_at + 1) < 0
        for name in islice(kernels, 1)
    ):
        return None
    return _image(header, note, kernels)


def _read_header(source: Source) -> elf.Header:
    header = elf.read_header(source)
    if header.machine != elf.CUDA_MACHINE or not header.is_64_bit_little_endian:
        raise Unreadable("it is not a 64-bit cubin")
    return header


def _kernels(
    table: bytes | bytearray, data: bytes | bytearray, start: int, end: int, whole_names: bool
) -> dict[str, int]:
    """The names are in data[start:end]. `whole_names` refuses one that is another's tail."""
    # Most symbols are no kernel, and are never unpacked.
    is_entry_point = table[_OTHER_AT :: elf.SYMBOL.size].translate(_ENTRY_POINT_BIT)
    kernels, room = {}, 2 * (end - start)
    for offset in compress(range(0, len(table), elf.SYMBOL.size), is_entry_point):
        first, kind, _, section, _, size = elf.SYMBOL.unpack_from(table, offset)
        if kind & 15 == _FUNCTION and section:
            first += start
            length = data.find(0, first, end) - first
            room -= length
            if not 0 <= length <= MAX_NAME_BYTES or room < 0 or (whole_names and data[first - 1]):
                raise Unreadable("it has a kernel whose name is corrupt or too long")
            # Every slice repeats the names, which run to kilobytes.
            kernels[sys.intern(data[first : first + length].decode("latin-1"))] = size
    return kernels


def _image(header: elf.Header, note: bytes, kernels: dict[str, int]) -> Image:
    if header.abi_version >= _NEW_ABI:
        number, is_specific = header.flags >> 8 & 0xFF, header.flags & 0x8
        release = _RELEASE.search(note)
        compiler = Version(int(release[1]), int(release[2])) if release else None
    else:
        number, is_specific = header.flags & 0xFF, header.flags & 0x800
        compiler = Version(*divmod(header.version, 10))
    named = _SUFFIX.search(note)
    suffix = named[1].decode() if named else "a" if is_specific else ""
    return Image(Target(False, Version(*divmod(number, 10)), suffix), compiler, kernels)

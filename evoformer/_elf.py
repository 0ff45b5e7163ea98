"""Reads the tables of a 64-bit little-endian ELF file: a cubin or the launcher."""

import struct
from dataclasses import dataclass, field
from typing import NamedTuple

_MAGIC = b"\x7fELF\x02\x01"
_HEADER = struct.Struct("<16xHH12xQQ6xHHxxHH")
_SECTION = struct.Struct("<IIQQQQ24x")
_SEGMENT = struct.Struct("<IIQQ8xQQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
NO_BITS = 8


@dataclass(frozen=True)
class Section:
    name: str
    kind: int = NO_BITS
    flags: int = 0
    address: int = 0
    offset: int = 0
    size: int = 0
    image: bytes = field(default=b"", repr=False)  # the whole file

    @property
    def data(self) -> bytes:
        """Empty where the section takes no room in the file."""
        return b"" if self.kind == NO_BITS else self.image[self.offset : self.offset + self.size]


class Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    file_size: int
    size: int
    alignment: int


class Symbol(NamedTuple):
    name: str
    info: int
    other: int
    section: int
    value: int
    size: int


class Elf:
    """Raises ValueError for anything that is not a whole ELF file."""

    def __init__(self, image: bytes) -> None:
        if not image.startswith(_MAGIC):
            raise ValueError("it is not a 64-bit ELF file")
        self.image = image
        try:
            self.kind, self.machine, segments_at, sections_at, *sizes = _HEADER.unpack_from(image)
            segment_size, segment_count, section_count, names_index = sizes
            self._segment_table = segments_at, segment_size, segment_count
            self.sections = _read_sections(image, sections_at, section_count, names_index)
        except (struct.error, IndexError, OverflowError):
            raise ValueError("it is cut short") from None

    def section(self, name: str) -> Section:
        """The named section, or an empty one."""
        return next((s for s in self.sections if s.name == name), Section(name))

    def segments(self) -> list[Segment]:
        at, size, count = self._segment_table
        if size != _SEGMENT.size or at + size * count > len(self.image):
            raise ValueError("its segment table is corrupt")
        return list(map(Segment._make, _SEGMENT.iter_unpack(self.image[at : at + size * count])))

    def symbols(self, dynamic: bool = False) -> list[Symbol]:
        names = self.section(".dynstr" if dynamic else ".strtab").data
        table = self.section(".dynsym" if dynamic else ".symtab").data
        if len(table) % _SYMBOL.size:
            raise ValueError("its symbol table is cut short")
        return [Symbol(string_at(names, name), *rest) for name, *rest in _SYMBOL.iter_unpack(table)]


def string_at(table: bytes, offset: int) -> str:
    end = table.find(b"\0", offset) if offset < len(table) else -1
    if end < 0:
        raise ValueError("a name lies outside its string table")
    return table[offset:end].decode(errors="replace")


def _read_sections(image: bytes, table: int, count: int, names_index: int) -> list[Section]:
    headers = [_SECTION.unpack_from(image, table + i * _SECTION.size) for i in range(count)]
    names = image[headers[names_index][4] :]
    return [
        Section(string_at(names, name), kind, flags, address, offset, size, image)
        for name, kind, flags, address, offset, size in headers
    ]

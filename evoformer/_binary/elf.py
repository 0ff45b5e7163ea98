"""Reads a 64-bit little-endian ELF file: its section table at once, and the rest on demand."""

import struct
from functools import cached_property
from typing import NamedTuple

from evoformer._binary.limits import Unreadable, check_count
from evoformer._binary.sources import Memory, Source, Window

MAGIC = b"\x7fELF"
HEADER = struct.Struct("<4sBBxxB7xHHIQQQIHHHHHH")
_SECTION = struct.Struct("<IIQQQQI20x")
_SEGMENT = struct.Struct("<IIQQ8xQQQ")
SYMBOL = struct.Struct("<IBBHQQ")

OBJECT_FILE, SHARED_LIBRARY, CORE_DUMP = 1, 3, 4  # kinds of file
SYMBOL_TABLE, NO_BITS = 2, 8  # kinds of section
CUDA_MACHINE = 190
_INDEX_IS_ELSEWHERE = 0xFFFF


class Header(NamedTuple):
    magic: bytes
    word_size: int
    byte_order: int
    abi_version: int
    kind: int
    machine: int
    version: int
    entry: int
    segments_at: int
    sections_at: int
    flags: int
    size: int
    segment_size: int
    segment_count: int
    section_size: int
    section_count: int
    names_index: int

    @property
    def is_64_bit_little_endian(self) -> bool:
        return (self.word_size, self.byte_order) == (2, 1)

    def tables_end(self) -> int:
        sections = self.sections_at + self.section_count * self.section_size
        return max(sections, self.segments_at + self.segment_count * self.segment_size)


class SectionHeader(NamedTuple):
    name_at: int
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    link: int


class Section(NamedTuple):
    name: str
    kind: int
    flags: int
    address: int
    offset: int
    size: int
    file: Source

    @property
    def data(self) -> bytes:
        """Empty where the section takes no room in the file."""
        return b"" if self.kind == NO_BITS else self.file.read(self.offset, self.size)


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


def read_header(source: Source) -> Header:
    header = Header(*source.unpack(HEADER, 0))
    if header.magic != MAGIC:
        raise Unreadable("it is corrupt: it does not start as an ELF file does")
    return header


def string_at(table: bytes, offset: int) -> str:
    end = table.find(b"\0", offset) if offset < len(table) else -1
    if end < 0:
        raise Unreadable("a name lies outside its string table")
    return table[offset:end].decode(errors="replace")


class Elf:
    """`sections` and `symbols` decode every name. In a file of any size, use `starting_with`."""

    def __init__(self, file: Source | bytes, header: Header | None = None) -> None:
        self.source = source = file if isinstance(file, Source) else Memory(file)
        self.header = header = header or read_header(source)
        if not header.is_64_bit_little_endian:
            raise Unreadable("it is not a 64-bit ELF file")
        source.require(0, header.tables_end())
        if not header.sections_at:
            raise Unreadable("it has no section table, so its device code cannot be found")
        if header.section_size != _SECTION.size:
            raise Unreadable("its ELF header is corrupt")
        # Values too large for the header are kept in the first section's entry.
        first = SectionHeader(*source.unpack(_SECTION, header.sections_at))
        count = header.section_count or first.size
        names = first.link if header.names_index == _INDEX_IS_ELSEWHERE else header.names_index
        check_count(count, "sections")
        table = source.read(header.sections_at, count * _SECTION.size)
        self.section_headers = list(map(SectionHeader._make, _SECTION.iter_unpack(table)))
        self._names = self.contents(self.at(names)).whole()
        if not names or self._names[:1] != b"\0" or self._names[-1:] != b"\0":
            raise Unreadable("its table of section names is corrupt")

    def at(self, index: int) -> SectionHeader:
        if index >= len(self.section_headers):
            raise Unreadable("its section table is corrupt")
        return self.section_headers[index]

    def contents(self, section: SectionHeader) -> Source:
        return Window(self.source, section.offset, section.size)

    def starting_with(self, *prefixes: bytes) -> list[Source]:
        """The contents of the sections whose names start so. End a prefix in NUL to match whole."""
        found = [
            section
            for section in self.section_headers
            if section.kind != NO_BITS and self._names.startswith(prefixes, section.name_at)
        ]
        contents = [self.contents(section) for section in sorted(found, key=lambda s: s.offset)]
        if sum(section.size for section in found) > self.source.size:
            raise Unreadable("its section table is corrupt: sections overlap")
        return contents

    @cached_property
    def sections(self) -> list[Section]:
        return [
            Section(string_at(self._names, name), kind, flags, address, offset, size, self.source)
            for name, kind, flags, address, offset, size, _ in self.section_headers
        ]

    def section(self, name: str) -> Section:
        """The named section, or an empty one."""
        absent = Section(name, NO_BITS, 0, 0, 0, 0, self.source)
        return next((section for section in self.sections if section.name == name), absent)

    def segments(self) -> list[Segment]:
        if self.header.segment_size != _SEGMENT.size:
            raise Unreadable("its segment table is corrupt")
        table = self.source.read(self.header.segments_at, self.header.segment_count * _SEGMENT.size)
        return list(map(Segment._make, _SEGMENT.iter_unpack(table)))

    def symbols(self, dynamic: bool = False) -> list[Symbol]:
        names = self.section(".dynstr" if dynamic else ".strtab").data
        table = self.section(".dynsym" if dynamic else ".symtab").data
        if len(table) % SYMBOL.size:
            raise Unreadable("its symbol table is cut off")
        return [Symbol(string_at(names, name), *rest) for name, *rest in SYMBOL.iter_unpack(table)]

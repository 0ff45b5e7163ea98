"""Finds the folders of a squashfs layer that hide what lower layers have in them.

overlayfs marks one with an extended attribute, which `unsquashfs` shows only to root. So this reads
the tables of attributes, inodes and folders itself.
"""

import os
import struct
from collections.abc import Iterator

from evoformer.audit.reader.compression import decompress_block
from evoformer.audit.reader.limits import Unreadable, check_count
from evoformer.audit.reader.sources import Source

# Compression, root inode, and where the tables of attributes, inodes and folders start.
_SUPERBLOCK = struct.Struct("<20xH10xQ16xQQQ")
_NO_TABLE, _NO_ATTRIBUTES = (1 << 64) - 1, (1 << 32) - 1
_COMPRESSIONS = {1: "zlib", 4: "xz", 5: "lz4", 6: "zstd"}
_BLOCK_BYTES, _STORED = 8192, 0x8000

_BLOCK_HEADER, _OFFSET, _SIZE = struct.Struct("<H"), struct.Struct("<Q"), struct.Struct("<I")
_INODE = struct.Struct("<H14x")  # kind
_FOLDER, _LARGE_FOLDER = 1, 8
_FOLDER_INODE = struct.Struct("<I4xHH4x")  # the block of its entries, their size, their offset
_LARGE_FOLDER_INODE = struct.Struct("<4xII6xHI")  # size, block, offset, index of its attributes
_RUN = struct.Struct("<II4x")  # the number of entries less one, and the block of their inodes
_ENTRY = struct.Struct("<H2xHH")  # the inode's offset, its kind, the name's size less one
_ATTRIBUTE_LIST = struct.Struct("<QI4x")  # where it is, and its length
_KEY = struct.Struct("<HH")  # flags, the name's size
_VALUE_IS_ELSEWHERE = 0x100
_MARKS = (b"overlay.opaque", b"fuseoverlayfs.opaque")  # after "trusted." or "user."


def opaque_folders(source: Source) -> Iterator[str]:
    if source.head(4) != b"hsqs" or source.unpack(_SUPERBLOCK, 0)[2] == _NO_TABLE:
        return
    compression, root, attributes, inodes, folders = source.unpack(_SUPERBLOCK, 0)
    tables = _Tables(source, compression)
    pending, count = [("", root)], 0
    while pending:
        path, inode = pending.pop()
        cursor = tables.at(inodes, inode)
        if cursor.unpack(_INODE) == (_LARGE_FOLDER,):
            size, block, offset, index = cursor.unpack(_LARGE_FOLDER_INODE)
            if path and index != _NO_ATTRIBUTES and _is_opaque(source, tables, attributes, index):
                yield path
        else:
            block, size, offset = cursor.unpack(_FOLDER_INODE)
        cursor = tables.at(folders, block << 16 | offset)
        while cursor.taken < size - 3:  # the size counts "." and ".."
            last, inode_block = cursor.unpack(_RUN)
            check_count(count := count + last + 1, "members")
            for _ in range(last + 1):
                inode_offset, kind, length = cursor.unpack(_ENTRY)
                name = os.fsdecode(cursor.read(length + 1))
                if kind == _FOLDER:
                    check_count(len(path), "bytes in one path", 1 << 12)
                    pending.append((f"{path}/{name}", inode_block << 16 | inode_offset))


def _is_opaque(source: Source, tables: "_Tables", table: int, index: int) -> bool:
    (pairs,) = source.unpack(_OFFSET, table)
    block, offset = divmod(index * _ATTRIBUTE_LIST.size, _BLOCK_BYTES)
    (lists,) = source.unpack(_OFFSET, table + 16 + block * _OFFSET.size)
    place, count = tables.at(lists, offset).unpack(_ATTRIBUTE_LIST)
    check_count(count, "attributes on one folder", 1 << 10)
    cursor = tables.at(pairs, place)
    for _ in range(count):
        flags, length = cursor.unpack(_KEY)
        name, value = cursor.read(length), cursor.read(*cursor.unpack(_SIZE))
        # Only a value longer than a reference to it is stored elsewhere.
        if name in _MARKS and not flags & _VALUE_IS_ELSEWHERE:
            return value == b"y"
    return False


class _Tables:
    """Each is a chain of compressed blocks."""

    def __init__(self, source: Source, compression: int) -> None:
        self._source, self._compression = source, compression
        self._blocks: dict[int, tuple[bytes, int]] = {}

    def at(self, table: int, reference: int) -> "_Cursor":
        return _Cursor(self, table + (reference >> 16), reference & 0xFFFF)

    def block(self, position: int) -> tuple[bytes, int]:
        """Its bytes, and where the next one starts."""
        if position not in self._blocks:
            (header,) = self._source.unpack(_BLOCK_HEADER, position)
            data = self._source.read(position + _BLOCK_HEADER.size, header & ~_STORED)
            following = position + _BLOCK_HEADER.size + len(data)
            self._source.budget.spend(_BLOCK_BYTES)
            if not header & _STORED:
                if self._compression not in _COMPRESSIONS:
                    raise Unreadable(
                        "its overlay is in LZO or LZMA, so what that hides cannot be told (pack it "
                        "with gzip or zstd)"
                    )
                data = decompress_block(_COMPRESSIONS[self._compression], data, _BLOCK_BYTES)
            if not data:
                raise Unreadable("it is corrupt: one of its tables has an empty block")
            self._blocks[position] = data, following
        return self._blocks[position]


class _Cursor:
    def __init__(self, tables: _Tables, block: int, offset: int) -> None:
        self._tables, self._block, self._offset = tables, block, offset
        self.taken = 0

    def read(self, size: int) -> bytes:
        check_count(size, "bytes in one name or attribute", 1 << 17)
        found = b""
        while len(found) < size:
            data, following = self._tables.block(self._block)
            piece = data[self._offset : self._offset + size - len(found)]
            found, self._offset = found + piece, self._offset + len(piece)
            if self._offset >= len(data):
                self._block, self._offset = following, 0
        self.taken += size
        return found

    def unpack(self, layout: struct.Struct) -> tuple[int, ...]:
        return layout.unpack(self.read(layout.size))

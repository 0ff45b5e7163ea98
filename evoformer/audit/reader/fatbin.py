"""Reads a run of fatbins. NVIDIA does not document the format; this agrees with cuobjdump."""

import struct
from collections.abc import Iterator
from dataclasses import replace

from evoformer._binary.cubin import read_cubin, skim_cubin
from evoformer._binary.ptx import read_ptx
from evoformer.archs.gpus import Version
from evoformer.archs.targets import Target
from evoformer.audit.inventory import Fatbin, Image
from evoformer.audit.reader.compression import LZ4, ZSTD, decompress
from evoformer.audit.reader.limits import Unreadable, check_count, check_size
from evoformer.audit.reader.sources import Memory, Source, Window

MAGIC = struct.pack("<I", 0xBA55ED50)
# Magic, header size, size of the entries.
_CONTAINER = struct.Struct("<4s2xHQ")
# Kind, header size, padded size, compressed size, SM number, flags, decompressed size.
_ENTRY = struct.Struct("<H2xIQI8xI8xQ8xQ")

_PTX, _CUBIN, _LTO_IR = 1, 2, 8
_COMPRESSIONS = {0x2000: LZ4, 0x8000: ZSTD}
_SUFFIXES = {0x100000: "a", 0x200000: "f"}
_MAX_PADDING = 4096
# Below this, decompressing everything is quick, and finds more of any corruption.
_SKIM_FROM_BYTES = 32 << 20


def read_fatbins(source: Source) -> Iterator[Fatbin]:
    """Raises Unreadable where the chain breaks. A fault inside one image is left on that image."""
    position = count = 0
    skim = source.size >= _SKIM_FROM_BYTES
    while position < source.size:
        if source.read(position, 1) == b"\0":
            gap = source.read(position, min(_MAX_PADDING, source.size - position))
            padding = len(gap) - len(gap.lstrip(b"\0"))
            if padding < _MAX_PADDING:
                position += padding
                continue
        magic, header_size, size = source.unpack(_CONTAINER, position)
        if magic != MAGIC or header_size < _CONTAINER.size:
            raise Unreadable(f"its device code is corrupt from byte {position:,} on")
        fatbin = []
        for image in _read_entries(Window(source, position + header_size, size), skim):
            fatbin.append(image)
            check_count(count + len(fatbin), "images")
        count += len(fatbin) or 1
        check_count(count, "images")
        yield fatbin
        position += header_size + size


def _read_entries(source: Source, skim: bool) -> Iterator[Image]:
    position = 0
    while position < source.size:
        kind, header_size, padded, packed, number, flags, size = source.unpack(_ENTRY, position)
        if header_size < _ENTRY.size:
            raise Unreadable("the header of one of its images is corrupt")
        payload = Window(source, position + header_size, padded)
        position += header_size + padded

        suffix = next((name for flag, name in _SUFFIXES.items() if flags & flag), "")
        compression = next((name for flag, name in _COMPRESSIONS.items() if flags & flag), None)
        target = Target(kind != _CUBIN, Version(*divmod(number, 10)), suffix)
        if kind not in (_PTX, _CUBIN):
            what = "LTO IR, which is not decoded" if kind == _LTO_IR else f"of unknown kind {kind}"
            yield Image(target, fault=f"it is {what}", is_intermediate=True)
            continue
        try:
            if compression:
                image = _read_compressed(
                    target, compression, payload, packed, size, skim and kind == _CUBIN
                )
            else:
                image = _read_plain(target, payload)
            if not image.target.loads_on(target.capability):
                raise Unreadable(f"it is labelled {target}, but holds {image.target}")
            yield replace(image, target=target, compression=compression)
        except Unreadable as fault:
            yield Image(target, fault=str(fault), compression=compression)


def _read_plain(target: Target, payload: Source) -> Image:
    return read_ptx(payload.whole()) if target.is_ptx else read_cubin(payload)


def _read_compressed(
    target: Target, compression: str, payload: Source, packed: int, size: int, skim: bool
) -> Image:
    check_size(size)
    payload.budget.spend(size)
    pieces = decompress(compression, payload.read(0, packed), size)
    if skim:
        return skim_cubin(pieces, size)
    *_, data = pieces
    return _read_plain(target, Memory(data))

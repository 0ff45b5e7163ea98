"""The compressions of fatbins and of whole files. Decoders are optional, and load on first use."""

import functools
import importlib
import re
import sys
from collections.abc import Generator, Iterator
from typing import Any

from evoformer.audit.reader.limits import Unreadable
from evoformer.audit.reader.sources import FileObject, Source
from evoformer.audit.reader.streams import CHUNK, Stream

LZ4, ZSTD = "lz4", "zstd"

_LZ4_MAX_RATIO = 255
_ZSTD_BLOCK = 128 << 10
# No divisor of a block: a read that ends where a block does makes zstd decode the next one too.
_ZSTD_STEP = 24_000
_ZSTD_RUN_BLOCK, _ZSTD_RESERVED_BLOCK = 1, 3
_WRONG_SIZE = "it is corrupt: it does not decompress to its stated size"

# By the module that decodes each.
_FILE_MAGICS = {
    "gzip": re.compile(rb"\x1f\x8b\x08"),
    "bz2": re.compile(rb"BZh[1-9]1AY&SY"),
    "lzma": re.compile(rb"\xfd7zXZ\0|\x5d\0\0..\xff{8}", re.DOTALL),
    "zstandard": re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"),
    "lz4.frame": re.compile(rb"\x04\x22\x4d\x18"),
}
_MAGIC_BYTES = 16
_FIRST_CHUNK = 4096  # most compressed files are read no further


def decompressed(source: Source) -> Source:
    """The contents of a compressed file, or `source` itself if it is none."""
    start = source.head(_MAGIC_BYTES)
    for module, magic in _FILE_MAGICS.items():
        if magic.match(start):
            return Stream(functools.partial(_decode_file, _decoder(module), source), source.budget)
    return source


def _decode_file(decoder: Any, source: Source, start: int) -> Generator[bytes, None, None]:
    if decoder.__name__ == "zstandard":
        file = decoder.ZstdDecompressor().stream_reader(FileObject(source), read_across_frames=True)
    else:
        file = decoder.open(FileObject(source))
    size = _FIRST_CHUNK
    with file:
        while True:
            try:
                chunk = file.read(size)
            except (Unreadable, MemoryError):
                raise
            except EOFError:
                raise Unreadable("it is cut off: its compressed data ends early") from None
            except Exception as error:  # the decoders' errors share no other base
                raise Unreadable(f"it is corrupt, or cannot be decompressed ({error})") from None
            if not chunk:
                return
            yield chunk
            size = min(4 * size, CHUNK)


def decompress(compression: str, packed: bytes, size: int) -> Iterator[bytearray]:
    """Yields one buffer each time that it has grown, until it is whole. LZ4 takes one step."""
    return _lz4(packed, size) if compression == LZ4 else _zstd(packed, size)


def decompress_block(compression: str, packed: bytes, most: int) -> bytes:
    """For a small block whose size is not stated."""
    module = _decoder({"xz": "lzma", LZ4: "lz4.block", ZSTD: "zstandard"}.get(compression, "zlib"))
    try:
        if compression == LZ4:
            return bytes(module.decompress(packed, uncompressed_size=most))
        if compression == ZSTD:
            return bytes(_zstd_context(module).stream_reader(packed).read(most))
        decoder = module.LZMADecompressor() if compression == "xz" else module.decompressobj()
        return bytes(decoder.decompress(packed, most))
    except Exception as error:  # the decoders' errors share no other base
        raise Unreadable(f"it is corrupt, or cannot be decompressed ({error})") from None


def _lz4(packed: bytes, size: int) -> Iterator[bytearray]:
    block = _decoder("lz4.block")
    if not 0 < size <= _LZ4_MAX_RATIO * len(packed):
        raise Unreadable(_WRONG_SIZE)
    try:
        data = block.decompress(packed, uncompressed_size=size, return_bytearray=True)
    except block.LZ4BlockError:
        raise Unreadable("its LZ4 data is corrupt") from None
    if len(data) != size:
        raise Unreadable(_WRONG_SIZE)
    yield data


def _zstd(packed: bytes, size: int) -> Iterator[bytearray]:
    zstandard = _decoder("zstandard")
    try:
        frame = zstandard.get_frame_parameters(packed)
        if not size or frame.content_size not in (size, zstandard.CONTENTSIZE_UNKNOWN):
            raise Unreadable(_WRONG_SIZE)
        _check_zstd_blocks(packed, zstandard.frame_header_size(packed), frame.has_checksum)
        stream = _zstd_context(zstandard).stream_reader(packed)
        data, step = bytearray(), _ZSTD_STEP if size > _ZSTD_BLOCK else size
        while len(data) < size:
            more = stream.read(min(max(len(data) // 32, step), size - len(data)))
            data += more
            if not more or (len(data) == size and stream.read(1)):
                raise Unreadable(_WRONG_SIZE)
            yield data
    except zstandard.ZstdError:
        raise Unreadable("its zstd data is corrupt") from None


@functools.cache  # a new one would allocate its window again for each image
def _zstd_context(zstandard: Any) -> Any:
    return zstandard.ZstdDecompressor()


def _check_zstd_blocks(packed: bytes, position: int, has_checksum: bool) -> None:
    """Follows the chain of blocks, so that a caller who stops early still hears of a broken one."""
    end = len(packed) - 4 * has_checksum
    while position + 3 <= end:
        header = int.from_bytes(packed[position : position + 3], "little")
        kind, size = header >> 1 & 3, header >> 3
        if not header or kind == _ZSTD_RESERVED_BLOCK or size > _ZSTD_BLOCK:
            break
        position += 3 + (1 if kind == _ZSTD_RUN_BLOCK else size)
        if header & 1:  # the last block, which only padding may follow
            if 0 <= end - position < 8:
                return
            break
    raise Unreadable("its zstd data is corrupt")


def _decoder(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        if module in sys.stdlib_module_names:
            raise Unreadable(
                f"it is compressed, and this Python was built without `{module}` (use another)"
            ) from None
        raise Unreadable(
            "it is compressed, and the decoders of evoformer's `audit` extra are not installed "
            "(pip install lz4 zstandard)"
        ) from None

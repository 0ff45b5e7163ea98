"""The sources that the audit reads: besides memory, files and members of zip files."""

import io
import os
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from evoformer._binary.limits import Budget, Unreadable
from evoformer._binary.sources import Memory as Memory
from evoformer._binary.sources import Source as Source
from evoformer._binary.sources import Window as Window

Opener = Callable[[], AbstractContextManager[Source]]


def opener_of(source: Source) -> Opener:
    return lambda: nullcontext(source)


class File(Source):
    """Not mmap, which kills the process when a network file system takes the file away."""

    def __init__(self, descriptor: int, budget: Budget | None = None) -> None:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable("it is not a regular file")
        super().__init__(status.st_size, budget or Budget(status.st_size))
        self.identity = status.st_dev, status.st_ino
        self._descriptor = descriptor

    def place_on_disk(self) -> tuple[int, int]:
        return self._descriptor, 0

    def _fetch(self, offset: int, size: int) -> bytes:
        try:
            return os.pread(self._descriptor, size, offset)
        except OSError as error:  # which a decoder above would take for corrupt data
            raise Unreadable(f"it cannot be read ({error.strerror})") from None


@contextmanager
def open_file(path: str) -> Iterator[File]:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO would block
        try:
            yield File(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise Unreadable(f"it cannot be read ({error.strerror})") from None


class FileObject(io.RawIOBase):
    """A source as the file object that zipfile, tarfile and the decoders want."""

    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (0, self._position, self._source.size)[whence] + offset
        if position < 0:
            raise OSError("before the start")  # how zipfile learns that a file is short
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        data = self._source.read_up_to(self._position, self._source.size if size < 0 else size)
        self._position += len(data)
        return data


class Inflated(Source):
    """A deflated member of a zip file.

    An ELF file is read from its end first. So the decoder's state is saved at every block, and
    going back costs one block, not the whole member again.
    """

    BLOCK = 4 << 20
    _INPUT_STEP = 64 << 10

    def __init__(self, packed: Source, size: int, crc: int) -> None:
        super().__init__(size, packed.budget)
        self._packed = packed
        self._expected_crc = crc
        self._starts = [(zlib.decompressobj(-zlib.MAX_WBITS), 0, 0)]  # decoder, input offset, CRC
        self._cached = -1, b""

    def head(self, size: int) -> bytes:
        # Most members are read no further than this, and a whole block would be wasted on them.
        return self._inflate(self._starts[0][0].copy(), 0, min(size, self.size))[0]

    def _fetch(self, offset: int, size: int) -> bytes:
        parts = []
        while size:
            index, start = divmod(offset, self.BLOCK)
            while len(self._starts) <= index:
                self._block(len(self._starts) - 1)
            parts.append(self._block(index)[start : start + size])
            offset, size = offset + len(parts[-1]), size - len(parts[-1])
        return b"".join(parts)

    def _block(self, index: int) -> bytes:
        if self._cached[0] != index:
            size = min(self.BLOCK, self.size - index * self.BLOCK)
            self.budget.spend(size)
            decoder, position, crc = self._starts[index]
            decoder = decoder.copy()
            block, position = self._inflate(decoder, position, size)
            if index + 1 == len(self._starts):
                crc = zlib.crc32(block, crc)
                if index * self.BLOCK + size == self.size and crc != self._expected_crc:
                    raise Unreadable("it is corrupt: it fails the archive's checksum")
                self._starts.append((decoder, position, crc))
            self._cached = index, block
        return self._cached[1]

    def _inflate(self, decoder: Any, position: int, size: int) -> tuple[bytes, int]:
        parts = []
        while size:
            data = self._packed.read(position, min(self._INPUT_STEP, self._packed.size - position))
            try:
                part = decoder.decompress(data, size)
            except zlib.error:
                raise Unreadable("it is corrupt: it cannot be decompressed") from None
            if not part and (decoder.eof or not data):
                raise Unreadable("it is cut off: it is shorter than the archive says")
            parts.append(part)
            position += len(data) - len(decoder.unconsumed_tail)
            size -= len(part)
        return b"".join(parts), position

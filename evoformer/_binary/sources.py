"""Bytes that can be read at any offset, so that a large file need never be in memory or on disk."""

import struct
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

from evoformer._binary.limits import Budget, Unreadable, check_size


class Source(ABC):
    identity: Hashable = None  # equal for two names of one file
    is_sequential = False  # going back is slow, except in the part that is held

    def __init__(self, size: int, budget: Budget) -> None:
        self.size = size
        self.budget = budget

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset, size)
        check_size(size)
        data = self._fetch(offset, size)
        if len(data) != size:
            raise Unreadable("it is cut off: it is shorter than its stated size")
        return data

    def read_up_to(self, offset: int, size: int) -> bytes:
        size = min(size, self.size - offset)
        return self.read(offset, size) if size > 0 else b""

    def require(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise Unreadable(
                f"it is cut off or corrupt: it refers to byte {offset + size:,} of {self.size:,}"
            )

    def head(self, size: int) -> bytes:
        return self.read_up_to(0, size)

    def whole(self) -> bytes:
        return self.read(0, self.size)

    def unpack(self, layout: struct.Struct, offset: int) -> tuple[Any, ...]:
        return layout.unpack(self.read(offset, layout.size))

    def hold(self, offset: int, size: int) -> None:  # noqa: B027
        """Makes one part of a sequential source quick to read in any order."""

    def release(self) -> None:  # noqa: B027
        """Frees the decoder and the buffers of a sequential source. It can still be read."""

    def place_on_disk(self) -> tuple[int, int] | None:
        """A file descriptor and an offset, where these very bytes lie in a file."""
        return None

    @abstractmethod
    def _fetch(self, offset: int, size: int) -> bytes: ...


class Memory(Source):
    def __init__(self, data: bytes | bytearray, budget: Budget | None = None) -> None:
        super().__init__(len(data), budget or Budget(len(data)))
        self._data = data

    def _fetch(self, offset: int, size: int) -> bytes:
        return bytes(self._data[offset : offset + size])


class Window(Source):
    def __init__(self, parent: Source, offset: int, size: int) -> None:
        parent.require(offset, size)
        super().__init__(size, parent.budget)
        self._parent, self._offset = parent, offset
        self.is_sequential = parent.is_sequential

    def hold(self, offset: int, size: int) -> None:
        self._parent.hold(self._offset + offset, size)

    def place_on_disk(self) -> tuple[int, int] | None:
        place = self._parent.place_on_disk()
        return place and (place[0], place[1] + self._offset)

    def _fetch(self, offset: int, size: int) -> bytes:
        return self._parent.read(self._offset + offset, size)

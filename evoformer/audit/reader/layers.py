"""The list of what one tar file or squashfs holds, before any of it is read."""

import enum
import itertools
import posixpath
from dataclasses import dataclass, field
from typing import NamedTuple

from evoformer.audit.reader.limits import MAX_LISTING_BYTES, check_count
from evoformer.audit.reader.sources import Source, Window

WHITEOUT, OPAQUE = ".wh.", ".wh..wh..opq"  # the names by which a layer deletes

_listed = itertools.count()


class Kind(enum.Enum):
    FILE = enum.auto()
    FOLDER = enum.auto()
    LINK = enum.auto()
    HARD_LINK = enum.auto()
    SPECIAL = enum.auto()


@dataclass(slots=True)
class Contents:
    """Where a file's bytes are. Reading files by `order` never goes back in a stream."""

    store: Source
    offset: int
    size: int
    runs: list[tuple[int, int]] | None = None  # of a sparse file: each stored offset and size
    order: int = field(default_factory=lambda: next(_listed))

    def source(self) -> Source:
        source: Source
        if self.runs is None:
            source = Window(self.store, self.offset, self.size)
        else:
            stored = Window(self.store, self.offset, sum(size for _, size in self.runs))
            source = _Sparse(stored, self.runs, self.size)
        source.identity = self.order
        return source


class _Sparse(Source):
    def __init__(self, stored: Source, runs: list[tuple[int, int]], size: int) -> None:
        super().__init__(size, stored.budget)
        self._stored, self._runs = stored, runs

    def hold(self, offset: int, size: int) -> None:
        self._stored.hold(0, self._stored.size)

    def _fetch(self, offset: int, size: int) -> bytes:
        self.budget.spend(size + len(self._runs))
        data, stored_at = bytearray(size), 0
        for run_start, run_size in self._runs:
            start, end = max(run_start, offset), min(run_start + run_size, offset + size)
            if start < end:
                part = self._stored.read(stored_at + start - run_start, end - start)
                data[start - offset : end - offset] = part
            stored_at += run_size
        return bytes(data)


class Member(NamedTuple):
    name: str
    kind: Kind
    contents: Contents | None = None
    target: str = ""  # of a link


class Layer:
    def __init__(self) -> None:
        self.members: list[Member] = []
        self._name_bytes = 0

    def add(self, member: Member) -> None:
        self._name_bytes += len(member.name) + len(member.target)
        check_count(self._name_bytes, "bytes of names", MAX_LISTING_BYTES)
        check_count(len(self.members) + 1, "members")
        self.members.append(member._replace(name=below_root(member.name)))


def below_root(name: str) -> str:
    """Neither a leading slash nor `..` leads out of an archive."""
    return posixpath.normpath("/" + name).lstrip("/")

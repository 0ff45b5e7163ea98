"""What bounds the time and memory that a corrupt file can cost. docs/formats.md lists them."""

MAX_READ_BYTES = 1 << 30  # one image, table or manifest, once decompressed
MAX_ENTRIES = 1_000_000  # sections of an ELF file, members of an archive, images of a section
MAX_NAME_BYTES = 1 << 16

_FREE_EXPANSION = 1 << 30
_MAX_EXPANSION_RATIO = 100
_MAX_CACHED_BYTES = 128 << 20


class Unreadable(Exception):
    """The message is a clause about the file, such as "it is cut off"."""


class Budget:
    """How much one file on disk may be decompressed to, over all its nested parts."""

    def __init__(self, file_size: int) -> None:
        self._limit = _FREE_EXPANSION + _MAX_EXPANSION_RATIO * file_size
        self._spent = self._cached = 0

    def spend(self, size: int) -> None:
        if self._spent + size > self._limit:
            raise Unreadable(f"it claims to expand past the limit of {self._limit:,} bytes")
        self._spent += size

    def may_cache(self, size: int) -> bool:
        """Whether a member may stay in memory, to save decompressing its archive again."""
        fits = self._cached + size <= _MAX_CACHED_BYTES
        self._cached += size * fits
        return fits


def check_size(size: int) -> None:
    if size > MAX_READ_BYTES:
        raise Unreadable(f"it claims a part of {size:,} bytes; the limit is {MAX_READ_BYTES:,}")


def check_count(count: int, things: str, limit: int = MAX_ENTRIES) -> None:
    if count > limit:
        raise Unreadable(f"it claims more than the limit of {limit:,} {things}")

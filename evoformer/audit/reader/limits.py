"""What bounds the cost of a corrupt archive, beside the limits on any file. See docs/formats.md."""

from collections.abc import Iterator
from contextlib import contextmanager

from evoformer._binary.limits import Budget as Budget
from evoformer._binary.limits import Unreadable as Unreadable
from evoformer._binary.limits import check_count as check_count
from evoformer._binary.limits import check_size as check_size

MAX_NESTING = 3  # archives within archives
MAX_FOLDER_DEPTH = 200  # a tar file in Python's own tests goes past 100
MAX_LISTING_BYTES = 128 << 20  # the names in one archive, together
MAX_CONTAINER_IMAGES = 256  # in one archive; also the layers of one
MAX_JSON_BYTES = 16 << 20
MAX_SILENT_SECONDS = 300  # of unsquashfs


@contextmanager
def within_memory() -> Iterator[None]:
    """A login node's limit on address space can be far below the limits here."""
    try:
        yield
    except MemoryError:
        raise Unreadable("it needs more memory than this process may use (`ulimit -v`)") from None


def check_nesting(depth: int) -> None:
    if depth >= MAX_NESTING:
        raise Unreadable(f"it is an archive inside {MAX_NESTING} others, which is the limit")

"""Bytes that come only in order, from a decoder or a program, and copies that can be sought in."""

import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress

from evoformer.audit.reader.limits import Budget, Unreadable, check_size
from evoformer.audit.reader.sources import File, Memory, Source, Window

CHUNK = 1 << 20
_UNKNOWN_SIZE = 1 << 62
_LOOK_BACK = 4 << 20  # more than a decoder reads while a file's format is told
_HELD_IN_MEMORY = 32 << 20
_WORTH_A_RESTART = 32 << 20


class Stream(Source):
    """`chunks_from` starts at any offset that `restart_point` gives: at 0, for a decoder."""

    is_sequential = True

    def __init__(
        self,
        chunks_from: Callable[[int], Generator[bytes, None, None]],
        budget: Budget,
        restart_point: Callable[[int], int] = lambda offset: 0,
    ) -> None:
        super().__init__(_UNKNOWN_SIZE, budget)
        self._chunks_from, self._restart_point = chunks_from, restart_point
        self._chunks: Generator[bytes, None, None] | None = None
        self._recent: deque[bytes] = deque()
        self._restarted_at = self._recent_start = self._recent_end = 0
        self._held: tuple[int, Source] | None = None
        self._held_file = ExitStack()

    def read_up_to(self, offset: int, size: int) -> bytes:
        check_size(size)
        return self._fetch(offset, size)

    def hold(self, offset: int, size: int) -> None:
        if self._from_held(offset, size):
            return
        self._drop_held()
        part = Window(self, offset, size)
        if size <= _HELD_IN_MEMORY:
            self._held = offset, Memory(part.whole())
        else:
            self._held = offset, self._held_file.enter_context(on_disk(part))

    def release(self) -> None:
        self._drop_held()
        self._stop()

    def _fetch(self, offset: int, size: int) -> bytes:
        if not size:
            return b""
        if held := self._from_held(offset, size):
            return held.whole()
        point = self._restart_point(offset)
        if not self._recent_start <= offset or point > self._recent_end + _WORTH_A_RESTART:
            self._stop()
        if self._chunks and point > self._restarted_at:
            with suppress(Unreadable):  # the fault may be a neighbour's, so try this part alone
                return self._gather(self._chunks, offset, size)
        if not self._chunks:
            self._chunks = self._chunks_from(point)
            self._restarted_at = self._recent_start = self._recent_end = point
        return self._gather(self._chunks, offset, size)

    def _gather(self, chunks: Iterator[bytes], offset: int, size: int) -> bytes:
        end = offset + size
        try:
            while self._recent_end < end and (chunk := next(chunks, b"")):
                self.budget.spend(len(chunk))
                self._recent.append(chunk)
                self._recent_end += len(chunk)
                needed_from = min(offset, self._recent_end - _LOOK_BACK)
                while self._recent_start + len(self._recent[0]) <= needed_from:
                    self._recent_start += len(self._recent.popleft())
        except BaseException:
            self._stop()  # a generator that has raised would seem to have ended
            raise
        parts, position = [], self._recent_end
        for chunk in reversed(self._recent):
            if position <= offset:
                break
            position -= len(chunk)
            if position < end:
                parts.append(chunk[max(offset - position, 0) : end - position])
        return b"".join(reversed(parts))

    def _from_held(self, offset: int, size: int) -> Source | None:
        if not self._held:
            return None
        start, held = self._held
        is_inside = start <= offset and offset + size <= start + held.size
        return Window(held, offset - start, size) if is_inside else None

    def _drop_held(self) -> None:
        self._held = None
        self._held_file.close()

    def _stop(self) -> None:
        if self._chunks:
            self._chunks.close()
        self._chunks = None
        self._recent.clear()


def chunks_of(source: Source, offset: int = 0) -> Iterator[bytes]:
    while chunk := source.read_up_to(offset, CHUNK):
        offset += len(chunk)
        yield chunk


@contextmanager
def on_disk(source: Source) -> Iterator[Source]:
    """`source` itself, or else a copy in a file that has no name, and so is never left behind."""
    if source.place_on_disk():
        yield source
        return
    with ExitStack() as stack:
        try:
            # Unbuffered, or closing it on a full disk would fail a second time.
            file = stack.enter_context(tempfile.TemporaryFile(buffering=0))
            for chunk in chunks_of(source):
                while chunk:
                    chunk = chunk[file.write(chunk) :]
        except OSError as error:
            raise Unreadable(
                f"it needs a temporary copy, which failed ({error.strerror}), so set TMPDIR to a "
                "folder with room for it"
            ) from None
        yield File(file.fileno(), source.budget)

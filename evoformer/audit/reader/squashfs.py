"""Lists and reads a squashfs through `unsquashfs`, which is never asked to write a file."""

import functools
import os
import re
import selectors
import shutil
import struct
import subprocess
from bisect import bisect_left, bisect_right
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import IO

from evoformer.audit.reader import limits
from evoformer.audit.reader.layers import OPAQUE, Contents, Kind, Layer, Member
from evoformer.audit.reader.limits import Unreadable, check_count
from evoformer.audit.reader.opaque import opaque_folders
from evoformer.audit.reader.sources import Source
from evoformer.audit.reader.streams import CHUNK, Stream

MAGIC = re.compile(rb"hsqs.{24}[\1-\4]\0|sqsh.{24}\0[\1-\4]", re.DOTALL)

_SUPERBLOCK = struct.Struct("<4sI20xH10xQ")  # magic, inodes, major version, size
_FIRST_WITH_CAT = (4, 5)
_CURE = "install squashfs-tools 4.5 or later"
# By default its queues take 512 MB.
_SMALL_QUEUES = ("-processors", "2", "-da", "32", "-fr", "32")
_OPTIONS = ("-strict-errors", "-no-xattrs", "-no-wildcards", *_SMALL_QUEUES)
_MAX_ARGUMENT_BYTES = 100_000
_MAX_COMPLAINT_BYTES = 300
# Type, size and the start of the path. A name may hold a line break, so a record ends at the next.
_RECORD = re.compile(
    rb"^([-dlcbps])[-rwxsStT]{9} +-?\d+/-?\d+ +(?:\d+, *)?(\d+) [-\d]+ [\d:]+ squashfs-root",
    re.MULTILINE,
)
_ARROW = b" -> "
_SKIPPED = b"cat: "


def list_squashfs(source: Source) -> Layer:
    """`source` must be on disk for as long as the layer's files are read."""
    magic, inodes, major, size = source.unpack(_SUPERBLOCK, 0)
    if (magic, major) != (b"hsqs", 4):
        inodes = size = 0  # the formats from before 2009 have another superblock
    source.require(0, size)
    check_count(inodes, "members")
    files, layer = _Files(source), Layer()
    for kind, size, name in _records(source):
        if kind == b"-":
            layer.add(Member(os.fsdecode(name), Kind.FILE, files.add(name, size)))
        elif kind == b"l":  # whose size is that of its target
            name, target = name[: -size - len(_ARROW)], name[len(name) - size :]
            layer.add(Member(os.fsdecode(name), Kind.LINK, target=os.fsdecode(target)))
        else:
            layer.add(Member(os.fsdecode(name), Kind.FOLDER if kind == b"d" else Kind.SPECIAL))
    if len(layer.members) < inodes:
        raise Unreadable("it is corrupt, or `unsquashfs` lists only a part of it")
    return layer


def list_overlay(source: Source) -> Layer:
    """It deletes a file by putting a device in its place, which is then not read."""
    layer = list_squashfs(source)
    for folder in opaque_folders(source):
        layer.add(Member(f"{folder}/{OPAQUE}", Kind.SPECIAL))
    return layer


def _records(source: Source) -> Iterator[tuple[bytes, int, bytes]]:
    listing = bytearray()
    with closing(_unsquashfs(source, "-lln")) as output:
        for chunk in output:
            listing += chunk
            check_count(len(listing), "bytes of names", 2 * limits.MAX_LISTING_BYTES)
    record = _RECORD.search(listing)
    if not record or b"\0" in listing:
        raise Unreadable("it is corrupt, or `unsquashfs` lists it in an unknown form")
    while record:
        following = _RECORD.search(listing, record.end())
        end = following.start() if following else len(listing)
        yield bytes(record[1]), int(record[2]), bytes(listing[record.end() : end - 1])
        record = following


class _Files:
    """All the files, end to end, as one stream: a process for each would take minutes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._names: list[bytes] = []
        self._starts = [0]
        self._stream = Stream(self._chunks_from, source.budget, self._start_of_file_at)

    def add(self, name: bytes, size: int) -> Contents:
        start = self._starts[-1]
        if size:
            self._names.append(name)
            self._starts.append(start + size)
        return Contents(self._stream, start, size)

    def _start_of_file_at(self, offset: int) -> int:
        return self._starts[bisect_right(self._starts, offset) - 1]

    def _chunks_from(self, start: int) -> Generator[bytes, None, None]:
        first, most = bisect_left(self._starts, start), 1  # one file may be all that is wanted
        while first < len(self._names):
            names = self._batch(first, most)
            left = self._starts[first + len(names)] - self._starts[first]
            with closing(_unsquashfs(self._source, "-cat", *names)) as output:
                for chunk in output:
                    if (left := left - len(chunk)) < 0:
                        break
                    yield chunk
            if left:
                raise Unreadable("it is corrupt: it is not of the size that the squashfs lists")
            first, most = first + len(names), min(16 * most, 4096)

    def _batch(self, first: int, most: int) -> list[bytes]:
        names, room = self._names[first : first + most], _MAX_ARGUMENT_BYTES
        for count, name in enumerate(names):
            if (room := room - len(name)) < 0:
                return names[: count or 1]
        return names


def _unsquashfs(source: Source, action: str, *names: bytes) -> Generator[bytes, None, None]:
    place = source.place_on_disk()
    assert place
    descriptor, offset = place
    command = [_find_program(), *_OPTIONS, "-offset", str(offset), action, f"/dev/fd/{descriptor}"]
    try:
        process = subprocess.Popen(
            [*command, *names],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            pass_fds=[descriptor],
        )
    except OSError as error:
        raise Unreadable(f"`unsquashfs` cannot be started ({error.strerror})") from None
    with process:
        try:
            yield from _output_of(process)
        finally:
            process.kill()


def _output_of(process: "subprocess.Popen[bytes]") -> Iterator[bytes]:
    assert process.stdout and process.stderr
    os.set_blocking(process.stderr.fileno(), False)
    complaint = b""
    # It passes over a file that it cannot find, and what follows would be taken for that file.
    while _SKIPPED not in complaint:
        ready = _wait_for(process.stdout, process.stderr)
        chunk = os.read(process.stdout.fileno(), CHUNK) if process.stdout in ready else None
        complaint = (complaint + (process.stderr.read() or b""))[-_MAX_COMPLAINT_BYTES:]
        if chunk == b"":
            if not process.wait():
                return
            break
        if chunk and _SKIPPED not in complaint:
            yield chunk
    said = " ".join(complaint.decode(errors="replace").split()) or "nothing"
    raise Unreadable(f"it is corrupt, or beyond this `unsquashfs`, which says: {said}")


def _wait_for(*pipes: IO[bytes]) -> list[object]:
    with selectors.PollSelector() as selector:
        for pipe in pipes:
            selector.register(pipe, selectors.EVENT_READ)
        if ready := selector.select(limits.MAX_SILENT_SECONDS):
            return [key.fileobj for key, _ in ready]
    raise Unreadable(f"`unsquashfs` gave nothing for {limits.MAX_SILENT_SECONDS} s, the limit")


def _find_program() -> str:
    program = shutil.which("unsquashfs")
    if not program:
        raise Unreadable(f"it needs `unsquashfs`, which is not on PATH ({_CURE})")
    if _version(program) < _FIRST_WITH_CAT:
        raise Unreadable(f"it needs `unsquashfs -cat`, which {program} lacks ({_CURE})")
    return program


@functools.cache
def _version(program: str) -> tuple[int, ...]:
    try:
        said = subprocess.run([program, "-version"], capture_output=True).stdout
    except OSError:
        return ()
    version = re.search(rb"version (\d+)\.(\d+)", said)
    return tuple(map(int, version.groups())) if version else ()

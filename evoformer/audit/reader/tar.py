"""Lists a tar file, compressed or not."""

import re
import tarfile
from typing import IO, cast

from evoformer.audit.reader.layers import Contents, Kind, Layer, Member
from evoformer.audit.reader.limits import MAX_JSON_BYTES, Unreadable
from evoformer.audit.reader.sources import FileObject, Memory, Source, Window
from evoformer.audit.reader.streams import chunks_of

# What is read out of turn: lists of files, the manifests of images, and evoformer's own modules.
_OUT_OF_TURN = re.compile(
    r"(RECORD|WHEEL|(manifest|index)\.json|libevoformer\.so"
    r"|\.cubin|\.ptx|blobs/\w+/\w+)\Z"
)


def is_header(block: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(block[: tarfile.BLOCKSIZE], "latin-1", "strict")
    except tarfile.HeaderError:
        return False
    return True


def list_tar(source: Source, needs_end_mark: bool = True) -> Layer:
    """`source` is decompressed already. It is read to its end, and so its checksum is checked."""
    layer = Layer()
    try:
        if not any(source.head(tarfile.BLOCKSIZE)):  # Python 3.10 cannot step through an empty one
            _check_end(source, 0, needs_end_mark)
            return layer
        with tarfile.TarFile(fileobj=cast(IO[bytes], _Headers(source))) as archive:
            while header := archive.next():
                if header.size < 0 or archive.offset < header.offset_data:
                    raise tarfile.ReadError("a size is negative")
                layer.add(_member(header, source))
                archive.members.clear()  # type: ignore[attr-defined]
            _check_end(source, archive.offset, needs_end_mark)
    except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError) as error:
        raise Unreadable(f"it is cut off or corrupt as a tar file ({error})") from None
    finally:
        source.release()
    return layer


def _member(header: tarfile.TarInfo, source: Source) -> Member:
    if header.isdir():
        return Member(header.name, Kind.FOLDER)
    if header.issym() or header.islnk():
        kind = Kind.LINK if header.issym() else Kind.HARD_LINK
        return Member(header.name, kind, target=header.linkname)
    if header.isdev():
        return Member(header.name, Kind.SPECIAL)
    contents = Contents(source, header.offset_data, header.size)
    if header.sparse is not None:
        contents.runs = cast(list[tuple[int, int]], header.sparse)
    elif (
        source.is_sequential
        and header.size <= MAX_JSON_BYTES
        and _OUT_OF_TURN.search(header.name[-256:])
        and source.budget.may_cache(header.size)
    ):
        data = Window(source, header.offset_data, header.size).whole()
        contents = Contents(Memory(data, source.budget), 0, header.size)
    return Member(header.name, Kind.FILE, contents)


def _check_end(source: Source, end: int, needs_end_mark: bool) -> None:
    """tarfile takes a missing or damaged header for the end, and says nothing."""
    zeros = 0
    for chunk in chunks_of(source, end):
        if chunk.count(0) != len(chunk):
            raise Unreadable(f"it is cut off or corrupt as a tar file, from byte {end:,} on")
        zeros += len(chunk)
    if needs_end_mark and zeros < tarfile.BLOCKSIZE:
        raise Unreadable("it is cut off: it lacks the mark that ends a tar file")


class _Headers(FileObject):
    def read(self, size: int = -1) -> bytes:
        if not 0 <= size <= MAX_JSON_BYTES:
            raise tarfile.ReadError(f"a header claims {size:,} bytes")
        return super().read(size)

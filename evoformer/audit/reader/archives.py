"""Lists the members of zip files, such as wheels, and of static libraries."""

import functools
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, cast

from evoformer.audit.reader.limits import Unreadable, check_count
from evoformer.audit.reader.sources import FileObject, Inflated, Opener, Source, Window

ZIP_MAGICS = (b"PK\3\4", b"PK\5\6")
AR_MAGIC, THIN_AR_MAGIC = b"!<arch>\n", b"!<thin>\n"

_ZIP_MEMBER = struct.Struct("<4s22xHH")  # magic, sizes of the name and of the extra field
_ENCRYPTED = 1
_AR_MEMBER = struct.Struct("16s32x10s2s")  # name, size, end mark
_MAX_MEMBER_NAME = 4096


def zip_members(source: Source) -> dict[str, Opener]:
    try:
        with zipfile.ZipFile(cast(IO[bytes], FileObject(source))) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError, struct.error):
        raise Unreadable("it is cut off or corrupt: its list of members cannot be read") from None
    check_count(len(members), "members")
    if sum(member.compress_size for member in members) > source.size:
        raise Unreadable("it is corrupt: its members claim more bytes than it has")
    # Of two members with one name, the later is the one that an installer leaves.
    return {
        member.filename: functools.partial(_open_zip_member, source, member)
        for member in members
        if not member.filename.endswith("/")
    }


@contextmanager
def _open_zip_member(archive: Source, member: zipfile.ZipInfo) -> Iterator[Source]:
    magic, name_size, extra_size = archive.unpack(_ZIP_MEMBER, member.header_offset)
    if magic != ZIP_MAGICS[0]:
        raise Unreadable("its header in the archive is corrupt")
    if member.flag_bits & _ENCRYPTED:
        raise Unreadable("it is encrypted")
    start = member.header_offset + _ZIP_MEMBER.size + name_size + extra_size
    packed = Window(archive, start, member.compress_size)
    if member.compress_type == zipfile.ZIP_DEFLATED:
        yield Inflated(packed, member.file_size, member.CRC)
    elif member.compress_type != zipfile.ZIP_STORED:
        raise Unreadable("it is compressed with a method other than deflate, so unpack it first")
    elif member.file_size != packed.size:
        raise Unreadable("it is corrupt: the archive gives it two sizes")
    else:
        yield packed


def ar_members(source: Source) -> list[tuple[str, Source]]:
    if source.head(len(THIN_AR_MAGIC)) == THIN_AR_MAGIC:
        raise Unreadable("it is a thin archive, so audit the object files that it points to")
    members: list[tuple[str, Source]] = []
    position, long_names, count = len(AR_MAGIC), b"", 0
    while position < source.size:
        name, digits, mark = source.unpack(_AR_MEMBER, position)
        if mark != b"`\n" or not digits.strip().isdigit():
            raise Unreadable(f"it is corrupt from byte {position:,} on")
        check_count(count := count + 1, "members")
        member = Window(source, position + _AR_MEMBER.size, int(digits))
        position += _AR_MEMBER.size + member.size + member.size % 2
        name = name.rstrip()
        if name == b"//":
            long_names = member.whole()
        elif name == b"/":
            _check_ar_index(member, source)
        elif name != b"/SYM64/":
            if name.startswith(b"/") and name[1:].isdigit():
                start = int(name[1:])
                name = long_names[start : start + _MAX_MEMBER_NAME].partition(b"\n")[0]
            members.append((name.removesuffix(b"/").decode(errors="replace"), member))
    return members


def _check_ar_index(index: Source, archive: Source) -> None:
    """Only the index of symbols shows that an archive was cut off between two members."""
    count = int.from_bytes(index.read(0, 4), "big")
    if count:
        archive.require(int.from_bytes(index.read(4 * count, 4), "big"), _AR_MEMBER.size)

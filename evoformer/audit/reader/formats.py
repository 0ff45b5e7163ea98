"""Tells a file's format from its first bytes and its name."""

import enum
import os
import re

from evoformer._binary import elf, ptx
from evoformer.audit.reader import archives, fatbin, sif, squashfs, tar
from evoformer.audit.reader.limits import Unreadable
from evoformer.audit.reader.sources import Source

_SNIFF_BYTES = 4096


class Format(enum.Enum):
    ELF = "an ELF file"
    FATBIN = "a fatbin"
    PTX = "a PTX file"
    AR = "a static library"
    ZIP = "a zip file"
    CONDA = "a conda package"
    TAR = "a tar file"
    SQUASHFS = "a squashfs"
    SIF = "a SIF"
    RPM = "an RPM package"
    SEVEN_ZIP = "a 7-Zip archive"
    RAR = "a RAR archive"
    CPIO = "a cpio archive"
    EXT = "an ext2, ext3 or ext4 file system"
    EROFS = "an EROFS file system"
    LUKS = "an encrypted file system"
    ISO = "an ISO image"


ARCHIVES = {Format.AR, Format.ZIP, Format.CONDA, Format.TAR, Format.SQUASHFS, Format.SIF}
_EXT_SUPERBLOCK = rb".{1048}[\0-\6]\0\0\0.{28}\x53\xef[\0-\7]\0[\0-\3]\0"
# These could hold code, so they are reported.
NOT_READ = {
    Format.RPM: rb"\xed\xab\xee\xdb",
    Format.SEVEN_ZIP: rb"7z\xbc\xaf\x27\x1c",
    Format.RAR: rb"Rar!\x1a\x07",
    Format.CPIO: rb"07070[12][0-9A-Fa-f]{104}|070707[0-7]{70}",
    Format.EXT: rb"(#!/usr/bin/env run-singularity\n)?" + _EXT_SUPERBLOCK,
    Format.EROFS: rb".{1024}\xe2\xe1\xf5\xe0",
    Format.LUKS: rb"LUKS\xba\xbe",
    Format.ISO: rb"(?!)",  # its mark lies too far in, so it is told by its name
}
PACKAGES = {Format.CONDA, Format.TAR, Format.SQUASHFS, Format.SIF, *NOT_READ}

_MAGICS = {
    Format.ELF: re.compile(re.escape(elf.MAGIC)),
    Format.FATBIN: re.compile(re.escape(fatbin.MAGIC)),
    Format.AR: re.compile(archives.AR_MAGIC + b"|" + archives.THIN_AR_MAGIC),
    Format.TAR: re.compile(rb".{257}ustar(\x0000|  \0)", re.DOTALL),
    Format.SQUASHFS: squashfs.MAGIC,
    Format.SIF: sif.MAGIC,
    **{kind: re.compile(magic, re.DOTALL) for kind, magic in NOT_READ.items()},
}
_ISO_MARK_AT, _ISO_MARK = 32769, b"CD001"
_EMPTY_TAR_BYTES = range(1024, 10241)
_LTO_IR = b"\xed\x43\x4e\x7f"  # which NVSHMEM names as a fatbin. It is linked, and never loaded
_PICKLE = b"\x80"
_PYTHONS_BROKEN_TAR = "recursion.tar", 516  # its tests' input, so in every site's Python

# Checkpoints and data sets are zip files too, and are not worth opening unless they are named.
_ZIP_SUFFIXES = (".whl", ".zip", ".egg")
_CODE_SUFFIXES = (".whl", ".conda", ".cubin", ".fatbin")
_LIBRARY_SUFFIXES = (".so", ".o", ".a")
_IMAGE_SUFFIXES = (".sif", ".simg", ".sqsh", ".sqfs", ".squashfs")
_COMPRESSED_NAME = re.compile(r"\.(gz|bz2|xz|lzma|zstd?|lz4)\Z")
_TAR_NAME = re.compile(
    r"\.(tar(\.(gz|bz2?|bz3|xz|lzma|zstd?|lz4|lz|lzo|lrz|br|sz|Z|gpg|age|enc))?"
    r"|tgz|tbz2?|txz|tzst|tlz|taz)\Z"
)
_DATA_NAME = re.compile(
    r"(.*\.(txt|md|rst|html?|css|js|jsonl?|ya?ml|toml|ini|cfg|conf|xml|csv|tsv|log|tex|pdf|png|jpe?g"
    r"|gif|svg|py[ci]?|pyx|pxd|typed|ipynb|c|cc|cpp|cu|cuh|h|hpp|f90|cmake|pc|la|lua|tcl|eb|patch"
    r"|diff|fasta|a3m|pdb|cif)"
    r"|README|LICEN[CS]E|COPYING|NOTICE|AUTHORS|CHANGELOG|Makefile"
    r"|METADATA|RECORD|WHEEL|INSTALLER|REQUESTED|PKG-INFO)",
    re.IGNORECASE | re.DOTALL,
)


def identify(source: Source, path: str, is_named: bool) -> Format | None:
    """None if it cannot hold device code. `source` is decompressed already."""
    start, name = source.head(_SNIFF_BYTES), _plain_name(path)
    if (name, source.size) == _PYTHONS_BROKEN_TAR and not is_named:
        return None
    for kind, magic in _MAGICS.items():
        if magic.match(start):
            return kind
    if start.startswith(archives.ZIP_MAGICS):
        if name.endswith(".conda"):
            return Format.CONDA
        return Format.ZIP if is_named or name.endswith(_ZIP_SUFFIXES) else None
    if name.endswith(".ptx") or (is_named and ptx.looks_like_ptx(start)):
        return Format.PTX
    if name.endswith(".iso") and source.read_up_to(_ISO_MARK_AT, len(_ISO_MARK)) == _ISO_MARK:
        return Format.ISO
    if _TAR_NAME.search(path):
        if tar.is_header(start) or _is_empty_tar(source):  # the oldest tar files have no magic
            return Format.TAR
        if not start.startswith(_PICKLE):  # a checkpoint such as model.pth.tar
            raise Unreadable(
                "it is named as a tar file, but is cut off, corrupt or in a compression other "
                "than gzip, bzip2, xz, zstd and LZ4"
            )
    if _has_lost_its_start(name, start) and not start.startswith(_LTO_IR):
        raise Unreadable("it is cut off or corrupt: it does not start as its name says it should")
    return None


def is_named_as_package(path: str) -> bool:
    suffixes = (".whl", ".conda", *_IMAGE_SUFFIXES)
    return _plain_name(path).endswith(suffixes) or bool(_TAR_NAME.search(path))


def is_named_as_data(path: str) -> bool:
    return bool(_DATA_NAME.fullmatch(_plain_name(path)))


def _plain_name(path: str) -> str:
    return _COMPRESSED_NAME.sub("", os.path.basename(path))


def _is_empty_tar(source: Source) -> bool:
    start = source.head(_EMPTY_TAR_BYTES.stop)
    return len(start) in _EMPTY_TAR_BYTES and not any(start)


def _has_lost_its_start(name: str, start: bytes) -> bool:
    if name.endswith(_LIBRARY_SUFFIXES) or ".so." in name:
        # Linker scripts and LLVM bitcode go by these names too, so only a blank one is suspect.
        return elf.MAGIC.startswith(start[: len(elf.MAGIC)].rstrip(b"\0"))
    if name.endswith(".sif"):  # Elmer and Cytoscape give this name to text
        return not start or b"\0" in start or start.startswith(b"#!/usr/bin/env run-")
    return name.endswith((*_CODE_SUFFIXES, *_IMAGE_SUFFIXES))

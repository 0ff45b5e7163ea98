"""Lists the objects in Apptainer's and Singularity's image format."""

import hashlib
import re
import struct
from dataclasses import dataclass, field

from evoformer.audit.reader.limits import Unreadable, check_count
from evoformer.audit.reader.sources import Memory, Source, Window
from evoformer.audit.reader.streams import chunks_of

# Singularity 2 put a launch line before a bare file system.
_LAUNCH_LINE = b"#!/usr/bin/env run-singularity\n"
MAGIC = re.compile(rb".{32}SIF_MAGIC\0|" + re.escape(_LAUNCH_LINE) + b"hsqs", re.DOTALL)

_HEADER = struct.Struct("<32x10s46xQQ")  # magic, and the number and offset of the descriptors
# Kind, whether it is in use, ID, offset, size, and what is particular to its kind.
_DESCRIPTOR = struct.Struct("<I?I8xQQ168x384s")
_OF_PARTITION = struct.Struct("<II")  # file system, role
_OF_BLOB = re.compile(rb"sha256:([0-9a-f]{64})")

_PARTITION, _OCI_INDEX, _OCI_BLOB = 0x4004, 0x400A, 0x400B
# The definition file, variables, labels, signatures, JSON, keys and an SBOM.
_METADATA = {0x4001, 0x4002, 0x4003, 0x4005, 0x4006, 0x4008, 0x4009}
_SQUASHFS = 1
_ENCRYPTED = "is encrypted, so audit the folder that it was built from"
_UNREAD_FILE_SYSTEMS = {
    2: "is ext3, which is not read, so mount it and audit that folder",
    5: _ENCRYPTED,
    6: _ENCRYPTED,
}
_PRIMARY, _OVERLAY = 2, 4


@dataclass
class Sif:
    layers: list[Source] = field(default_factory=list)  # the root file system, then its overlays
    others: dict[int, Source] = field(default_factory=dict)  # by ID: data, which could be anything
    layout: dict[str, Source] = field(default_factory=dict)  # an OCI-SIF's, as an archive has it
    faults: list[str] = field(default_factory=list)


def list_sif(source: Source) -> Sif:
    magic, count, table = source.unpack(_HEADER, 0)
    if magic != b"SIF_MAGIC\0":
        return Sif([Window(source, len(_LAUNCH_LINE), source.size - len(_LAUNCH_LINE))])
    check_count(count, "objects", limit=10_000)
    sif, claimed = Sif(), 0
    descriptors = _DESCRIPTOR.iter_unpack(source.read(table, count * _DESCRIPTOR.size))
    for kind, is_used, number, offset, size, extra in descriptors:
        if not is_used:
            continue
        contents = Window(source, offset, size)
        if (claimed := claimed + size) > source.size:
            raise Unreadable("it is corrupt: its objects claim more bytes than it has")
        file_system, role = _OF_PARTITION.unpack_from(extra)
        if kind == _OCI_INDEX:
            sif.layout |= {"index.json": contents, "oci-layout": Memory(b"{}")}
        elif kind == _OCI_BLOB:
            sif.layout[f"blobs/sha256/{_digest(contents, extra)}"] = contents
        elif kind == _PARTITION and file_system != _SQUASHFS:
            what = _UNREAD_FILE_SYSTEMS.get(file_system, "is raw data or an unknown file system")
            sif.faults.append(f"its partition {number} {what}")
        elif kind == _PARTITION and contents.head(4) not in (b"hsqs", b"sqsh"):
            sif.faults.append(f"its partition {number} is corrupt: it is no squashfs")
        elif kind == _PARTITION and role in (_PRIMARY, _OVERLAY):
            sif.layers.insert(0 if role == _PRIMARY else len(sif.layers), contents)
        elif kind not in _METADATA:
            sif.others[number] = contents
    if not (sif.layers or sif.others or sif.layout):
        raise Unreadable("; ".join(sif.faults) or "it is a SIF that holds no file system")
    return sif


def _digest(blob: Source, extra: bytes) -> str:
    if stated := _OF_BLOB.match(extra):
        return stated[1].decode()
    digest = hashlib.sha256()
    for chunk in chunks_of(blob):
        digest.update(chunk)
    return digest.hexdigest()

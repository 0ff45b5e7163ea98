"""Packs a folder as sites do: with the real programs where they are cheap, else by the format."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
import struct
import subprocess
import tarfile
import zipfile

import lz4.frame
import zstandard

from tests.audit.made_up import wheel

COMPRESSIONS = {
    "": lambda data: data,
    ".gz": lambda data: gzip.compress(data, 1, mtime=0),
    ".bz2": lambda data: bz2.compress(data, 1),
    ".xz": lambda data: lzma.compress(data, preset=0),
    ".lzma": lambda data: lzma.compress(data, lzma.FORMAT_ALONE, preset=0),
    ".zst": zstandard.compress,
    ".lz4": lz4.frame.compress,
}
gzipped = COMPRESSIONS[".gz"]
FOLDER = tarfile.DIRTYPE, ""
SQUASHFS, EXT3, RAW, ENCRYPTED = 1, 2, 4, 5
PRIMARY, DATA, OVERLAY = 2, 3, 4


def link(target):
    return tarfile.SYMTYPE, str(target)


def hard_link(target):
    return tarfile.LNKTYPE, str(target)


def tar(members):
    """Each is its bytes, FOLDER or a link. There is no padding after the end mark."""
    stream = io.BytesIO()
    with tarfile.open(fileobj=stream, mode="w") as archive:
        for name, member in members.items():
            header = tarfile.TarInfo(name)
            if isinstance(member, bytes):
                header.size = len(member)
                archive.addfile(header, io.BytesIO(member))
            else:
                header.type, header.linkname = member
                archive.addfile(header)
        return stream.getvalue() + bytes(1024)


def gnu_tar(folder, *options):
    return subprocess.check_output(["tar", "--create", *options, "--directory", folder, "."])


def squashfs(folder, *options):
    image = folder.with_name("made.squashfs")
    fixed = "-noappend -quiet -no-progress -mem 64M -processors 1 -all-time 0 -mkfs-time 0"
    subprocess.run(["mksquashfs", folder, image, *fixed.split(), *options], check=True)
    data = image.read_bytes()
    image.unlink()
    return data


def sif(*partitions):
    """Each is its bytes, its file system and its role."""
    return sif_of_objects(
        *((0x4004, data, struct.pack("<II3s", *rest, b"02")) for data, *rest in partitions)
    )


def sif_of_objects(*objects):
    """Each is its kind, its bytes, and what its descriptor holds for that kind."""
    table, body, start = b"", b"", 128 + 585 * len(objects)
    for number, (kind, data, extra) in enumerate(objects, 1):
        fields = kind, True, number, 0xF0000001, 0, start + len(body), len(data), len(data)
        table += struct.pack("<I?IIIqqq32x128s384s", *fields, b"rootfs", extra)
        body += data
    header = b"#!/usr/bin/env run-singularity\n", b"SIF_MAGIC", b"01", b"02"
    counts = 0, len(objects), 128, len(table), start, len(body)
    return struct.pack("<32s10s3s3s32x6q", *header, *counts) + table + body


def conda(payload):
    members = {
        "metadata.json": b'{"conda_pkg_format_version": 2}',
        "pkg-op-1.0-0.tar.zst": zstandard.compress(payload),
        "info-op-1.0-0.tar.zst": zstandard.compress(tar({"info/index.json": b"{}"})),
    }
    return wheel(members, zipfile.ZIP_STORED)


def docker_files(images):
    """`images` maps each tag to its layers. As podman does, it links to each layer too."""
    files, index = {}, []
    for tag, layers in images.items():
        names = [f"{hashlib.sha256(layer).hexdigest()}.tar" for layer in layers]
        files |= dict(zip(names, layers, strict=True))
        files |= {f"{name[::-1]}/layer.tar": link(f"../{name}") for name in names}
        index.append({"Config": "config.json", "RepoTags": [tag] if tag else None, "Layers": names})
    return dict(sorted(files.items())) | {"manifest.json": json.dumps(index).encode()}


def docker(*layers):
    return tar(docker_files({"op:1": layers}))


class Oci:
    def __init__(self):
        self._blobs = {}

    def blob(self, data, media_type, **more):
        data = data if isinstance(data, bytes) else json.dumps(data).encode()
        digest = hashlib.sha256(data).hexdigest()
        self._blobs[f"blobs/sha256/{digest}"] = data
        return {"mediaType": media_type, "digest": f"sha256:{digest}", "size": len(data), **more}

    def image(self, *layers, media_type="application/vnd.oci.image.layer.v1.tar+gzip", **more):
        manifest = {"layers": [self.blob(layer, media_type) for layer in layers]}
        return self.blob(manifest, "application/vnd.oci.image.manifest.v1+json", **more)

    def index(self, *images, **more):
        return self.blob({"manifests": images}, "application/vnd.oci.image.index.v1+json", **more)

    def files(self, *images):
        index = json.dumps({"schemaVersion": 2, "manifests": images}).encode()
        return dict(sorted(self._blobs.items())) | {"index.json": index, "oci-layout": b"{}"}


def oci_files(*layers, **more):
    layout = Oci()
    return layout.files(layout.image(*layers, **more))

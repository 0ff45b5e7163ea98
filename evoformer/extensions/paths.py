"""Mends the paths that a build wrote into its files."""

import os
import re
import shutil
import struct
import subprocess
import sys
from pathlib import Path

from evoformer._binary import elf
from evoformer._binary.limits import Unreadable
from evoformer.errors import BuildError
from evoformer.extensions.archive import files_in

_RPATH, _RUNPATH = 15, 29
_ORIGIN = re.compile(r"^\$(ORIGIN|\{ORIGIN\})")


def forget_mirror(tree: Path, prefix: Path) -> None:
    """Makes RPATHs and text that name the toolkit's mirror name the toolkit, which will last."""
    old = bytes(prefix)
    for path in files_in(tree):
        data = (tree / path).read_bytes()
        if old not in data:
            continue
        if library := _as_library(data):
            # Slashes keep each string's length. Device code may be compressed, so it is left alone.
            names = library.section(".dynstr")
            mended = names.data.replace(old, b"/" * len(old))
            (tree / path).write_bytes(
                data[: names.offset] + mended + data[names.offset + len(mended) :]
            )
        elif b"\0" not in data:
            (tree / path).write_bytes(data.replace(old, b""))


def reach_neighbours(tree: Path, depth: int) -> None:
    """`tree` lies `depth` folders under site-packages, yet $ORIGIN/../torch/lib must be found."""
    for path in files_in(tree):
        if not (found := _search_path(tree / path)):
            continue
        tag, entries = found
        mended = []
        for entry in entries:
            inside = os.path.normpath(_ORIGIN.sub(lambda _: str(path.parent), entry))  # noqa: B023
            if _ORIGIN.match(entry) and (inside.startswith("..") or not (tree / inside).is_dir()):
                entry = "/".join(["$ORIGIN", *[".."] * (len(path.parent.parts) + depth), inside])
            mended.append(entry)
        if mended != entries:
            _set_search_path(tree / path, tag, ":".join(mended))


def _as_library(data: bytes) -> elf.Elf | None:
    try:
        return elf.Elf(data)
    except Unreadable:
        return None


def _search_path(path: Path) -> tuple[int, list[str]] | None:
    if library := _as_library(path.read_bytes()):
        tags = dict(struct.iter_unpack("<qQ", library.section(".dynamic").data))
        for tag in _RUNPATH, _RPATH:
            if tag in tags:
                return tag, elf.string_at(library.section(".dynstr").data, tags[tag]).split(":")
    return None


def _set_search_path(path: Path, tag: int, value: str) -> None:
    folders = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    if not (patchelf := shutil.which("patchelf", path=folders)):
        raise BuildError(
            f"{path.name} finds other packages' libraries by $ORIGIN, and merging moves it. Run "
            "`pip install patchelf`, and then this command again. Finished builds are kept."
        )
    options = ["--force-rpath"] if tag == _RPATH else []
    done = subprocess.run([patchelf, *options, "--set-rpath", value, path], capture_output=True)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip()
        raise BuildError(f"patchelf cannot change {path.name}: {said}. Install a newer patchelf.")

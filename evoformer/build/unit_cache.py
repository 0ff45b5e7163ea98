"""Shares compiled units between build folders, as one zip file for each step's key.

It takes no lock. An entry appears by a rename, and its receipt is checked after each use, so a
damaged or vanished entry only costs a compilation.
"""

import contextlib
import os
import uuid
import zipfile
from collections.abc import Iterable
from pathlib import Path

from evoformer.build.steps import Step

VARIABLE = "_EVOFORMER_UNIT_CACHE"
MAX_BYTES = 1 << 30

_ENTRIES = "[0-9a-f]" * 64 + ".unit*"  # also those that a killed build left half written


def folder() -> Path | None:
    return Path(name) if (name := os.environ.get(VARIABLE)) else None


def restore(steps: Iterable[Step], build_dir: Path) -> None:
    """Fills in the steps that the build folder lacks and the cache has."""
    if not (cache := folder()):
        return
    restored = sum(
        _unpack(step, _entry(cache, step), build_dir)
        for step in steps
        if not step.is_done(build_dir)
    )
    print(f"Unit cache:    {restored} taken from {cache}", flush=True)


def store(steps: Iterable[Step], build_dir: Path) -> None:
    """Adds the steps that are done, and then drops the entries that were used longest ago."""
    if not (cache := folder()):
        return
    try:
        cache.mkdir(parents=True, exist_ok=True)
        for step in steps:
            try:
                os.utime(_entry(cache, step))
            except OSError:
                if step.is_done(build_dir):
                    _pack(step, _entry(cache, step), build_dir)
        _trim(cache)
    except OSError as error:
        print(f"Cannot add to the unit cache: {error}. Mend or unset {VARIABLE}.", flush=True)


def _entry(cache: Path, step: Step) -> Path:
    return cache / f"{step.key}.unit"


def _unpack(step: Step, entry: Path, build_dir: Path) -> bool:
    try:
        archive = entry.open("rb")
    except OSError:
        return False
    # zipfile raises many kinds of error on damage, and the receipt judges the result anyway.
    with archive, contextlib.suppress(Exception):
        zipfile.ZipFile(archive).extractall(build_dir, step.files)
    if step.is_done(build_dir):
        return True
    with contextlib.suppress(OSError):
        entry.unlink()
    return False


def _pack(step: Step, entry: Path, build_dir: Path) -> None:
    partial = entry.with_name(f"{entry.name}.{uuid.uuid4().hex}")
    try:
        with zipfile.ZipFile(
            partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
        ) as archive:
            for name in step.files:
                archive.write(build_dir / name, name)
        with contextlib.suppress(FileNotFoundError):  # another build has trimmed it away
            partial.replace(entry)
    finally:
        partial.unlink(missing_ok=True)


def _trim(cache: Path) -> None:
    entries = {}
    for path in cache.glob(_ENTRIES):
        with contextlib.suppress(FileNotFoundError):
            entries[path] = path.stat()
    total = 0
    for path in sorted(entries, key=lambda path: entries[path].st_mtime_ns, reverse=True):
        total += entries[path].st_size
        if total > MAX_BYTES:
            path.unlink(missing_ok=True)

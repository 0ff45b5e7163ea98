"""Reads a folder of evoformer's own modules, and holds its manifest to the files' real bytes."""

import contextlib
import hashlib
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Container, Mapping
from pathlib import Path

from evoformer._binary.cubin import read_cubin
from evoformer._binary.ptx import read_ptx
from evoformer._ops import registry
from evoformer.archs.targets import Target
from evoformer.audit import contents
from evoformer.audit.inventory import Binary, Fatbin, Image, OwnModules
from evoformer.audit.reader.limits import Unreadable, within_memory
from evoformer.audit.reader.sources import Memory, Opener
from evoformer.errors import InstallationError
from evoformer.runtime.launcher_file import check_launcher, cpu_mismatch
from evoformer.runtime.manifest import (
    LAUNCHER_NAME,
    MANIFEST_NAME,
    Manifest,
    Module,
    parse_manifest,
)
from evoformer.runtime.version import VERSION

_INSTALLED_AT = "/evoformer/_native"
_NOT_A_FILE = "it is not a regular file"
_SIGNATURE = b'"abi_hash"'  # the first key of a manifest; other programs use the same file name
_SIGNATURE_WITHIN = 4096
# Two releases were called 0.1.0, and their manifests name no version. This is the second's
# `source_hash`. The first had one op alone.
_LAST_OF_0_1_0 = "00b0d5287d38b32f633e1519eb198728f540db55ccc1650c89946f9f390fff0b"
_PLATFORM_TAG = re.compile(rb"^Tag: \S*linux(?:_\d+_\d+|\d*)_(\w+)", re.MULTILINE)


def find_own_folders(files: Mapping[str, Opener]) -> list[str]:
    """Any one sign will do, so that a folder that has lost its manifest is still judged as ours."""
    folders = set()
    for path, opener in files.items():
        folder, name = posixpath.split(path)
        before, installed, _ = path.partition(f"{_INSTALLED_AT}/")
        if installed:
            folders.add(before + _INSTALLED_AT)
        elif name == LAUNCHER_NAME or (name == MANIFEST_NAME and _is_own_manifest(opener)):
            folders.add(folder)
    return sorted(folders)


def _is_own_manifest(opener: Opener) -> bool:
    try:
        with opener() as source:
            return _SIGNATURE in source.head(_SIGNATURE_WITHIN)
    except Unreadable:
        return False  # it is then reported like any other file


class OwnFolder:
    def __init__(self, path: str, files: Mapping[str, Opener], special: Container[str]) -> None:
        self._path, self._files, self._special = path, files, special
        self._damage: dict[str | None, list[str]] = defaultdict(list)
        self._units: dict[str, Fatbin] = defaultdict(list)
        self.files_read: set[str] = set()
        self.unusable: dict[str, str] = {}

    def read(self, package: str) -> Binary:
        manifest = self._read_manifest()
        if manifest:
            for fault in contents.manifest_faults(manifest, self._read_launcher(manifest)):
                self._damage[None].append(f"{MANIFEST_NAME}: {fault}")
            for module in manifest.modules:
                self._read_module(module, _version_of(manifest))
        own = OwnModules(manifest, dict(self._damage))
        return Binary(self._path, package, list(self._units.values()), own=own)

    @within_memory()
    def _bytes(self, name: str) -> bytes:
        path = posixpath.join(self._path, name)
        if path in self._special:
            self.unusable[path] = _NOT_A_FILE
            raise Unreadable(_NOT_A_FILE)
        if path not in self._files:
            raise Unreadable("it is missing")
        self.files_read.add(path)
        with self._files[path]() as source:
            return source.whole()

    def _read_manifest(self) -> Manifest | None:
        try:
            return parse_manifest(Path(MANIFEST_NAME), self._bytes(MANIFEST_NAME))
        except (Unreadable, InstallationError) as fault:
            cause = str(fault).removesuffix(". Reinstall evoformer.")
            self._damage[None].append(f"{MANIFEST_NAME}: {cause.replace(MANIFEST_NAME, 'it')}")
            return None

    def _read_launcher(self, manifest: Manifest) -> bytes | None:
        if not manifest.launcher_hash and not self._path.endswith(_INSTALLED_AT):
            return None  # modules that were built apart, to be merged later
        try:
            image = self._bytes(LAUNCHER_NAME)
            if mismatch := cpu_mismatch(image, self._intended_cpu()):
                raise Unreadable(mismatch)
            check_launcher(image, manifest.launcher_hash)
        except (Unreadable, ValueError) as fault:
            self._damage[None].append(f"{LAUNCHER_NAME}: {fault}")
            return None
        return image

    def _intended_cpu(self) -> str:
        """That of the wheel's tag, since one login node audits wheels for all. Else this one's."""
        site = self._path.removesuffix(_INSTALLED_AT)
        metadata = re.compile(rf"{re.escape(site)}/evoformer-[^/]*\.dist-info/WHEEL")
        for path in filter(metadata.fullmatch, self._files):
            with contextlib.suppress(Unreadable), self._files[path]() as source:
                if tag := _PLATFORM_TAG.search(source.head(_SIGNATURE_WITHIN)):
                    return tag[1].decode()
        return os.uname().machine

    def _read_module(self, module: Module, version: str) -> None:
        if lack := contents.module_fault(module, version == VERSION) or _lack(module, version):
            self._damage[module.target].append(f"{module.target}: {lack}")
        target = Target.from_name(module.target)
        for name, unit in module.units.items():
            try:
                data = self._bytes(unit.file)
                with within_memory():
                    image = read_ptx(data) if target.is_ptx else read_cubin(Memory(data))
                self._units[name].append(image)
                _check_image(image, module, set(unit.kernels))
                if hashlib.sha256(data).hexdigest() != unit.sha256:
                    raise Unreadable("its hash is not the manifest's")
            except Unreadable as fault:
                self._damage[module.target].append(f"{unit.file}: {fault}")


def _version_of(manifest: Manifest) -> str:
    """Empty for a manifest that is held only to what the first release had."""
    return manifest.version or ("0.1.0" if manifest.source_hash == _LAST_OF_0_1_0 else "")


def _lack(module: Module, version: str) -> str | None:
    for unit, kernels in registry.kernels_of_release(version, module.family).items():
        if unit not in module.units:
            return f"it lacks {unit}"
        if absent := sorted(kernels - module.units[unit].kernels.keys()):
            return f"it lacks {', '.join(absent)}"
    return None


def _check_image(image: Image, module: Module, kernels: set[str]) -> None:
    target = Target.from_name(module.target)
    if image.target != target:
        raise Unreadable(f"it holds code for {image.target}, not {target}")
    if missing := sorted(kernels - image.kernels.keys()):
        raise Unreadable(f"it lacks {', '.join(missing)}")
    needed = target.oldest_driver(image.compiler or module.compiler)
    if needed > target.oldest_driver(module.compiler):
        raise Unreadable(f"it needs a driver for CUDA {needed}, newer than the manifest says")

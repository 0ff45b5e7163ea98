"""The manifest: what a native directory holds, with a hash of each file.

docs/releasing.md describes the format.
"""

import hashlib
import json
import os
import stat
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from evoformer.archs.families import FAMILIES
from evoformer.archs.gpus import Version
from evoformer.archs.targets import Target
from evoformer.errors import InstallationError
from evoformer.runtime.launcher_file import LauncherHash, check_launcher, cpu_mismatch
from evoformer.runtime.launcher_file import hash_launcher as hash_launcher

FORMAT = 1
MANIFEST_NAME = "manifest.json"
LAUNCHER_NAME = "libevoformer.so"

_REINSTALL = "Reinstall evoformer."


class NotAFileError(InstallationError):
    """A FIFO, a device or a folder stands where a file should, so nothing can be judged."""


@dataclass(frozen=True)
class Kernel:
    shared_bytes: int  # static plus dynamic
    registers: int  # for PTX, these two are as assembled for its own GPU
    spill_bytes: int


@dataclass(frozen=True)
class Unit:
    file: str  # relative to the manifest
    sha256: str
    kernels: dict[str, Kernel] = field(default_factory=dict)


@dataclass(frozen=True)
class Module:
    target: str
    family: str
    compiler: Version
    units: dict[str, Unit]


@dataclass(frozen=True)
class Manifest:
    directory: Path
    abi_hash: str
    source_hash: str
    launcher_hash: LauncherHash | None  # None where only modules were built
    modules: tuple[Module, ...]
    version: str | None = None  # of the evoformer that built it. 0.1.0 wrote none

    @property
    def launcher(self) -> Path | None:
        return self.directory / LAUNCHER_NAME if self.launcher_hash else None


def native_dir() -> Path:
    """Where this install keeps its manifest, launcher and modules."""
    override = os.environ.get("_EVOFORMER_NATIVE_DIR")
    return Path(override).absolute() if override else packaged_native_dir()


def packaged_native_dir() -> Path:
    return Path(__file__).parents[1] / "_native"


def load_manifest(directory: str | os.PathLike[str]) -> Manifest:
    path = Path(directory) / MANIFEST_NAME
    try:
        return parse_manifest(path, _read_regular(path))
    except FileNotFoundError:
        raise InstallationError(
            f"evoformer has no compiled kernels: {path} is missing. Install a wheel, or in a "
            "source tree run `pip install -e .`."
        ) from None
    except OSError as error:
        raise _unreadable(path, error) from None


def parse_manifest(path: Path, text: bytes) -> Manifest:
    try:
        return _decode(path, json.loads(text))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InstallationError(
            f"{path} is damaged ({type(error).__name__}: {error}). {_REINSTALL}"
        ) from None


def write_manifest(manifest: Manifest) -> None:
    launcher = None
    if hashes := manifest.launcher_hash:
        launcher = {"file": LAUNCHER_NAME, "code_sha256": hashes.code}
        if hashes.loaded:
            launcher["loaded_sha256"] = hashes.loaded
    modules = sorted(manifest.modules, key=lambda module: Target.from_name(module.target))
    document = {
        "format": FORMAT,
        "version": manifest.version,
        "abi_hash": manifest.abi_hash,
        "source_hash": manifest.source_hash,
        "launcher": launcher,
        "modules": [asdict(module) | {"compiler": str(module.compiler)} for module in modules],
    }
    text = json.dumps(document, indent=1, sort_keys=True)
    (manifest.directory / MANIFEST_NAME).write_text(text + "\n")


def read_unit(manifest: Manifest, module: Module, unit_name: str) -> bytes:
    """A unit's cubin or PTX text, checked against its hash."""
    unit = module.units.get(unit_name)
    if unit is None:
        raise InstallationError(
            f"Module {module.target} in {manifest.directory} has no unit {unit_name!r}, so the "
            f"modules and the launcher come from different builds. {_REINSTALL}"
        )
    path = manifest.directory / unit.file
    image = _read(path)
    if hashlib.sha256(image).hexdigest() != unit.sha256:
        raise InstallationError(
            f"{path} is damaged or from another build: its hash is not the manifest's. {_REINSTALL}"
        )
    return image


def verify_launcher(manifest: Manifest) -> Path:
    """The launcher's path, once it is known to be whole: loading a damaged one can crash."""
    path = manifest.launcher
    if path is None:
        raise InstallationError(
            f"{manifest.directory} holds modules but no launcher. Install a complete wheel."
        )
    image = _read(path)
    try:
        if mismatch := cpu_mismatch(image, os.uname().machine):
            raise InstallationError(
                f"{path} cannot be loaded: {mismatch}. Install a wheel made for this CPU type."
            )
        check_launcher(image, manifest.launcher_hash)
    except ValueError as error:
        raise InstallationError(
            f"{path} is damaged or from another build: {error}. {_REINSTALL}"
        ) from None
    return path


def _decode(path: Path, document: dict[str, Any]) -> Manifest:
    if document["format"] != FORMAT:
        raise InstallationError(
            f"{path} has format {document['format']!r}, but this version of evoformer reads "
            f"format {FORMAT}. {_REINSTALL}"
        )
    launcher, hashes = document["launcher"], None
    if launcher:
        hashes = LauncherHash(launcher["code_sha256"], launcher.get("loaded_sha256"))
    if not isinstance(document["abi_hash"], str):
        raise TypeError("abi_hash is not a string")
    if not isinstance(document.get("version"), str | None):
        raise TypeError("version is not a string")
    return Manifest(
        directory=path.parent,
        abi_hash=document["abi_hash"],
        source_hash=document["source_hash"],
        launcher_hash=hashes,
        modules=tuple(map(_decode_module, document["modules"])),
        version=document.get("version"),
    )


def _decode_module(entry: dict[str, Any]) -> Module:
    target = str(Target.from_name(entry["target"]))
    if entry["family"] not in FAMILIES:
        raise ValueError(f"unknown family {entry['family']!r}")
    compiler = Version(*map(int, entry["compiler"].split(".")))
    units = {name: _decode_unit(unit) for name, unit in entry["units"].items()}
    return Module(target, entry["family"], compiler, units)


def _decode_unit(entry: dict[str, Any]) -> Unit:
    file = Path(entry["file"])
    if "\0" in entry["file"] or file.is_absolute() or ".." in file.parts:
        raise ValueError(f"{entry['file']!r} is outside the directory")
    kernels = {name: Kernel(**kernel) for name, kernel in entry["kernels"].items()}
    return Unit(entry["file"], entry["sha256"], kernels)


def _read(path: Path) -> bytes:
    try:
        return _read_regular(path)
    except FileNotFoundError:
        raise InstallationError(f"{path} is missing. {_REINSTALL}") from None
    except OSError as error:
        raise _unreadable(path, error) from None


def _read_regular(path: Path) -> bytes:
    # Opening a FIFO would wait for a writer, and a device may never end.
    if not stat.S_ISREG(path.stat().st_mode):
        raise NotAFileError(f"{path} is not a regular file. Remove it, and reinstall evoformer.")
    return path.read_bytes()


def _unreadable(path: Path, error: OSError) -> InstallationError:
    return InstallationError(
        f"Cannot read {path}: {error.strerror}. Check its permissions, or reinstall evoformer."
    )

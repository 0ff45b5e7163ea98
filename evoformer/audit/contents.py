"""What a manifest must list, whichever version wrote it. Each command that judges one asks here."""

from collections.abc import Iterator

from evoformer._binary.elf import Elf
from evoformer._ops.registry import UNITS, kernel_sets
from evoformer.archs.families import family_of
from evoformer.archs.gpus import GPUS
from evoformer.archs.targets import Target
from evoformer.errors import InstallationError
from evoformer.runtime.manifest import (
    MANIFEST_NAME,
    Manifest,
    Module,
    packaged_native_dir,
    read_unit,
)


def manifest_faults(manifest: Manifest, launcher: bytes | None) -> Iterator[str]:
    """Clauses about what breaks every module. `launcher` has passed its own checks."""
    if not manifest.modules:
        yield "it lists no module"
    if launcher is not None:
        constants = Elf(launcher).section(".rodata").data
        text = manifest.abi_hash.encode(errors="replace")
        if not text or text + b"\0" not in constants:
            yield "its ABI hash is not the launcher's, so they come from different builds"


def module_fault(module: Module, is_this_version: bool) -> str | None:
    """A clause about the module's entry in the manifest."""
    target = Target.from_name(module.target)
    if target.capability < min(GPUS):
        return "no kernels are made for that GPU"
    if module.family != (family := family_of(target).name):
        return f"it is listed under the family {module.family}, not {family}"
    if not module.units:
        return "it has no files"
    required = _required(family, is_this_version)
    absent = sorted(required.keys() - module.units.keys()) or sorted(
        kernel for name in required for kernel in required[name] - module.units[name].kernels.keys()
    )
    return f"it lacks {', '.join(absent)}" if absent else None


def verify_module(manifest: Manifest, module: Module) -> None:
    """Raises unless a module on disk is complete, and each of its files matches its hash."""
    if fault := module_fault(module, manifest.directory == packaged_native_dir()):
        path = manifest.directory / MANIFEST_NAME
        raise InstallationError(
            f"{module.target} in {path} is damaged: {fault}. Reinstall evoformer."
        )
    for name in module.units:
        read_unit(manifest, module, name)


def _required(family: str, is_this_version: bool) -> dict[str, set[str]]:
    """Another version's modules need only what every version since the first has had."""
    built = {unit.name: set(unit.kernels) for unit in UNITS[family]}
    if is_this_version:
        return built
    first = {n: k for s in kernel_sets() for n, k in s.first_release.get(family, {}).items()}
    return {name: built[name] & first[name] for name in built.keys() & first.keys()}

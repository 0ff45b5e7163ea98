"""Joins modules that separate jobs built, or refuses. No compiler runs."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from evoformer._ops.registry import UNITS
from evoformer.archs.families import family_of
from evoformer.archs.targets import Target
from evoformer.build import publish
from evoformer.build.sources import Sources
from evoformer.errors import BuildError, InstallationError
from evoformer.runtime.manifest import Manifest, Module, load_manifest, read_unit
from evoformer.runtime.version import VERSION


def merge(
    folders: Iterable[Path], requested: Iterable[Target], sources: Sources, out: Path
) -> Manifest:
    """Writes the modules of `folders` to `out`. It has no launcher, so it serves every CPU type."""
    modules, files = collect(folders, requested, sources)
    manifest = Manifest(out, sources.abi_hash, sources.source_hash, None, tuple(modules), VERSION)
    publish.publish(manifest, files)
    return manifest


def collect(
    folders: Iterable[Path], requested: Iterable[Target], sources: Sources
) -> tuple[list[Module], dict[str, bytes]]:
    """Exactly the requested modules, and their files by name. Reports every fault at once."""
    modules: dict[Target, Module] = {}
    files, faults = {}, []
    for folder in folders:
        try:
            manifest = load_manifest(folder)
            if manifest.source_hash != sources.source_hash:
                faults.append(
                    f"{folder} comes from other sources: its hash starts with "
                    f"{manifest.source_hash[:12]}, and csrc/'s with {sources.source_hash[:12]}"
                )
            for module in manifest.modules:
                if (target := Target.from_name(module.target)) in modules:
                    faults.append(f"{target} comes twice, the second time in {folder}")
                modules[target] = module
                for name, unit in module.units.items():
                    files[unit.file] = read_unit(manifest, module, name)
        except InstallationError as error:
            faults.append(str(error).partition(". ")[0])  # its cure is for an install
    faults += _mismatches(modules, set(requested))
    if faults:
        lines = [f"  {fault}." for fault in faults]
        cure = "Build each requested target once, from these sources and with one compiler."
        raise BuildError("\n".join(["These modules cannot be merged:", *lines, cure]))
    return [modules[target] for target in sorted(modules)], files


def _mismatches(modules: dict[Target, Module], requested: set[Target]) -> Iterator[str]:
    for target in sorted(requested - modules.keys()):
        yield f"{target} was requested, and is missing"
    for target in sorted(modules.keys() - requested):
        yield f"{target} was not requested"
    if len({module.compiler for module in modules.values()}) > 1:
        each = ", ".join(f"{target} by {modules[target].compiler}" for target in sorted(modules))
        yield f"Different compilers built them: {each}"
    for target, module in sorted(modules.items()):
        expected = {u.name: set(u.kernels) for u in UNITS[family_of(target).name]}
        if {name: set(unit.kernels) for name, unit in module.units.items()} != expected:
            yield f"{target} does not hold the kernels that its ops list"

"""Native directories whose modules hold made-up bytes."""

import hashlib
from pathlib import Path

from evoformer._ops.registry import UNITS
from evoformer.archs.families import family_of
from evoformer.archs.gpus import Version
from evoformer.archs.parser import parse_targets
from evoformer.runtime import manifest
from tests.standin.machine import ABI_HASH, launcher_library


def describe(archs, directory=Path("nowhere"), compiler=(12, 9), launcher_hash=None):
    modules = []
    for target in parse_targets(archs):
        units = {}
        for unit in UNITS[family_of(target).name]:
            file = f"{target}/{unit.name}.bin"
            kernels = dict.fromkeys(unit.kernels, manifest.Kernel(0, 32, 0))
            units[unit.name] = manifest.Unit(
                file, hashlib.sha256(file.encode()).hexdigest(), kernels
            )
        modules.append(
            manifest.Module(str(target), family_of(target).name, Version(*compiler), units)
        )
    return manifest.Manifest(directory, ABI_HASH, "source", launcher_hash, tuple(modules))


def install(archs, directory):
    """Each unit holds its own file name."""
    launcher = launcher_library().read_bytes()
    (directory / manifest.LAUNCHER_NAME).write_bytes(launcher)
    described = describe(archs, directory, launcher_hash=manifest.hash_launcher(launcher))
    for module in described.modules:
        (directory / module.target).mkdir()
        for unit in module.units.values():
            (directory / unit.file).write_text(unit.file)
    manifest.write_manifest(described)
    return described

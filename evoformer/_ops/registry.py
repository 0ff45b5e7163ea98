"""Lists the ops and their kernels. All code outside their folders learns of them here."""

import functools
import importlib
import json
from dataclasses import replace
from pathlib import Path

from evoformer._ops.op import Contents, KernelSet, Op, UnitSource
from evoformer.archs.families import FAMILIES, Family

# Each is a folder beside this file, whose __init__.py defines OP, KERNELS or both.
_NAMES = [
    "attention",
    "multiplication",
    "self_attention",
    "transition",
    "layer_norm",
    "diffusion_transformer",
    "rigid_alignment",
    "atom_sums",
    "basic",
    "tokenwise",
    "fused",
]

# A file for each earlier version, from ci/release/bump. A row is a unit, its families and kernels.
RELEASED = Path(__file__).with_name("released")

_FOLDERS = [importlib.import_module(f"evoformer._ops.{name}") for name in _NAMES]


def ops() -> tuple[Op, ...]:
    return tuple(folder.OP for folder in _FOLDERS if hasattr(folder, "OP"))


def kernel_sets() -> tuple[KernelSet, ...]:
    return tuple(folder.KERNELS for folder in _FOLDERS if hasattr(folder, "KERNELS"))


def _units(family: Family) -> list[UnitSource]:
    features = f"EVO_FEATURES={int(family.features)}"
    units = [
        replace(unit, defines=(f"EVO_UNIT={unit.name}", features, *unit.defines))
        for kernels in kernel_sets()
        for unit in kernels.units(family)
    ]
    names = [unit.name for unit in units]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"Two units are named {min(repeated)}. Start each with its folder's name.")
    return units


# By family: the files of a module.
UNITS = {name: _units(family) for name, family in FAMILIES.items()}


def kernels_of_release(version: str, family: str) -> Contents:
    """What an earlier version's modules hold. Empty for a version that we do not know."""
    rows = _released().get(version, ())
    return {unit: frozenset(kernels) for unit, families, kernels in rows if family in families}


@functools.cache
def _released() -> dict[str, list[tuple[str, list[str], list[str]]]]:
    return {path.stem: json.loads(path.read_bytes()) for path in RELEASED.glob("*.json")}

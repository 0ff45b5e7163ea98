"""Lists the ops. All code outside their folders learns of them here. Free of torch."""

import importlib
from dataclasses import replace

from evoformer._ops.op import Op, UnitSource
from evoformer.archs.families import FAMILIES, Family

# Each is a folder beside this file, whose __init__.py defines OP.
_NAMES = [
    "attention",
    "pair_layers",
]

_OPS = tuple(importlib.import_module(f"evoformer._ops.{name}").OP for name in _NAMES)


def ops() -> tuple[Op, ...]:
    return _OPS


def _units(family: Family) -> list[UnitSource]:
    features = f"EVO_FEATURES={int(family.features)}"
    units = [
        replace(unit, defines=(f"EVO_UNIT={unit.name}", features, *unit.defines))
        for op in _OPS
        for unit in op.units(family)
    ]
    names = [unit.name for unit in units]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise ValueError(f"Two units are named {min(repeated)}. Start each with its op's name.")
    return units


# By family: the files of a module.
UNITS = {name: _units(family) for name, family in FAMILIES.items()}

# The files of this package that decide UNITS.
DEFINING_FILES = ("archs/families.py", "_ops/registry.py", *(f"_ops/{n}/units.py" for n in _NAMES))

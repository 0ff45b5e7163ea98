"""The ctypes mirror agrees with the C header, as the host compiler lays it out."""

import ctypes
import enum
import re
import struct
import subprocess

import pytest

from evoformer.errors import InstallationError
from evoformer.runtime import abi, devices
from evoformer.runtime.manifest import FAMILIES
from tests.standin.compiler import CSRC, compile_cached, including
from tests.standin.driver import A100
from tests.standin.machine import TARGETS, install, launcher_library

HEADER = CSRC / "include" / "evoformer.h"


STRUCTURES = (*abi.STRUCTURES, abi.Fact)


def evaluate_in_c(expressions):
    lines = "".join(f'printf("%ld\\n", (long)({expression}));\n' for expression in expressions)
    source = f"{including(HEADER)}#include <stdio.h>\nint main() {{\n{lines}}}"
    output = subprocess.check_output([compile_cached("evaluate", source)], text=True)
    return dict(zip(expressions, map(int, output.split()), strict=True))


@pytest.mark.parametrize("structure", STRUCTURES, ids=lambda structure: structure.__name__)
def test_sizes_offsets_and_kinds_of_fields(structure):
    name = f"evo_{structure.__name__.lower()}"
    expected = {
        f"sizeof({name})": ctypes.sizeof(structure),
        f"alignof({name})": ctypes.alignment(structure),
    }
    for field, kind in structure._fields_:
        expected[f"offsetof({name}, {field})"] = getattr(structure, field).offset
        expected[f"sizeof({name}::{field})"] = ctypes.sizeof(kind)
        is_float = f"__builtin_classify_type({name}().{field}) == __builtin_classify_type(1.0f)"
        expected[is_float] = kind is ctypes.c_float
    assert evaluate_in_c(list(expected)) == expected


def test_every_structure_is_mirrored():
    declared = re.findall(r"^typedef struct \{.*?^\} evo_(\w+);", HEADER.read_text(), re.M | re.S)
    assert sorted(declared) == sorted(structure.__name__.lower() for structure in STRUCTURES)


def test_every_constant_is_mirrored():
    bodies = re.findall(r"typedef enum \{(.*?)\}", HEADER.read_text(), re.S)
    declared = sorted(set(re.findall(r"EVO_\w+", "".join(bodies))))
    mirrored = {f"EVO_{member.name}": member.value for enum in abi.ENUMS for member in enum}
    assert evaluate_in_c(declared) == mirrored


def test_a_packed_call_is_the_structure():
    values = range(1, len(abi.CALL_FIELDS) + 1)
    assert abi.CALL.pack(*values) == bytes(abi.Call(*values))
    with pytest.raises(struct.error):
        abi.CALL.pack(*values[1:])


def test_the_manifest_names_the_launchers_families():
    assert tuple(family.name.lower() for family in abi.Family) == FAMILIES


def _with_fields(fields):
    changed = type("Problem", (ctypes.Structure,), {"_fields_": fields})
    return tuple(changed if structure is abi.Problem else structure for structure in abi.STRUCTURES)


_FIELDS = abi.Problem._fields_


@pytest.mark.parametrize(
    ("table", "changed", "named"),
    [
        ("STRUCTURES", _with_fields((_FIELDS[1], _FIELDS[0], *_FIELDS[2:])), "evo_problem, batch"),
        ("STRUCTURES", _with_fields((*_FIELDS, ("gate", abi.Strides))), "evo_problem, gate"),
        ("STRUCTURES", _with_fields(_FIELDS[:-1]), "evo_problem, dbias"),
        ("ENUMS", (*abi.ENUMS, enum.IntEnum("Type", {"F16": 9})), "EVO_F16"),
    ],
    ids=["moved field", "new field", "lost field", "other constant"],
)
def test_a_launcher_that_python_would_misread_is_refused(boot, monkeypatch, table, changed, named):
    driver = boot([A100]).driver
    monkeypatch.setattr(abi, table, changed)
    with pytest.raises(InstallationError, match=f"{named}.*pip install -e"):
        devices.device(0)
    assert not driver.calls


def test_a_launcher_too_old_to_describe_itself_is_refused(boot):
    machine = boot([A100])
    old = launcher_library().read_bytes().replace(b"evo_abi_facts", b"evo_abi_other")
    install(machine.directory, TARGETS, old)
    with pytest.raises(InstallationError, match="another version"):
        devices.device(0)

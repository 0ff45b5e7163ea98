"""The ctypes mirrors agree with the C++ headers, as the host compiler lays them out."""

import ctypes
import enum
import re
import subprocess

import pytest

from evoformer._ops.attention.abi import Problem
from evoformer._ops.registry import kernel_sets
from evoformer.archs.families import Feature
from evoformer.errors import InstallationError
from evoformer.runtime import abi, devices
from tests.ops.attention.problems import problem
from tests.standin.compiler import CSRC, compile_cached, including
from tests.standin.driver import A100
from tests.standin.machine import TARGETS, install, launcher_library

HEADER = CSRC / "include" / "evoformer.h"

STRUCTURES = {f"evo_{kind.__name__.lower()}": kind for kind in (*abi.STRUCTURES, abi.Fact)}
PROBLEMS = {f"evo::{p.step}::Problem": p for kernels in kernel_sets() for p in kernels.problems}


def evaluate_in_c(expressions):
    headers = including(HEADER, *sorted(CSRC.glob("ops/*/host/*problem.h")))
    lines = "".join(f'printf("%ld\\n", (long)({expression}));\n' for expression in expressions)
    source = f"{headers}#include <stdio.h>\nint main() {{\n{lines}}}"
    program = compile_cached("evaluate", source, [f"-I{CSRC}"])
    output = subprocess.check_output([program], text=True)
    return dict(zip(expressions, map(int, output.split()), strict=True))


@pytest.mark.parametrize("name", STRUCTURES | PROBLEMS)
def test_sizes_offsets_and_kinds_of_fields(name):
    structure = (STRUCTURES | PROBLEMS)[name]
    expected = {
        f"sizeof({name})": ctypes.sizeof(structure),
        f"alignof({name})": ctypes.alignment(structure),
    }
    for field, kind in structure._fields_:
        expected[f"offsetof({name}, {field})"] = getattr(structure, field).offset
        expected[f"sizeof({name}::{field})"] = ctypes.sizeof(kind)
        is_float = f"__builtin_classify_type({name}().{field}) == __builtin_classify_type(1.0f)"
        expected[is_float] = kind in (ctypes.c_float, ctypes.c_double)
    assert evaluate_in_c(list(expected)) == expected


def test_every_entry_point_is_in_the_registry():
    """Otherwise the build would not look for it in the launcher."""
    sources = "".join(path.read_text() for path in CSRC.glob("ops/**/*.cpp"))
    defined = re.findall(r"^EVO_DEFINE_STEP\((\w+)\)", sources, re.M)
    assert sorted(defined) == sorted(problem.step for problem in PROBLEMS.values())


def test_every_structure_is_mirrored():
    declared = re.findall(r"^typedef struct \{.*?^\} (\w+);", HEADER.read_text(), re.M | re.S)
    assert sorted(declared) == sorted(STRUCTURES)


def test_every_constant_is_mirrored():
    bodies = re.findall(r"enum \{(.*?)\}", HEADER.read_text(), re.S)
    declared = sorted(set(re.findall(r"EVO_\w+", "".join(bodies))))
    kinds = set(abi.ENUMS) - {Feature}
    assert evaluate_in_c(declared) == {f"EVO_{m.name}": m.value for kind in kinds for m in kind}
    features = re.findall(r"^  k\w+ = 1 <<", (CSRC / "common/features.h").read_text(), re.M)
    assert len(features) == len(Feature)


def test_a_call_that_lacks_an_operand_never_reaches_the_launcher(boot):
    driver = boot([A100]).driver
    with pytest.raises(AssertionError):
        devices.device(0).link([(problem(), [(0, 0)] * len(Problem.operands))], 1)
    assert not driver.launches


def _problem_with(**changes):
    members = {name: getattr(Problem, name) for name in ("step", "operands", "enums", "_fields_")}
    return type("Problem", (abi.StepProblem,), members | changes)()


_FIELDS = Problem._fields_


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"_fields_": (_FIELDS[1], _FIELDS[0], *_FIELDS[2:])}, "Problem, batch"),
        ({"_fields_": (*_FIELDS, ("gate", ctypes.c_int64))}, "Problem, gate"),
        ({"_fields_": _FIELDS[:-1]}, "Problem, dbias"),
        ({"operands": Problem.operands[::-1]}, r"Operands\(dmask, dbias"),
        ({"enums": (enum.IntEnum("Flag", {"BIAS_PER_ROW": 64}),)}, "EVO_BIAS_PER_ROW"),
        ({"step": "later"}, "no evo_facts_later"),
    ],
    ids=["moved field", "new field", "lost field", "moved operand", "other constant", "new step"],
)
def test_a_step_that_the_launcher_would_misread_is_refused(boot, changes, named):
    driver = boot([A100]).driver
    with pytest.raises(InstallationError, match=f"{named}.*pip install -e"):
        devices.device(0).prepare(_problem_with(**changes))
    assert not driver.modules


@pytest.mark.parametrize("name", ["F16", "TMA"])
def test_a_launcher_that_python_would_misread_is_refused(boot, monkeypatch, name):
    driver = boot([A100]).driver
    monkeypatch.setattr(abi, "ENUMS", (*abi.ENUMS, enum.IntEnum("Changed", {name: 9})))
    with pytest.raises(InstallationError, match=f"EVO_{name}.*pip install -e"):
        devices.device(0)
    assert not driver.calls


def test_a_launcher_too_old_to_describe_itself_is_refused(boot):
    machine = boot([A100])
    old = launcher_library().read_bytes().replace(b"evo_abi_facts", b"evo_abi_other")
    install(machine.directory, TARGETS, old)
    with pytest.raises(InstallationError, match="another version"):
        devices.device(0)

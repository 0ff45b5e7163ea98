"""The sweep vouches only for the units and flags that it reaches, so it must reach them all."""

import ctypes
import functools
import itertools
import re
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from evoformer._ops import kernels
from evoformer.build.families import UNITS
from evoformer.runtime import abi, devices
from evoformer.runtime.abi import Flag, Type
from tests.ops import sweep
from tests.standin.compiler import CSRC, compile_cached, including
from tests.standin.problems import problem

# The sweep is drawn once for the whole file.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("sweep")]

_PLAN_HEADER = (CSRC / "launcher/plan.h").read_text()
FLAGS = re.findall(r"bool (\w+);", _PLAN_HEADER.split("struct PlanFlags")[1].split("};")[0])

_PROBE = f"""
static_assert(sizeof(evo::PlanFlags) == {len(FLAGS)}, "a flag was missed");
extern "C" int probe(int family, const evo_problem* asked, evo_plan* out, evo::PlanFlags* flags) {{
  evo::Plan plan;
  evo_error error;
  EVO_TRY(evo::make_plan(evo::Family(family), *asked, &plan, &error));
  plan.variant.write_name(out->unit);
  *flags = plan;
  return EVO_OK;
}}
"""


@functools.cache
def _probe():
    sources = including(*sorted((CSRC / "launcher").glob("*.cpp")))
    flags = ["-shared", f"-I{CSRC}", '-DEVO_ABI_HASH=""']
    return ctypes.CDLL(str(compile_cached("planner.so", sources + _PROBE, flags))).probe


def planned(family, asked):
    """The unit and the names of its flags, or None if the planner refuses."""
    plan, flags = abi.Plan(), (ctypes.c_bool * len(FLAGS))()
    if _probe()(abi.Family[family.upper()], ctypes.byref(asked), ctypes.byref(plan), flags):
        return None
    return plan.unit.decode(), *itertools.compress(FLAGS, flags)


@functools.cache
def every_kind_of_problem():
    """Owes nothing to the sweep: all flags and types, with sizes on both sides of each limit."""
    floats = Type.ABSENT, Type.F16, Type.BF16, Type.F32
    problems = []
    for rows, heads, width in itertools.product((1, 2, 3, 30, 3000), (1, 300), (8, 24, 40, 72)):
        sized = problem(rows, heads, width=width)
        for axes in itertools.product(floats[1:], floats, floats, range(2 * max(Flag))):
            if rows == 1 and axes[-1] & Flag.BIAS_PER_ROW:
                continue  # the front end counts that as shared
            made = abi.Problem.from_buffer_copy(sized)
            made.type, made.bias_type, made.dbias_type, made.flags = axes
            problems.append(made)
    return problems


@functools.cache
def swept_problems():
    """Each call of the sweep, with what the front end asks of the launcher for it."""
    asked = []

    def prepare(made):
        return SimpleNamespace(workspace_bytes=0, run=lambda *_: asked.append((call, made)))

    place = 0, 0, kernels.allocator(torch.device("cpu"))
    with (
        mock.patch.multiple(kernels, locate=lambda tensor: place, _plans={}),
        mock.patch.object(devices, "device", lambda ordinal: SimpleNamespace(prepare=prepare)),
    ):
        for call in sweep.calls():
            call.run(call.laid_out(call.case()))
    return asked


@pytest.mark.parametrize("family", UNITS)
def test_the_sweep_reaches_every_unit_with_every_combination_of_flags(family):
    possible = {planned(family, made) for made in every_kind_of_problem()} - {None}
    assert {unit for unit, *_ in possible} == {unit.name for unit in UNITS[family]} - {"staging"}
    assert {planned(family, made) for _, made in swept_problems()} == possible


@pytest.mark.parametrize("family", UNITS)
def test_every_unit_meets_every_kind_of_mask_and_size_of_logits(family):
    met = {
        (planned(family, made)[0], value)
        for call, made in swept_problems()
        for value in (call.mask, call.logits)
    }
    units = {unit for unit, _ in met}
    assert met == set(itertools.product(units, (*sweep.MASKS, *sweep.LOGITS)))


def test_staging_meets_every_pair_of_types():
    met = {(made.bias_type, made.mask_type) for _, made in swept_problems()}
    assert met == set(itertools.product(set(Type) - {Type.BOOL, Type.LENGTHS}, Type))


def test_hoppers_units_never_get_a_bias_for_each_row():
    possible = {planned("sm90", made) for made in every_kind_of_problem()} - {None}
    assert [plan for plan in possible if plan[0].endswith("_tma") and "per_row" in plan] == []

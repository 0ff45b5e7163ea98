"""The sweep vouches only for the units and flags that it reaches, so it must reach them all."""

import ctypes
import functools
import itertools
import re

import pytest

from evoformer._ops.attention.abi import AttentionFlag, Problem
from evoformer._ops.attention.units import units_of
from evoformer.archs.families import FAMILIES
from evoformer.runtime import abi
from evoformer.runtime.abi import Type
from tests.ops.attention import sweep
from tests.ops.attention.problems import problem
from tests.standin.compiler import CSRC, compile_cached, including
from tests.standin.notes import Notes

pytestmark = pytest.mark.slow

_PLAN_HEADER = (CSRC / "ops/attention/host/plan.h").read_text()
FLAGS = re.findall(r"bool (\w+);", _PLAN_HEADER.split("struct PlanFlags")[1].split("};")[0])

_PROBE = f"""
using namespace evo::attention;
static_assert(sizeof(PlanFlags) == {len(FLAGS)}, "a flag was missed");
extern "C" int probe(unsigned features, const Problem* asked, evo_plan* out, PlanFlags* flags) {{
  Plan plan{{}};
  evo_error error;
  evo::Planner planner({{features}}, *out, &error);
  EVO_TRY(make_plan(*asked, planner, &plan));
  *flags = plan;
  return EVO_OK;
}}
"""


@functools.cache
def _probe():
    source = including("ops/attention/host/plan.cpp") + _PROBE
    return ctypes.CDLL(str(compile_cached("planner.so", source, ["-shared", f"-I{CSRC}"]))).probe


def planned(family, asked):
    """The unit and the names of its flags, or None if the planner refuses."""
    plan, flags = abi.Plan(), (ctypes.c_bool * len(FLAGS))()
    if _probe()(int(FAMILIES[family].features), ctypes.byref(asked), ctypes.byref(plan), flags):
        return None
    unit = next(kernel.unit for kernel in plan.kernels if kernel.unit not in (b"", b"staging"))
    return unit.decode(), *itertools.compress(FLAGS, flags)


@functools.cache
def every_kind_of_problem():
    """Owes nothing to the sweep: all flags and types, with sizes on both sides of each limit."""
    floats = Type.ABSENT, Type.F16, Type.BF16, Type.F32
    problems = []
    for rows, heads, width in itertools.product((1, 2, 3, 30, 3000), (1, 300), (8, 24, 40, 72)):
        sized = problem(rows, heads, width=width)
        for axes in itertools.product(floats[1:], floats, floats, range(2 * max(AttentionFlag))):
            if rows == 1 and axes[-1] & AttentionFlag.BIAS_PER_ROW:
                continue  # the front end counts that as shared
            made = Problem.from_buffer_copy(sized)
            made.type, made.bias_type, made.dbias_type, made.flags = axes
            problems.append(made)
    return problems


@functools.cache
def swept_problems():
    """Each call of the sweep, with what the front end asks of the launcher for it."""
    asked = []

    with Notes().active() as gpu:
        for call in sweep.calls():
            call.run(call.laid_out(call.case()))
            asked += [(call, s.problem) for s in gpu.steps if s.problem.step == "attention"]
            gpu.steps.clear()
    return asked


@pytest.mark.parametrize("family", FAMILIES)
def test_the_sweep_reaches_every_unit_with_every_combination_of_flags(family):
    possible = {planned(family, made) for made in every_kind_of_problem()} - {None}
    built = {unit.name for unit in units_of(FAMILIES[family])}
    assert {unit for unit, *_ in possible} == built - {"staging"}
    assert {planned(family, made) for _, made in swept_problems()} == possible


@pytest.mark.parametrize("family", FAMILIES)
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
    assert met == set(itertools.product(set(Type) - {Type.BOOL, Type.I32}, Type))


def test_hoppers_units_never_get_a_bias_for_each_row():
    possible = {planned("sm90", made) for made in every_kind_of_problem()} - {None}
    assert [plan for plan in possible if plan[0].endswith("_tma") and "per_row" in plan] == []

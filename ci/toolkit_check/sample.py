"""Chooses what to compile with one NVRTC, since all of it with each would take too long."""

from collections.abc import Iterable
from dataclasses import replace

from evoformer._ops.op import UnitSource
from evoformer._ops.registry import UNITS
from evoformer.archs.gpus import GPUS
from evoformer.archs.targets import Target
from evoformer.build.plan import ModulePlan, make_plan
from evoformer.build.toolchain import DeviceCompiler
from evoformer.errors import BuildError


def full_plan(
    targets: Iterable[Target], sources: Iterable[str], device: DeviceCompiler
) -> list[ModulePlan]:
    """Each of `targets` that this compiler has, and more until every .cu file is reached."""
    plan = make_plan((target for target in targets if target.capability in device.gpus), device)
    reached = {unit.source for module in plan for unit in module.units}
    taken = {module.target.capability for module in plan}
    # CUDA 13 has no GPU of the oldest families, so a later GPU stands in.
    spare = iter(sorted(gpu for gpu in device.gpus & GPUS.keys() - taken if gpu > min(taken)))
    for source in sorted({name for name in sources if name.endswith(".cu")} - reached):
        family, unit = _first_unit(source)
        plan.append(ModulePlan(Target(False, next(spare)), family, (unit,)))
    return plan


def sample(plan: list[ModulePlan], each_width: bool) -> list[ModulePlan]:
    """A few units that have between them every trait of the whole plan."""
    traits = {
        (module.arch, unit): _traits(module, unit, each_width)
        for module in plan
        for unit in module.units
    }
    missing = set().union(*traits.values())
    chosen = set()
    while missing:
        best = max(traits, key=lambda candidate: len(traits[candidate] & missing))
        chosen.add(best)
        missing -= traits[best]
    return [
        replace(module, units=tuple(unit for unit in module.units if (module.arch, unit) in chosen))
        for module in plan
    ]


def _traits(module: ModulePlan, unit: UnitSource, each_width: bool) -> set[tuple[object, ...]]:
    """What picks a source's code: the target, the width, and the other defines together."""
    defines = dict(define.partition("=")[::2] for define in unit.defines)
    for name in "EVO_UNIT", "EVO_FEATURES":
        defines.pop(name, None)
    width = defines.pop("EVO_WIDTH", None) or defines.pop("EVO_CHANNELS", None)
    # NVRTC holds a second, newer optimiser for Blackwell and later.
    code = (unit.source, module.arch.capability.major >= 10)
    traits: set[tuple[object, ...]] = {(code, frozenset(defines.items()))}
    if each_width:
        traits.add((code, width))
    # Only float16 has tensor-core code of its own in every family.
    return traits | {(code, module.arch)} if defines.get("EVO_TYPE", "f16") == "f16" else traits


def _first_unit(source: str) -> tuple[str, UnitSource]:
    for family, units in UNITS.items():
        for unit in units:
            if unit.source == source:
                return family, unit
    raise BuildError(
        f"No unit compiles csrc/{source}. List it in its folder's KERNELS, or delete it."
    )

"""Turns requested targets into modules to build, or refuses before anything is compiled."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from evoformer._ops.op import UnitSource
from evoformer._ops.registry import UNITS
from evoformer.archs.families import family_of
from evoformer.archs.gpus import GPUS, OTHER_NUMBER, Version
from evoformer.archs.parser import format_targets
from evoformer.archs.targets import FIRST_CUDA_WITH_FAMILIES, Target
from evoformer.build.toolchain import DeviceCompiler
from evoformer.errors import BuildError

_LAST_CUDA_12 = Version(12, 9)
_FORWARD_PTX = Target(True, Version(8, 0))


@dataclass(frozen=True)
class ModulePlan:
    target: Target
    family: str
    units: tuple[UnitSource, ...]

    @property
    def arch(self) -> Target:
        """What NVRTC compiles for. PTX is assembled too, which proves that a driver can."""
        return replace(self.target, is_ptx=False)


def make_plan(requested: Iterable[Target], compiler: DeviceCompiler) -> list[ModulePlan]:
    targets = sorted({_as_numbered_by(compiler, target) for target in requested})
    obstacles = {target: why for target in targets if (why := _obstacle(target, compiler))}
    if obstacles:
        raise BuildError(_refusal(targets, obstacles, compiler))
    families = {target: family_of(target).name for target in targets}
    return [ModulePlan(target, name, tuple(UNITS[name])) for target, name in families.items()]


def _as_numbered_by(compiler: DeviceCompiler, target: Target) -> Target:
    other = OTHER_NUMBER.get(target.capability)
    if other and other in compiler.gpus and target.capability not in compiler.gpus:
        return replace(target, capability=other)
    return target


def _obstacle(target: Target, compiler: DeviceCompiler) -> str | None:
    gpu = target.capability
    if gpu < min(GPUS):
        return f"is too old: evoformer's kernels start at {min(GPUS)}"
    if gpu not in GPUS:
        return "is newer than any GPU that this version of evoformer knows"
    if gpu < min(compiler.gpus):
        return f"was dropped in CUDA 13; the last compiler that has it is CUDA {_LAST_CUDA_12}"
    if target.suffix == "f" and compiler.version < FIRST_CUDA_WITH_FAMILIES:
        return f"needs CUDA {max(FIRST_CUDA_WITH_FAMILIES, GPUS[gpu].first_cuda)} or later"
    if gpu not in compiler.gpus:
        first = GPUS[gpu].first_cuda
        return f"needs CUDA {first}" + (" or later" if compiler.version < first else " to 12.9")
    return None


def _refusal(targets: list[Target], obstacles: dict[Target, str], compiler: DeviceCompiler) -> str:
    lines = [f"Cannot build every requested GPU with NVRTC {compiler.version}:"]
    for target, why in obstacles.items():
        gpu = target.capability
        names = f"{target}; {GPUS[gpu].examples}" if gpu in GPUS else str(target)
        lines.append(f"  {gpu} ({names}) {why}.")
    if any(target.capability in GPUS for target in obstacles):
        lines.append(
            "To use another compiler, point EVOFORMER_CUDA_HOME at its toolkit. CUDA 12.9 reaches "
            "from Maxwell to Blackwell."
        )

    buildable = {target for target in targets if target not in obstacles}
    lost = sorted({t.capability for t in obstacles if not _FORWARD_PTX.loads_on(t.capability)})
    if not buildable or any(_FORWARD_PTX.loads_on(target.capability) for target in obstacles):
        buildable.add(_FORWARD_PTX)
    cost = f"leaves out {', '.join(map(str, lost))}" if lost else "reaches the rest through PTX"
    lines.append(f"This list would work, and {cost}: EVOFORMER_ARCHS='{format_targets(buildable)}'")
    return "\n".join(lines)

"""Chooses the module for a GPU: a pure function of the manifest, the GPU and the driver."""

from collections.abc import Mapping
from dataclasses import dataclass

from evoformer.archs.drivers import driver_mismatch
from evoformer.archs.families import FAMILIES
from evoformer.archs.gpus import GPUS, Version, is_newer_than_known
from evoformer.archs.parser import format_targets, parse_targets
from evoformer.archs.targets import Target
from evoformer.runtime.manifest import Manifest, Module


@dataclass(frozen=True)
class Selection:
    capability: Version
    module: Module | None
    passed_over: dict[str, str]  # target -> why it lost
    cure: str | None  # set when there is no module
    caveat: str | None = None  # what the choice does not promise

    def explain(self) -> str:
        if self.module:
            head = f"A GPU of compute capability {self.capability} loads {self.module.target}."
        else:
            head = f"evoformer has no module for a GPU of compute capability {self.capability}."
        reasons = [f"  {target} {reason}" for target, reason in self.passed_over.items()]
        return "\n".join([head, *reasons, *([self.cure] if self.cure else [])])


def select(
    manifest: Manifest,
    capability: tuple[int, int],
    driver: tuple[int, int] | None = None,
    forced: str | None = None,
    refused: Mapping[str, str] | None = None,
    *,
    is_visible: bool = False,
) -> Selection:
    """`driver` is the newest CUDA that the driver supports, or None to assume a recent one.

    `forced` is the value of EVOFORMER_TARGET. It narrows the choice and never widens it.
    `refused` holds the driver's words for each target that it has turned down.
    `is_visible` says that the driver shows the GPU, which outweighs our table of drivers.
    """
    gpu = Version(*capability)
    cuda = Version(*driver) if driver else None
    forced = (forced or "").strip().lower()
    mismatch = None if is_visible else driver_mismatch(gpu, cuda)

    obstacles = {module.target: _obstacle(module, gpu, cuda) for module in manifest.modules}
    for target, words in (refused or {}).items():
        obstacles[target] = f"was refused by the driver ({words})"
    if mismatch:
        otherwise = f"would load, but {mismatch.cause}"
        obstacles = {target: obstacle or otherwise for target, obstacle in obstacles.items()}
    allowed = [module for module in manifest.modules if forced in ("", module.target)]
    usable = [module for module in allowed if not obstacles[module.target]]
    usable.sort(key=lambda module: _preference(module, gpu), reverse=True)
    chosen = usable[0] if usable else None

    if forced:
        otherwise = f"is ruled out by EVOFORMER_TARGET={forced}"
    else:
        otherwise = f"would load, but {chosen.target} fits better" if chosen else ""
    passed_over = {
        target: obstacle or otherwise
        for target, obstacle in obstacles.items()
        if not chosen or target != chosen.target
    }
    if chosen:
        return Selection(gpu, chosen, passed_over, None, _caveat(gpu, *usable))
    loadable = [target for target, obstacle in obstacles.items() if not obstacle]
    cure = _cure(manifest, gpu, cuda, forced, loadable)
    if mismatch and gpu >= min(GPUS):
        cure = f"{mismatch.cause[0].upper()}{mismatch.cause[1:]}. {mismatch.cure}"
    return Selection(gpu, None, passed_over, cure)


def _obstacle(module: Module, gpu: Version, driver: Version | None) -> str | None:
    target = Target.from_name(module.target)
    if reason := target.why_not_on(gpu):
        return reason
    needed = target.oldest_driver(module.compiler)
    if driver and driver < needed:
        return f"needs a driver for CUDA {needed} or later, and this one is for CUDA {driver}"
    return None


def _preference(module: Module, gpu: Version) -> tuple[int, bool, bool, Version, int]:
    # The family comes first: PTX that uses a GPU's own tensor-core instructions beats machine
    # code that uses an older GPU's.
    target = Target.from_name(module.target)
    specificity = ("", "f", "a").index(target.suffix)
    family = list(FAMILIES).index(module.family)
    return family, not target.is_ptx, target.is_promised_on(gpu), target.capability, specificity


def _caveat(gpu: Version, chosen: Module, *spares: Module) -> str | None:
    if is_newer_than_known(gpu):
        return (
            f"{gpu} is newer than any GPU that this version knows. It is judged by the load rules "
            "alone, and may need a later driver than the one shown."
        )
    if Target.from_name(chosen.target).is_promised_on(gpu):
        return None
    then = f"{spares[0].target} is tried next" if spares else "no other module fits"
    return (
        f"NVIDIA does not promise that {chosen.target} loads on {gpu}, since one of the two is a "
        f"Jetson. If the driver refuses it, {then}. To be sure, build with {gpu} in "
        "EVOFORMER_ARCHS."
    )


def _cure(
    manifest: Manifest, gpu: Version, driver: Version | None, forced: str, loadable: list[str]
) -> str:
    held = {module.target: Target.from_name(module.target) for module in manifest.modules}
    if forced and loadable:
        fault = "cannot be loaded here" if forced in held else "is not in this install"
        return (
            f"EVOFORMER_TARGET={forced} {fault}. Unset it, or set it to one of: "
            f"{', '.join(loadable)}."
        )
    if forced:
        return f"Unset EVOFORMER_TARGET. {_cure(manifest, gpu, driver, '', loadable)}"
    if gpu < min(GPUS):
        return f"GPUs before {min(GPUS)} are not supported. Use a newer one."

    needs = [
        held[module.target].oldest_driver(module.compiler)
        for module in manifest.modules
        if held[module.target].loads_on(gpu)
    ]
    # A GPU newer than this package can only be reached through PTX.
    addition = parse_targets(str(gpu) if gpu in GPUS else "compute_80")
    rebuild = f"EVOFORMER_ARCHS='{format_targets([*held.values(), *addition])}'"
    if not needs:
        return f"Rebuild evoformer with this GPU in the list: {rebuild}."
    update = f"Update the NVIDIA driver to one for CUDA {min(needs)} or later"
    if driver and gpu in GPUS and driver >= max(GPUS[gpu].first_cuda, Version(12, 0)):
        return f"{update}, or rebuild evoformer under CUDA {driver.major}.x with {rebuild}."
    return f"{update}."

"""Findings about one file."""

from collections import defaultdict
from collections.abc import Iterator

from evoformer.archs.targets import Target
from evoformer.audit import coverage
from evoformer.audit.coverage import Code
from evoformer.audit.inventory import Binary, kernels_of
from evoformer.audit.packages import FileCoverage
from evoformer.audit.policy import Demand, Finding, Severity, counted, listed
from evoformer.audit.rules import kernels


def check_file(file: FileCoverage, demand: Demand) -> Iterator[Finding]:
    binary = file.binary
    if binary.own:
        yield from _damaged(file, demand)
    elif not file.gpus:
        message = "nvcc compiled it, but every slice is empty. It may define no kernel."
        yield Finding(Severity.NOTE, "no-kernels", binary.path, message)
    else:
        yield from _undecoded(file, demand)
        yield from _unregistered(binary, demand)
        yield from _empty_slices(file, demand)
        yield from kernels.check_missing(file, demand)
    yield from kernels.check_near_empty(file, demand)


def _damaged(file: FileCoverage, demand: Demand) -> Iterator[Finding]:
    assert file.binary.own
    for target, faults in file.binary.own.damage.items():
        gpus = tuple(
            gpu
            for gpu in demand.having(Code.NONE, file.judged)
            if target is None or Target.from_name(target).loads_on(gpu)
        )
        for fault in faults:
            message = f"{fault}. Reinstall or rebuild evoformer."
            yield Finding(Severity.ERROR, "damaged", file.binary.path, message, gpus)


def _undecoded(file: FileCoverage, demand: Demand) -> Iterator[Finding]:
    binary = file.binary
    images = binary.images
    targets = defaultdict(set)
    for image in images:
        if image.fault:
            targets[image.fault].add(image.target)
        elif demand.driver and not image.compiler:
            targets["it does not say which driver it needs"].add(image.target)
    reasons = [f"{listed(sorted(these))}: {fault}" for fault, these in targets.items()]
    if not reasons and not binary.faults:
        return
    message = f"{listed([*binary.faults, *reasons], limit=3, separator='; ')}."
    if gpus := demand.having(Code.UNKNOWN, file.judged):
        message += f" So whether it has code for {listed(gpus)} is unknown."
    # Libraries that are sound carry LTO IR beside their machine code.
    is_routine = not binary.faults and all(i.is_intermediate for i in images if i.fault)
    severity = Severity.ERROR if gpus else Severity.NOTE if is_routine else Severity.WARNING
    yield Finding(severity, "unknown", binary.path, message, gpus)


def _unregistered(binary: Binary, demand: Demand) -> Iterator[Finding]:
    """It concerns only the GPUs that load a slice with such a kernel."""
    if not binary.unregistered:
        return
    gpus, targets = set(), set()
    for fatbin in binary.fatbins:
        faulty = [image for image in fatbin if not binary.unregistered.isdisjoint(image.kernels)]
        targets |= {image.target for image in faulty}
        loaded = coverage.loaded_by(fatbin, demand.required, demand.driver)
        for gpu, images in zip(demand.required, loaded, strict=True):
            if any(image in faulty for image in images):
                gpus.add(gpu)
    names = tuple(sorted(binary.unregistered))
    message = (
        f"the host code never registers {counted(len(names), 'kernel')} in its slices for "
        f"{listed(sorted(targets))}, so they cannot be launched: nvcc registers only the kernels "
        "of the last -gencode. Rebuild it so that __CUDA_ARCH__ does not decide which kernels "
        "exist."
    )
    severity = Severity.ERROR if gpus or not demand.required else Severity.NOTE
    yield Finding(severity, "unregistered", binary.path, message, tuple(sorted(gpus)), names)


def _empty_slices(file: FileCoverage, demand: Demand) -> Iterator[Finding]:
    lacking = demand.having(Code.NONE, file.judged)
    if gpus := tuple(gpu for gpu in lacking if file.gpus[gpu].has_empty_slice):
        names = tuple(sorted(kernels_of(file.binary.fatbins)))
        message = (
            f"it has {counted(len(names), 'kernel')} for other GPUs, but only empty slices for "
            f"{listed(gpus)}. They were compiled out, usually by a test of __CUDA_ARCH__. Rebuild "
            "it from a version that chooses its kernels at run time."
        )
        yield Finding(Severity.ERROR, "empty-slice", file.binary.path, message, gpus, names)

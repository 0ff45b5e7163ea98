"""The rules: which facts about device code are errors, which are warnings and which are notes."""

import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from evoformer.archs.drivers import driver_mismatch
from evoformer.archs.gpus import Version
from evoformer.archs.targets import Target
from evoformer.audit import coverage
from evoformer.audit.coverage import Code, Coverage
from evoformer.audit.inventory import Binary, Inventory, kernels_of

# Padding makes the smallest kernel 256 bytes, and one that prints a refusal about twice that.
_NEAR_EMPTY_BYTES = 512
_NEAR_EMPTY_RATIO = 4


class Severity(enum.IntEnum):
    NOTE = 0
    WARNING = 1
    ERROR = 2


@dataclass(frozen=True)
class Finding:
    severity: Severity
    rule: str
    path: str
    message: str
    gpus: tuple[Version, ...] = ()  # none where it is not about certain GPUs
    kernels: tuple[str, ...] = ()  # mangled


class Demand(NamedTuple):
    required: tuple[Version, ...] = ()
    driver: Version | None = None


@dataclass(frozen=True)
class FileCoverage:
    binary: Binary
    gpus: dict[Version, Coverage]  # empty where it has no kernels at all


@dataclass(frozen=True)
class PackageCoverage:
    path: str
    files: list[FileCoverage]
    gpus: dict[Version, Coverage]


def check_paths(inventory: Inventory, has_any_code: bool, demand: Demand) -> Iterator[Finding]:
    for path, fault in inventory.unusable.items():
        message = f"{fault}. Check the path, or copy or download the file again."
        yield Finding(Severity.ERROR, "unusable", path, message)
    for path, reason in inventory.skipped_links.items():
        yield Finding(Severity.NOTE, "link", path, f"this link was not followed: {reason}.")
    if demand.required:
        # Among libraries that do hold kernels, one that has none is usually meant to be so.
        severity = Severity.WARNING if has_any_code else Severity.ERROR
        message = (
            "no kernel was found in it. Check that it is a CUDA build, and that no test of "
            "__CUDA_ARCH__ has compiled its kernels out. (Code that a library hides in its data "
            "and loads itself is not seen.)"
        )
        for path in inventory.without_code:
            yield Finding(severity, "no-device-code", path, message, demand.required)


def check_package(package: PackageCoverage, demand: Demand) -> Iterator[Finding]:
    """A package is judged as a whole, since many ship one library for each CUDA version."""
    findings = [finding for file in package.files for finding in _check_file(file, demand)]
    for gpu in _having(package.gpus, Code.NONE, demand):
        if mismatch := driver_mismatch(gpu, demand.driver):
            message = f"none of its code can be loaded: {mismatch.cause}. {mismatch.cure}"
            findings.append(Finding(Severity.ERROR, "no-code", package.path, message, (gpu,)))
    yield from findings
    explained = {gpu for f in findings if f.severity is Severity.ERROR for gpu in f.gpus}
    if gpus := tuple(g for g in _having(package.gpus, Code.NONE, demand) if g not in explained):
        message = _no_code(package, gpus, demand)
        yield Finding(Severity.ERROR, "no-code", package.path, message, gpus)
    if gpus := _having(package.gpus, Code.PTX, demand):
        driver = coverage.combine([package.gpus[gpu] for gpu in gpus]).driver
        message = (
            f"{_listed(gpus)} would need PTX to be compiled, by a driver for CUDA {driver} or "
            f"later. To avoid that, add {_listed(gpus)} to the build."
        )
        yield Finding(Severity.WARNING, "ptx-only", package.path, message, gpus)
    if gpus := _having(package.gpus, Code.PARTIAL, demand):
        files = [
            file.binary.path.removeprefix(package.path + "/")
            for file in package.files
            if file.gpus and any(file.gpus[gpu].code in (Code.NONE, Code.PARTIAL) for gpu in gpus)
        ]
        where = "" if files == [package.path] else f" The gaps are in {_listed(files, limit=4)}."
        message = f"only part of it has code for {_listed(gpus)}.{where}"
        yield Finding(Severity.WARNING, "partial", package.path, message, gpus)


def _no_code(package: PackageCoverage, gpus: tuple[Version, ...], demand: Demand) -> str:
    images = [image for file in package.files for image in file.binary.images]
    held = _listed(sorted({image.target for image in images}), limit=16) or "nothing"
    needs = [
        image.target.oldest_driver(image.compiler)
        for image in images
        if image.compiler and image.kernels and any(map(image.target.loads_on, gpus))
    ]
    if demand.driver and (newer := [need for need in needs if need > demand.driver]):
        return (
            f"it has no code for {_listed(gpus)} that a driver for CUDA {demand.driver} can load. "
            f"It holds {held}. Update the driver to one for CUDA {min(newer)}, or rebuild it for "
            f"{_listed(gpus)} with an older CUDA."
        )
    return (
        f"it has no code for {_listed(gpus)}. It holds {held}. Install another build, or rebuild "
        f"it with {_listed(gpus)} in its list of GPUs."
    )


def _check_file(file: FileCoverage, demand: Demand) -> Iterator[Finding]:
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
        yield from _differing_slices(binary)
    yield from _near_empty_kernels(binary)


def _damaged(file: FileCoverage, demand: Demand) -> Iterator[Finding]:
    assert file.binary.own
    for target, faults in file.binary.own.damage.items():
        gpus = tuple(
            gpu
            for gpu in _having(file.gpus, Code.NONE, demand)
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
    reasons = [f"{_listed(sorted(these))}: {fault}" for fault, these in targets.items()]
    if not reasons and not binary.faults:
        return
    message = f"{_listed([*binary.faults, *reasons], limit=3, separator='; ')}."
    if gpus := _having(file.gpus, Code.UNKNOWN, demand):
        message += f" So whether it has code for {_listed(gpus)} is unknown."
    # Libraries that are sound carry LTO IR beside their machine code.
    is_routine = not binary.faults and all(i.is_intermediate for i in images if i.fault)
    severity = Severity.ERROR if gpus else Severity.NOTE if is_routine else Severity.WARNING
    yield Finding(severity, "unknown", binary.path, message, gpus)


def _unregistered(binary: Binary, demand: Demand) -> Iterator[Finding]:
    if binary.unregistered:
        message = (
            f"the host code never registers {_count(binary.unregistered)} in its slices, so no GPU "
            "can launch them. nvcc registers only the kernels of the last -gencode: keep "
            "__CUDA_ARCH__ from deciding which kernels exist, and rebuild."
        )
        kernels = tuple(sorted(binary.unregistered))
        yield Finding(
            Severity.ERROR, "unregistered", binary.path, message, demand.required, kernels
        )


def _empty_slices(file: FileCoverage, demand: Demand) -> Iterator[Finding]:
    lacking = _having(file.gpus, Code.NONE, demand)
    if gpus := tuple(gpu for gpu in lacking if file.gpus[gpu].has_empty_slice):
        kernels = kernels_of(file.binary.fatbins)
        message = (
            f"it has {_count(kernels)} for other GPUs, but only empty slices for {_listed(gpus)}. "
            "They were compiled out, usually by a test of __CUDA_ARCH__. Rebuild it from a version "
            "that chooses its kernels at run time."
        )
        names = tuple(sorted(kernels))
        yield Finding(Severity.ERROR, "empty-slice", file.binary.path, message, gpus, names)


def _differing_slices(binary: Binary) -> Iterator[Finding]:
    lacking: dict[Target, set[str]] = defaultdict(set)
    for fatbin in binary.fatbins:
        slices: dict[Target, set[str]] = defaultdict(set)
        for image in fatbin:
            if not image.fault:
                slices[image.target].update(image.kernels)
        everything = kernels_of([fatbin])
        for target, kernels in slices.items():
            if len(kernels) < len(everything):
                lacking[target] |= everything - kernels
    if lacking:
        counts = [f"{target} lacks {len(lacking[target])}" for target in sorted(lacking)]
        message = f"its slices hold different kernels: {_listed(counts, limit=16)}."
        names = tuple(sorted(set[str]().union(*lacking.values())))
        yield Finding(Severity.WARNING, "kernels-differ", binary.path, message, kernels=names)


def _near_empty_kernels(binary: Binary) -> Iterator[Finding]:
    names, targets = set(), set()
    for fatbin in binary.fatbins:
        cubins = [image for image in fatbin if not image.target.is_ptx]
        large = {
            name
            for image in cubins
            for name, size in image.kernels.items()
            if size >= _NEAR_EMPTY_RATIO * _NEAR_EMPTY_BYTES
        }
        for image in cubins:
            small = {name for name, size in image.kernels.items() if size <= _NEAR_EMPTY_BYTES}
            if hollow := small & large:
                names |= hollow
                targets.add(image.target)
    if names:
        message = (
            f"it has {_count(names)} with next to no code for {_listed(sorted(targets))}, and much "
            "more for other GPUs. Such a kernel launches, and may do nothing."
        )
        yield Finding(Severity.NOTE, "near-empty", binary.path, message, (), tuple(sorted(names)))


def _having(gpus: dict[Version, Coverage], code: Code, demand: Demand) -> tuple[Version, ...]:
    return tuple(gpu for gpu in demand.required if gpu in gpus and gpus[gpu].code is code)


def _count(kernels: set[str] | frozenset[str]) -> str:
    return "1 kernel" if len(kernels) == 1 else f"{len(kernels)} kernels"


def _listed(things: Iterable[object], limit: int = 32, separator: str = ", ") -> str:
    names = list(map(str, things))
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return separator.join(names[:limit]) + more

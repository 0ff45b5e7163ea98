"""Findings about single kernels: those that a slice lacks, or has next to no code for."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from evoformer.archs.gpus import Version
from evoformer.archs.targets import Target
from evoformer.audit import by_design, coverage
from evoformer.audit.coverage import Code
from evoformer.audit.inventory import Fatbin, kernels_of
from evoformer.audit.packages import FileCoverage
from evoformer.audit.policy import Demand, Finding, Severity, counted, listed

# Padding makes the smallest kernel 256 bytes, and one that prints a refusal about twice that.
_NEAR_EMPTY_BYTES = 512
_NEAR_EMPTY_RATIO = 4
_TARGETS_SHOWN = 16
_INTENDED = "This library checks the GPU before it calls them."

_ByTarget = dict[Target, set[str]]


@dataclass
class _Gaps:
    """If any is in a slice that a required GPU loads, these are only such gaps."""

    is_intended: bool
    kernels: _ByTarget = field(default_factory=lambda: defaultdict(set))
    gpus: set[Version] = field(default_factory=set)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(sorted(set[str]().union(*self.kernels.values())))


def check_missing(file: FileCoverage, demand: Demand) -> Iterator[Finding]:
    def missing(fatbin: Fatbin) -> _ByTarget:
        # No slice needs a kernel that the host cannot launch.
        found = {t: names - file.binary.unregistered for t, names in _missing(fatbin).items()}
        return {target: names for target, names in found.items() if names}

    for gaps in _find(file, demand, missing):
        counts = [f"{target} lacks {len(names)}" for target, names in sorted(gaps.kernels.items())]
        message = f"its slices hold different kernels: {listed(counts, _TARGETS_SHOWN)}."
        severity = Severity.WARNING if gaps.gpus or not demand.required else Severity.NOTE
        yield _finding(file, gaps, severity, "kernels-differ", message)


def check_near_empty(file: FileCoverage, demand: Demand) -> Iterator[Finding]:
    for gaps in _find(file, demand, _near_empty):
        message = (
            f"it has {counted(len(gaps.names), 'kernel')} with next to no code for "
            f"{listed(sorted(gaps.kernels))}, and much more for other GPUs. Such a kernel "
            "launches, and may do nothing."
        )
        severity = Severity.WARNING if gaps.gpus else Severity.NOTE
        yield _finding(file, gaps, severity, "near-empty", message)


def is_near_empty(size: int) -> bool:
    return size <= _NEAR_EMPTY_BYTES


def is_large(size: int) -> bool:
    return size >= _NEAR_EMPTY_RATIO * _NEAR_EMPTY_BYTES


def _finding(
    file: FileCoverage, gaps: _Gaps, severity: Severity, rule: str, message: str
) -> Finding:
    path, gpus = file.binary.path, tuple(sorted(gaps.gpus))
    if gaps.is_intended:
        return Finding(Severity.NOTE, "by-design", path, f"{message} {_INTENDED}", gpus, gaps.names)
    if gpus:
        message += f" Rebuild it, or waive this if those are never called on {listed(gpus)}."
    return Finding(severity, rule, path, message, gpus, gaps.names)


def _find(
    file: FileCoverage, demand: Demand, gaps_in: Callable[[Fatbin], _ByTarget]
) -> Iterator[_Gaps]:
    """The gaps that its maker does not intend, and those that it does."""
    gpus, lacking = demand.required, demand.having(Code.NONE, file.gpus)
    required = {is_intended: _Gaps(is_intended) for is_intended in (False, True)}
    elsewhere = {is_intended: _Gaps(is_intended) for is_intended in (False, True)}
    for fatbin in file.binary.fatbins:
        if not (found := gaps_in(fatbin)):
            continue
        loaded = list(zip(gpus, coverage.loaded_by(fatbin, gpus, demand.driver), strict=True))
        for target, names in found.items():
            users = {gpu for gpu, images in loaded if any(i.target == target for i in images)}
            if users and users.issubset(lacking):
                continue  # a GPU that gets nothing from the file has a graver finding
            intended = by_design.chosen_by_host(file.binary.path, target, names)
            for is_intended, these in (False, names - intended), (True, intended):
                if these:
                    gaps = (required if users else elsewhere)[is_intended]
                    gaps.kernels[target] |= these
                    gaps.gpus |= users.difference(lacking)
    for is_intended, gaps in required.items():
        if gaps.kernels or elsewhere[is_intended].kernels:
            yield gaps if gaps.kernels else elsewhere[is_intended]


def _missing(fatbin: Fatbin) -> _ByTarget:
    held: _ByTarget = defaultdict(set)
    for image in fatbin:
        if not image.fault:
            held[image.target].update(image.kernels)
    every = kernels_of([fatbin])
    return {target: every - names for target, names in held.items() if len(names) < len(every)}


def _near_empty(fatbin: Fatbin) -> _ByTarget:
    cubins = [image for image in fatbin if not image.target.is_ptx]
    large = {name for image in cubins for name, size in image.kernels.items() if is_large(size)}
    found: _ByTarget = defaultdict(set)
    for image in cubins:
        small = {name for name, size in image.kernels.items() if is_near_empty(size)}
        if names := small & large:
            found[image.target] |= names
    return found

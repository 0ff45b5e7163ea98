"""Findings about a package as a whole, since many ship one library for each CUDA version."""

from collections import defaultdict
from collections.abc import Iterator

from evoformer.archs.drivers import driver_mismatch
from evoformer.archs.gpus import Version
from evoformer.audit import coverage
from evoformer.audit.coverage import Code
from evoformer.audit.packages import PackageCoverage
from evoformer.audit.policy import Demand, Finding, Severity, listed
from evoformer.audit.rules.files import check_file

_NAMES_SHOWN = 4


def check_package(package: PackageCoverage, demand: Demand) -> Iterator[Finding]:
    findings = [finding for file in package.files for finding in check_file(file, demand)]
    lacking = demand.having(Code.NONE, package.judged)
    for gpu in lacking:
        if mismatch := driver_mismatch(gpu, demand.driver):
            message = f"none of its code can be loaded: {mismatch.cause}. {mismatch.cure}"
            findings.append(Finding(Severity.ERROR, "no-code", package.path, message, (gpu,)))
    yield from findings
    if gpus := tuple(gpu for gpu in lacking if not _is_explained(gpu, findings, package, demand)):
        message = _no_code(package, gpus, demand)
        yield Finding(Severity.ERROR, "no-code", package.path, message, gpus)
    if gpus := demand.having(Code.PTX, package.judged):
        driver = coverage.combine([package.judged[gpu] for gpu in gpus]).driver
        message = (
            f"{listed(gpus)} would need PTX to be compiled, by a driver for CUDA {driver} or "
            f"later. To avoid that, add {listed(gpus)} to the build."
        )
        yield Finding(Severity.WARNING, "ptx-only", package.path, message, gpus)
    yield from _partial(package, demand)
    yield from _intended_gaps(package, demand)


def _is_explained(
    gpu: Version, findings: list[Finding], package: PackageCoverage, demand: Demand
) -> bool:
    """Whether another error says why the GPU gets nothing, so that waiving it hides no more."""
    rules = {f.rule for f in findings if f.severity is Severity.ERROR and gpu in f.gpus}
    if rules != {"unregistered"}:
        return bool(rules)
    fatbins = (fatbin for file in package.files for fatbin in file.binary.fatbins)
    return any(coverage.loaded_by(fatbin, (gpu,), demand.driver)[0] for fatbin in fatbins)


def _no_code(package: PackageCoverage, gpus: tuple[Version, ...], demand: Demand) -> str:
    images = [image for file in package.files for image in file.binary.images]
    held = listed(sorted({image.target for image in images}), limit=16) or "nothing"
    needs = [
        image.target.oldest_driver(image.compiler)
        for image in images
        if image.compiler and image.kernels and any(map(image.target.loads_on, gpus))
    ]
    if demand.driver and (newer := [need for need in needs if need > demand.driver]):
        return (
            f"it has no code for {listed(gpus)} that a driver for CUDA {demand.driver} can load. "
            f"It holds {held}. Update the driver to one for CUDA {min(newer)}, or rebuild it for "
            f"{listed(gpus)} with an older CUDA."
        )
    return (
        f"it has no code for {listed(gpus)}. It holds {held}. Install another build, or rebuild "
        f"it with {listed(gpus)} in its list of GPUs."
    )


def _partial(package: PackageCoverage, demand: Demand) -> Iterator[Finding]:
    gpus = demand.having(Code.PARTIAL, package.judged)
    if not gpus:
        return
    files = defaultdict(list)
    for file in package.files:
        for code in Code.NONE, Code.PARTIAL:
            if these := tuple(gpu for gpu in demand.having(code, file.judged) if gpu in gpus):
                files[code, these].append(package.inside(file.binary.path))
    gaps = [
        f"{'nothing' if code is Code.NONE else 'only some kernels'} for {listed(these)} in "
        + listed(names, _NAMES_SHOWN)
        for (code, these), names in files.items()
    ]
    message = (
        f"part of it has no code for {listed(gpus)}: there is {listed(gaps, _NAMES_SHOWN, '; ')}. "
        "Rebuild that part, or waive this if those GPUs never call it."
    )
    yield Finding(Severity.WARNING, "partial", package.path, message, gpus)


def _intended_gaps(package: PackageCoverage, demand: Demand) -> Iterator[Finding]:
    files: dict[tuple[str, bool], dict[str, None]] = defaultdict(dict)
    gpus = defaultdict(set)
    for file in package.files:
        for gpu in demand.required:
            if excuse := file.excuses.get(gpu):
                files[excuse.reason, excuse.can_fail][package.inside(file.binary.path)] = None
                gpus[excuse.reason].add(gpu)
    for (reason, can_fail), names in files.items():
        these = tuple(sorted(gpus[reason]))
        where = listed(names, _NAMES_SHOWN)
        message = f"machine code for {listed(these)} is missing from some or all of {where}."
        severity, rule = (
            (Severity.WARNING, "known-gap") if can_fail else (Severity.NOTE, "by-design")
        )
        yield Finding(severity, rule, package.path, f"{message} {reason}", these)

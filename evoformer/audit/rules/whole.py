"""Findings about a package as a whole."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from evoformer.archs.drivers import driver_mismatch
from evoformer.archs.gpus import Version
from evoformer.audit import coverage, names
from evoformer.audit.coverage import Code
from evoformer.audit.packages import PackageCoverage
from evoformer.audit.policy import Demand, Finding, Severity, listed
from evoformer.audit.rules.files import check_file
from evoformer.audit.rules.merged import check_builds

_NAMES_SHOWN = 4

_Gap = tuple[str, tuple[Version, ...]]  # what there is, for which GPUs


def check_package(package: PackageCoverage, demand: Demand) -> Iterator[Finding]:
    findings = [
        finding
        for file in package.files
        if (own_demand := demand.without(file.passed_over))
        for finding in check_file(file, own_demand)
    ]
    for builds in package.merged:
        findings += check_builds(builds, package, demand)
    lacking = demand.having(Code.NONE, package.judged)
    for gpu in lacking:
        if mismatch := driver_mismatch(gpu, demand.driver):
            message = f"none of its code can be loaded: {mismatch.cause}. {mismatch.cure}"
            findings.append(Finding(Severity.ERROR, "no-code", package.path, message, (gpu,)))
    yield from findings
    if gpus := tuple(gpu for gpu in lacking if not _is_explained(gpu, findings)):
        message = _no_code(package, gpus, demand)
        yield Finding(Severity.ERROR, "no-code", package.path, message, gpus)
    if gpus := demand.having(Code.PTX, package.judged):
        driver = coverage.combine([package.judged[gpu] for gpu in gpus]).driver
        message = (
            f"{listed(gpus)} would need PTX to be compiled, by a driver for CUDA {driver} or "
            f"later. To avoid that, add {listed(gpus)} to the build."
        )
        yield Finding(Severity.WARNING, "ptx-only", package.path, message, gpus)
    yield from _partial(package, findings, demand)
    yield from _intended_gaps(package, demand)


def _is_explained(gpu: Version, findings: Iterable[Finding]) -> bool:
    """Whether another error says why the GPU gets nothing, so that waiving it hides no more."""
    return any(f.severity is Severity.ERROR and gpu in f.gpus for f in findings)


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


def _partial(
    package: PackageCoverage, findings: list[Finding], demand: Demand
) -> Iterator[Finding]:
    """A library with nothing for a GPU fails when it is called. A lesser gap may never be met."""
    if not (gpus := demand.having(Code.PARTIAL, package.judged)):
        return
    libraries = defaultdict(list)
    for file in package.files:
        libraries[names.library_of(file.binary.path)].append(file)
    gaps: dict[bool, dict[_Gap, list[str]]] = {True: defaultdict(list), False: defaultdict(list)}
    for path, files in libraries.items():
        is_library = files[0].binary.cpu is not None and not path.endswith(".o")
        about_it = [finding for finding in findings if finding.path == path]
        kinds = defaultdict(list)
        for gpu in gpus:
            codes = {file.judged[gpu].code for file in files if gpu in file.judged}
            if codes & {Code.NONE, Code.PARTIAL}:
                has_nothing = codes == {Code.NONE}
                is_error = has_nothing and is_library and not _is_explained(gpu, about_it)
                kinds[is_error, "nothing" if has_nothing else "only some kernels"].append(gpu)
        for (is_error, what), these in kinds.items():
            gaps[is_error][what, tuple(these)].append(package.inside(path))
    for is_error, found in gaps.items():
        if concerned := tuple(sorted({gpu for _, these in found for gpu in these})):
            clauses = [
                f"{what} for {listed(these)} in {listed(paths, _NAMES_SHOWN)}"
                for (what, these), paths in found.items()
            ]
            message = (
                f"part of it has no code for {listed(concerned)}: there is "
                f"{listed(clauses, _NAMES_SHOWN, '; ')}. Install or build one that has, or waive "
                "this if those GPUs never call that part."
            )
            severity = Severity.ERROR if is_error else Severity.WARNING
            yield Finding(severity, "partial", package.path, message, concerned)


def _intended_gaps(package: PackageCoverage, demand: Demand) -> Iterator[Finding]:
    files: dict[tuple[str, bool], dict[str, None]] = defaultdict(dict)
    gpus = defaultdict(set)
    for file in package.files:
        for gpu in demand.required:
            if excuse := file.excuses.get(gpu):
                files[excuse.reason, excuse.can_fail][package.inside(file.binary.path)] = None
                gpus[excuse.reason].add(gpu)
    for (reason, can_fail), paths in files.items():
        these = tuple(sorted(gpus[reason]))
        where = listed(paths, _NAMES_SHOWN)
        message = f"machine code for {listed(these)} is missing from some or all of {where}."
        severity, rule = (
            (Severity.WARNING, "known-gap") if can_fail else (Severity.NOTE, "by-design")
        )
        yield Finding(severity, rule, package.path, f"{message} {reason}", these)

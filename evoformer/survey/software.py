"""Judges each package for each partition, under the drivers that the partition has."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from evoformer.archs.gpus import GPUS, Version
from evoformer.audit import verdict
from evoformer.audit.coverage import Code
from evoformer.audit.inventory import Inventory
from evoformer.audit.policy import GAP_RULES, Demand, Finding, Severity
from evoformer.audit.site_policy import SitePolicy
from evoformer.survey import hostlist
from evoformer.survey.model import (
    NO_PARTITION,
    Cell,
    Gap,
    Gpu,
    Node,
    Problem,
    Status,
    group_alike,
)
from evoformer.survey.problems import split_cure

_STATUSES = list(Status)
_LABELS = (
    *(
        "other platform",
        "machine code",
        "by design",
        "run-time compiler",
        "no kernels",
        "known gap",
    ),
    *("PTX", "waived", "unknown GPU", "partial", "unread", "no code", "CPU only", "wrong CPU"),
)  # from best to worst
_GAPS = {Code.NONE: "no code", None: "no code", Code.UNKNOWN: "unread"}
_OBSTACLES = {"wrong-cpu": "wrong CPU", "cpu-only-framework": "CPU only"}
_EXCUSES = {"known-gap": "known gap", "run-time-compiler": "run-time compiler"}


AddedGpu = tuple[Version, str | None]  # with its CPU type, if it comes with one
_Host = tuple[Version | None, str | None]  # a driver and a CPU type


class Site(NamedTuple):
    """The nodes of a partition that share a GPU, a driver and a CPU type."""

    gpu: Gpu
    driver: Version | None
    nodes: str
    names: frozenset[str] = frozenset()
    cpu: str | None = None


class Judge:
    """Audits once for each driver and CPU type, whatever the number of partitions."""

    def __init__(self, inventory: Inventory, strict: bool, rules: SitePolicy) -> None:
        self._inventory, self._strict, self._rules = inventory, strict, rules

    def judge(
        self, partitions: dict[str, list[Site]]
    ) -> tuple[dict[str, dict[str, Cell]], list[Problem]]:
        """The cells, by package and partition, and the problems that belong to no cell."""
        required = defaultdict(set)
        for sites in partitions.values():
            for site in sites:
                if site.gpu.capability:
                    required[site.driver, site.cpu].add(site.gpu.capability)
        every = tuple(sorted(set[Version]().union(*required.values())))
        verdicts = {
            host: verdict.judge(
                self._inventory, _demand(gpus, *host), self._strict, self._rules, rebuild_for=every
            )
            for host, gpus in (required or {(None, None): set()}).items()
        }
        answers = {host: _answers(found) for host, found in verdicts.items()}
        grid = {
            path: {name: _cell(path, sites, answers) for name, sites in partitions.items()}
            for path in sorted({path for these in answers.values() for path in these})
        }
        return grid, _other_problems(list(verdicts.values()), grid)


def list_sites(
    nodes: list[Node], driver: Version | None = None, added: Iterable[AddedGpu] = ()
) -> dict[str, list[Site]]:
    """By partition. `driver` replaces every node's own, and each added GPU is a partition."""
    names: dict[tuple[str, Gpu], dict[_Host, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node, these in group_alike(nodes).items():
        for partition in node.partitions or (NO_PARTITION,):
            for gpu in node.gpus:
                names[partition, gpu._replace(number=1)][driver or node.driver, node.cpu] += these
    partitions: dict[str, list[Site]] = defaultdict(list)
    for (partition, gpu), by_host in sorted(names.items(), key=lambda item: item[0][0]):
        partitions[partition] += [
            Site(gpu, version, hostlist.fold(these), frozenset(these), cpu)
            for (version, cpu), these in _filled_in(by_host).items()
        ]
    for capability, cpu in added:
        gpu = Gpu(GPUS[capability].examples if capability in GPUS else "", capability)
        partitions[f"new {capability}"].append(Site(gpu, driver, "", cpu=cpu))
    return dict(partitions)


def _filled_in(by_host: dict[_Host, list[str]]) -> dict[_Host, list[str]]:
    """A node whose driver or CPU type is not known is taken to be like most of its kind."""
    drivers: Counter[Version] = Counter()
    cpus: Counter[str] = Counter()
    for (driver, cpu), names in by_host.items():
        drivers.update({driver: len(names)} if driver else {})
        cpus.update({cpu: len(names)} if cpu else {})
    usual_driver = max(drivers, key=lambda driver: (drivers[driver], driver), default=None)
    usual_cpu = max(cpus, key=lambda cpu: (cpus[cpu], cpu), default=None)
    filled: dict[_Host, list[str]] = defaultdict(list)
    for (driver, cpu), names in by_host.items():
        filled[driver or usual_driver, cpu or usual_cpu] += names
    return filled


def _demand(gpus: set[Version], driver: Version | None, cpu: str | None) -> Demand:
    return Demand(tuple(sorted(gpus)), driver, cpus=frozenset((gpu, cpu) for gpu in gpus if cpu))


# By package and GPU: a label for its code, and its errors and warnings, waived or not.
_Answers = dict[str, dict[Version, tuple[str, list[Finding]]]]


def _answers(found: verdict.Verdict) -> _Answers:
    codes = {package.path: package.gpus for package in found.packages}
    findings = defaultdict(list)
    for finding in found.findings:
        findings[finding.package].append(finding)
        if finding.gpus and finding.package:
            codes.setdefault(finding.package, {})

    def label(path: str, gpu: Version) -> str:
        code = codes[path][gpu].code if codes[path] else None
        if (path, gpu) in found.other_platforms:
            return "other platform"
        for rule in (finding.rule for finding in found.problems(path, gpu)):
            if rule in _OBSTACLES:
                return _OBSTACLES[rule]
        if found.lacks(path, gpu):
            return _GAPS.get(code, "partial")
        these = [finding for finding in findings[path] if gpu in finding.gpus]
        if any(finding.waiver and finding.rule in GAP_RULES for finding in these):
            return "waived"
        if code is Code.MACHINE or code is Code.PTX:
            return "PTX" if code is Code.PTX else "machine code"
        rules = {finding.rule for finding in findings[path] if gpu in (finding.gpus or [gpu])}
        if excuse := next((_EXCUSES[rule] for rule in _EXCUSES if rule in rules), None):
            return excuse
        if "by-design" in rules:
            return "by design"
        return _GAPS.get(code, "partial") if code else "no kernels"

    def answer(path: str, gpu: Version) -> tuple[str, list[Finding]]:
        waived = [finding for finding in findings[path] if finding.waiver and gpu in finding.gpus]
        return label(path, gpu), found.problems(path, gpu) + waived

    return {path: {gpu: answer(path, gpu) for gpu in found.demand.required} for path in codes}


def _cell(path: str, sites: list[Site], answers: dict[_Host, _Answers]) -> Cell:
    """A partition is as bad as its worst nodes."""
    results, gaps, waivers = [], [], []
    for site in sites:
        if not site.gpu.capability:
            results.append((Status.UNKNOWN, "unknown GPU"))
            continue
        by_gpu = answers[site.driver, site.cpu].get(path, {})
        label, findings = by_gpu.get(site.gpu.capability, ("no kernels", []))
        status = Status.OK
        for finding in findings:
            if finding.waiver:
                waivers.append(finding.waiver.reason)
                continue
            is_error = finding.severity is Severity.ERROR
            status = Status.FAILS if is_error or status is Status.FAILS else Status.WARNING
            file = finding.path.removeprefix(path).lstrip("/")
            message = f"{file}: {finding.message}" if file else finding.message
            driver = str(site.driver) if site.driver else None
            gaps.append(Gap(site.gpu.label, driver, site.nodes, finding.rule, is_error, message))
        results.append((status, label))
    status, label = max(results, key=lambda r: (_STATUSES.index(r[0]), _LABELS.index(r[1])))
    worst = [site for site, result in zip(sites, results, strict=True) if result[0] is status]
    counts = _count_nodes(worst), _count_nodes(sites)
    return Cell(status, label, *counts, tuple(gaps), tuple(dict.fromkeys(waivers)))


def _count_nodes(sites: list[Site]) -> int:
    """A node with two kinds of GPU is in two sites."""
    if len(sites) == 1:
        return len(sites[0].names) - ("" in sites[0].names)
    return len(frozenset[str]().union(*(site.names for site in sites)) - {""})


def _other_problems(
    verdicts: list[verdict.Verdict], grid: dict[str, dict[str, Cell]]
) -> list[Problem]:
    """A waiver is unused only if it matched nothing under any driver."""
    lists = [
        [
            f
            for f in found.findings
            if f.severity > Severity.NOTE and not (f.gpus and f.package in grid)
        ]
        for found in verdicts
    ]
    unused = set.intersection(*({f.message for f in these} for these in lists))
    problems = []
    for finding in (finding for these in lists for finding in these):
        if finding.rule != "unused-waiver" or finding.message in unused:
            cause, cure = split_cure(finding.message)
            is_error = finding.severity is Severity.ERROR
            problems.append(Problem(is_error, cure, f"{finding.path}: {cause}"))
    return list(dict.fromkeys(problems))

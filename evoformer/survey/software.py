"""Judges each package for each partition, under the drivers that the partition has."""

from collections import defaultdict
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
    *("machine code", "by design", "run-time compiler", "no kernels", "known gap", "PTX", "waived"),
    *("unknown GPU", "partial", "unread", "no code"),
)  # from best to worst
_GAPS = {Code.NONE: "no code", None: "no code", Code.UNKNOWN: "unread"}
_EXCUSES = {"known-gap": "known gap", "run-time-compiler": "run-time compiler"}


class Site(NamedTuple):
    """The nodes of a partition that share a GPU and a driver."""

    gpu: Gpu
    driver: Version | None
    nodes: str
    names: frozenset[str] = frozenset()


class Judge:
    """Audits once for each driver, whatever the number of partitions."""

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
                    required[site.driver].add(site.gpu.capability)
        verdicts = {
            driver: verdict.judge(
                self._inventory, Demand(tuple(sorted(gpus)), driver), self._strict, self._rules
            )
            for driver, gpus in (required or {None: set()}).items()
        }
        answers = {driver: _answers(found) for driver, found in verdicts.items()}
        grid = {
            path: {name: _cell(path, sites, answers) for name, sites in partitions.items()}
            for path in sorted({path for these in answers.values() for path in these})
        }
        return grid, _other_problems(list(verdicts.values()), grid)


def list_sites(
    nodes: list[Node], driver: Version | None = None, added: tuple[Version, ...] = ()
) -> dict[str, list[Site]]:
    """By partition. `driver` replaces every node's own, and each added GPU is a partition."""
    names: dict[tuple[str, Gpu], dict[Version | None, list[str]]] = defaultdict(dict)
    for node, these in group_alike(nodes).items():
        for partition in node.partitions or (NO_PARTITION,):
            for gpu in node.gpus:
                by_driver = names[partition, gpu._replace(number=1)]
                by_driver.setdefault(driver or node.driver, []).extend(these)
    partitions: dict[str, list[Site]] = defaultdict(list)
    for (partition, gpu), by_driver in sorted(names.items(), key=lambda item: item[0][0]):
        if known := [version for version in by_driver if version]:
            # Nodes that were not checked are taken to be like most of their kind.
            usual = max(known, key=lambda version: (len(by_driver[version]), version))
            by_driver[usual] += by_driver.pop(None, [])
        partitions[partition] += [
            Site(gpu, v, hostlist.fold(n), frozenset(n)) for v, n in by_driver.items()
        ]
    for capability in added:
        gpu = Gpu(GPUS[capability].examples if capability in GPUS else "", capability)
        partitions[f"new {capability}"] = [Site(gpu, driver, "")]
    return dict(partitions)


# By package and GPU: a label for its code, and its errors and warnings.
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

    gpus = found.demand.required
    return {
        path: {gpu: (label(path, gpu), found.problems(path, gpu)) for gpu in gpus} for path in codes
    }


def _cell(path: str, sites: list[Site], answers: dict[Version | None, _Answers]) -> Cell:
    """A partition is as bad as its worst nodes."""
    results, gaps = [], []
    for site in sites:
        if not site.gpu.capability:
            results.append((Status.UNKNOWN, "unknown GPU"))
            continue
        by_gpu = answers[site.driver].get(path, {})
        label, findings = by_gpu.get(site.gpu.capability, ("no kernels", []))
        status = Status.OK
        for finding in findings:
            is_error = finding.severity is Severity.ERROR
            status = Status.FAILS if is_error or status is Status.FAILS else Status.WARNING
            file = finding.path.removeprefix(path).lstrip("/")
            message = f"{file}: {finding.message}" if file else finding.message
            driver = str(site.driver) if site.driver else None
            gaps.append(Gap(site.gpu.label, driver, site.nodes, finding.rule, is_error, message))
        results.append((status, label))
    status, label = max(results, key=lambda r: (_STATUSES.index(r[0]), _LABELS.index(r[1])))
    worst = [site for site, result in zip(sites, results, strict=True) if result[0] is status]
    return Cell(status, label, _count_nodes(worst), _count_nodes(sites), tuple(gaps))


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

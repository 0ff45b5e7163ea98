"""Applies the rules and a site's policy to an inventory, and decides whether it passes."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

from evoformer.archs.gpus import GPUS, Version
from evoformer.audit import coverage, site_policy
from evoformer.audit.coverage import Code, Coverage
from evoformer.audit.inventory import Inventory
from evoformer.audit.packages import PackageCoverage, cover
from evoformer.audit.policy import GAP_RULES, Demand, Finding, Severity, Waiver
from evoformer.audit.rules.no_kernels import check_without_kernels
from evoformer.audit.rules.paths import check_paths
from evoformer.audit.rules.whole import check_package
from evoformer.audit.site_policy import SitePolicy

_BEST_FIRST = (Code.MACHINE, Code.PTX, Code.PARTIAL, Code.UNKNOWN, Code.NONE)


@dataclass(frozen=True)
class Verdict:
    demand: Demand
    gpus: tuple[Version, ...]
    packages: list[PackageCoverage]
    findings: list[Finding]  # the gravest first
    has_unusable_path: bool
    unused_waivers: list[Waiver]

    @property
    def ok(self) -> bool:
        return all(finding.severity is not Severity.ERROR for finding in self.findings)

    def worst(self, gpu: Version) -> Coverage:
        """What the least covered package has for a GPU, with the newest driver that any needs."""
        parts = [package.gpus[gpu] for package in self.packages if package.gpus]
        if self.has_unusable_path:
            parts.append(Coverage(Code.UNKNOWN))
        if not parts:
            rules = {finding.rule for finding in self.findings if gpu in finding.gpus}
            return Coverage(Code.UNKNOWN if "run-time-compiler" in rules else Code.NONE)
        code = max((part.code for part in parts), key=_BEST_FIRST.index)
        return Coverage(code, coverage.combine(parts).driver)

    def covers(self, gpu: Version) -> bool:
        """Every package has code for the GPU, and no error is about it."""
        return self.worst(gpu).has_code and not any(
            finding.severity is Severity.ERROR and gpu in finding.gpus for finding in self.findings
        )

    def problems(self, package: str, gpu: Version) -> list[Finding]:
        """The errors and warnings about a package and a required GPU, the gravest first."""
        return self._problems.get((package, gpu), [])

    def lacks(self, package: str, gpu: Version) -> bool:
        """All or part of it has no code for a required GPU, and that is not intended or waived."""
        return any(finding.rule in GAP_RULES for finding in self.problems(package, gpu))

    @functools.cached_property
    def _problems(self) -> dict[tuple[str, Version], list[Finding]]:
        index = defaultdict(list)
        for finding in self.findings:
            for gpu in finding.gpus if finding.severity is not Severity.NOTE else ():
                index[finding.package, gpu].append(finding)
        return index


def judge(
    inventory: Inventory, demand: Demand, strict: bool = False, site: SitePolicy | None = None
) -> Verdict:
    site = site or SitePolicy()
    gpus = demand.required or tuple(GPUS)
    packages = cover(inventory, gpus, demand.driver)
    findings, used = [], set()
    for finding in _find(inventory, packages, demand, site):
        severity = site.severities.get(finding.rule, _severity(finding, demand, strict))
        waivers = site.waivers_for(finding.package) if severity is not Severity.NOTE else []
        if matching := [waiver for waiver in waivers if site_policy.waives(waiver, finding)]:
            used.update(matching)
            findings.append(replace(finding, severity=Severity.NOTE, waiver=matching[0]))
        else:
            findings.append(replace(finding, severity=severity))
    unused = [waiver for waiver in site.waivers if waiver not in used]
    findings += [_unused(waiver, site) for waiver in unused]
    findings.sort(key=lambda finding: -finding.severity)
    return Verdict(demand, gpus, packages, findings, bool(inventory.unusable), unused)


def _find(
    inventory: Inventory, packages: list[PackageCoverage], demand: Demand, site: SitePolicy
) -> Iterator[Finding]:
    yield from check_paths(inventory)
    has_any_code = any(package.gpus for package in packages) or bool(inventory.compiler_users)
    explained = {package.path for package in packages}
    explained |= {inventory.found_under.get(path, path) for path in explained}
    bare = [PackageCoverage(path, [], {}, {}) for path in inventory.without_code]
    for package in packages + [package for package in bare if package.path not in explained]:
        checks = [functools.partial(check_package, package)]
        if not package.gpus:
            checks += [functools.partial(check_without_kernels, package, inventory, has_any_code)]
        for check in checks:
            for finding in _split(check, demand, site.waivers_for(package.path)):
                yield replace(finding, package=package.path)


def _split(
    check: Callable[[Demand], Iterable[Finding]], demand: Demand, waivers: list[Waiver]
) -> Iterable[Finding]:
    """Asks apart about GPUs that have different waivers, so that no finding is half waived."""
    groups = defaultdict(list)
    for gpu in demand.required:
        groups[tuple(gpu in waiver.gpus for waiver in waivers)].append(gpu)
    if len(groups) < 2:
        return check(demand)
    findings = [finding for finding in check(demand) if not finding.gpus]
    for gpus in groups.values():
        findings += [found for found in check(demand._replace(required=tuple(gpus))) if found.gpus]
    return findings


def _severity(finding: Finding, demand: Demand, strict: bool) -> Severity:
    if not strict or finding.severity is not Severity.WARNING or finding.rule == "known-gap":
        return finding.severity
    # With no list, every GPU is in question.
    concerns_a_gpu = finding.gpus if demand.required else finding.rule in GAP_RULES
    return Severity.ERROR if concerns_a_gpu else Severity.WARNING


def _unused(waiver: Waiver, site: SitePolicy) -> Finding:
    message = f"{waiver} matches no error or warning. Mend it, or remove it if it is out of date."
    severity = site.severities.get("unused-waiver", Severity.WARNING)
    return Finding(severity, "unused-waiver", site.path, message)

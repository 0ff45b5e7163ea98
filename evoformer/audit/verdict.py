"""Applies the rules and a site's policy to an inventory, and decides whether it passes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

from evoformer.archs.gpus import GPUS, Version
from evoformer.audit import coverage, names, rebuild, site_policy
from evoformer.audit.coverage import BEST_FIRST, Code, Coverage
from evoformer.audit.inventory import Inventory
from evoformer.audit.packages import PackageCoverage, cover
from evoformer.audit.policy import GAP_RULES, Demand, Finding, Severity, Waiver
from evoformer.audit.rules import host
from evoformer.audit.rules.no_kernels import check_without_kernels
from evoformer.audit.rules.paths import check_paths
from evoformer.audit.rules.whole import check_package
from evoformer.audit.site_policy import SitePolicy


@dataclass(frozen=True)
class Verdict:
    demand: Demand
    gpus: tuple[Version, ...]
    packages: list[PackageCoverage]
    findings: list[Finding]  # the gravest first
    has_unusable_path: bool
    unused_waivers: list[Waiver]
    # The packages of an image's platform that a GPU's nodes would not pull, each with that GPU.
    other_platforms: frozenset[tuple[str, Version]]

    @property
    def ok(self) -> bool:
        return all(finding.severity is not Severity.ERROR for finding in self.findings)

    def worst(self, gpu: Version) -> Coverage:
        """What the least covered package has for a GPU, with the newest driver that any needs."""
        parts = [
            package.gpus[gpu]
            for package in self.packages
            if package.gpus and (package.path, gpu) not in self.other_platforms
        ]
        if self.has_unusable_path:
            parts.append(Coverage(Code.UNKNOWN))
        if not parts:
            rules = {finding.rule for finding in self.findings if gpu in finding.gpus}
            return Coverage(Code.UNKNOWN if "run-time-compiler" in rules else Code.NONE)
        code = max((part.code for part in parts), key=BEST_FIRST.index)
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

    @cached_property
    def _problems(self) -> dict[tuple[str, Version], list[Finding]]:
        index = defaultdict(list)
        for finding in self.findings:
            for gpu in finding.gpus if finding.severity is not Severity.NOTE else ():
                index[finding.package, gpu].append(finding)
        return index


def judge(
    inventory: Inventory,
    demand: Demand,
    strict: bool = False,
    site: SitePolicy | None = None,
    rebuild_for: tuple[Version, ...] | None = None,
) -> Verdict:
    """`rebuild_for` is the list in the cures' `evoformer wheel`, if it is not the demand's."""
    rebuild_for = demand.required if rebuild_for is None else rebuild_for
    site = site or SitePolicy()
    gpus = demand.required or tuple(GPUS)
    packages = cover(inventory, gpus, demand)
    other_platforms = frozenset(_other_platforms(inventory, demand))
    findings, used = [], set()
    for finding in _find(inventory, packages, demand, site, other_platforms):
        severity = site.severities.get(finding.rule, _severity(finding, demand, strict))
        waivers = site.waivers_for(finding.package) if severity is not Severity.NOTE else []
        if matching := [waiver for waiver in waivers if site_policy.waives(waiver, finding)]:
            used.update(matching)
            findings.append(replace(finding, severity=Severity.NOTE, waiver=matching[0]))
        else:
            finding = rebuild.with_command(finding, inventory, rebuild_for)
            findings.append(replace(finding, severity=severity))
    unused = [waiver for waiver in site.waivers if waiver not in used]
    findings += [_unused(waiver, site) for waiver in unused]
    findings.sort(key=lambda finding: -finding.severity)
    is_unusable = bool(inventory.unusable)
    return Verdict(demand, gpus, packages, findings, is_unusable, unused, other_platforms)


def _other_platforms(inventory: Inventory, demand: Demand) -> Iterator[tuple[str, Version]]:
    platforms = {
        path: found for path in inventory.found_under if (found := names.platform_of(path))
    }
    saved = set(platforms.values())
    for path, (image, cpu) in platforms.items():
        for gpu in demand.required:
            cpus = demand.cpus_of(gpu)
            if cpu not in cpus and any((image, other) in saved for other in cpus):
                yield path, gpu


def _find(
    inventory: Inventory,
    packages: list[PackageCoverage],
    demand: Demand,
    site: SitePolicy,
    other_platforms: frozenset[tuple[str, Version]],
) -> Iterator[Finding]:
    yield from check_paths(inventory)
    for sentence in demand.left_out:
        yield Finding(Severity.NOTE, "other-maker", "--require", sentence)
    frameworks = host.cpu_only_frameworks(inventory)
    packages = [package for package in packages if package.gpus or package.path not in frameworks]
    users = {user.package for user in inventory.compiler_users} - frameworks.keys()
    with_code = users | {package.path for package in packages if package.gpus}
    roots_with_code = {inventory.found_under.get(path) for path in with_code}
    known = {package.path for package in packages}
    explained = {inventory.found_under.get(path, path) for path in known | frameworks.keys()}
    if with_code:  # jaxlib's own is in its plugin
        explained |= {framework.package for framework in inventory.frameworks}
    bare = [*frameworks, *(path for path in inventory.without_code if path not in explained)]
    for package in packages + [PackageCoverage(p, [], {}, {}) for p in bare if p not in known]:
        path = package.path
        checks = [partial(check_package, package), partial(host.check_cpu, package, inventory)]
        if path in frameworks:
            is_beside_code = inventory.found_under.get(path) in roots_with_code
            checks += [partial(host.check_framework, frameworks[path], inventory, is_beside_code)]
        elif not package.gpus:
            checks += [partial(check_without_kernels, package, inventory, bool(with_code))]
        elsewhere = {gpu for gpu in demand.required if (path, gpu) in other_platforms}
        if own := demand.without(elsewhere):
            for check in checks:
                for finding in _split(check, own, site.waivers_for(path)):
                    yield replace(finding, package=path)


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

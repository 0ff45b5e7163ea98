"""Applies the policy to an inventory, and decides whether it passes."""

from collections import defaultdict
from dataclasses import dataclass, replace

from evoformer.archs.drivers import driver_mismatch
from evoformer.archs.gpus import GPUS, Version
from evoformer.audit import coverage, policy
from evoformer.audit.coverage import Code, Coverage
from evoformer.audit.inventory import Binary, Inventory
from evoformer.audit.policy import Demand, FileCoverage, Finding, PackageCoverage, Severity

_BEST_FIRST = (Code.MACHINE, Code.PTX, Code.PARTIAL, Code.UNKNOWN, Code.NONE)


@dataclass(frozen=True)
class Verdict:
    demand: Demand
    gpus: tuple[Version, ...]
    packages: list[PackageCoverage]
    findings: list[Finding]  # the gravest first
    has_unusable_path: bool

    @property
    def ok(self) -> bool:
        return all(finding.severity is not Severity.ERROR for finding in self.findings)

    def worst(self, gpu: Version) -> Coverage:
        """What the least covered package has for a GPU, with the newest driver that any needs."""
        parts = [package.gpus[gpu] for package in self.packages if package.gpus]
        if self.has_unusable_path:
            parts.append(Coverage(Code.UNKNOWN))
        if not parts:
            return Coverage(Code.NONE)
        code = max((part.code for part in parts), key=_BEST_FIRST.index)
        return Coverage(code, coverage.combine(parts).driver)

    def covers(self, gpu: Version) -> bool:
        """Every package has code for the GPU, and no error is about it."""
        return self.worst(gpu).has_code and not any(
            finding.severity is Severity.ERROR and gpu in finding.gpus for finding in self.findings
        )


def judge(inventory: Inventory, demand: Demand, strict: bool = False) -> Verdict:
    gpus = demand.required or tuple(GPUS)
    binaries = defaultdict(list)
    for binary in inventory.binaries:
        binaries[binary.package].append(binary)
    packages = [_cover(path, these, gpus, demand.driver) for path, these in binaries.items()]

    has_any_code = any(package.gpus for package in packages)
    findings = list(policy.check_paths(inventory, has_any_code, demand))
    for package in packages:
        findings += policy.check_package(package, demand)
    if strict:
        findings = [
            replace(finding, severity=Severity.ERROR)
            if finding.severity is Severity.WARNING
            else finding
            for finding in findings
        ]
    findings.sort(key=lambda finding: -finding.severity)
    return Verdict(demand, gpus, packages, findings, bool(inventory.unusable))


def _cover(
    path: str, binaries: list[Binary], gpus: tuple[Version, ...], driver: Version | None
) -> PackageCoverage:
    files = [FileCoverage(binary, coverage.of_binary(binary, gpus, driver)) for binary in binaries]
    parts = [file.gpus for file in files if file.gpus]
    unsupported = {gpu: Coverage(Code.NONE) for gpu in gpus if driver_mismatch(gpu, driver)}
    for part in parts:
        part.update(unsupported)
    whole = {gpu: coverage.combine([part[gpu] for part in parts]) for gpu in gpus if parts}
    return PackageCoverage(path, files, whole)

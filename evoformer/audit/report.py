"""A verdict as text and as JSON."""

from collections.abc import Iterator
from typing import Any

from evoformer._table import format_table
from evoformer.archs.gpus import Version
from evoformer.audit.coverage import Code, Coverage
from evoformer.audit.demangle import demangle
from evoformer.audit.inventory import Binary, Fatbin, kernels_of
from evoformer.audit.names import last_parts
from evoformer.audit.packages import PackageCoverage
from evoformer.audit.policy import Finding, Severity
from evoformer.audit.summary import summarise
from evoformer.audit.terminal import printable
from evoformer.audit.verdict import Verdict

_USUAL_GPUS = {(6, 0), (7, 0), (7, 5), (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)}
_KERNELS_SHOWN = 3
_NAME_WIDTH = 160
_LEGEND = {
    Code.MACHINE: "code: has machine code for it",
    Code.PTX: "PTX X.Y: has PTX for it, which needs a driver for CUDA X.Y",
    Code.PARTIAL: "partial: only part has code for it",
    Code.NONE: "none: has no code for it",
    Code.UNKNOWN: "unknown: could not be decoded",
}


def as_json(verdict: Verdict, details: bool) -> dict[str, Any]:
    spellings = _spell_kernels(verdict, details)
    return {
        "ok": verdict.ok,
        "gpus": [
            _gpu_json(gpu, verdict.worst(gpu)) | {"covered": verdict.covers(gpu)}
            for gpu in verdict.gpus
        ],
        "packages": [_package_json(p, details) for p in verdict.packages if p.gpus or details],
        "findings": [
            {
                "severity": finding.severity.name.lower(),
                "rule": finding.rule,
                "path": finding.path,
                "message": finding.message,
                "gpus": list(map(str, finding.gpus)),
                "kernels": [spellings[name] for name in _shown(finding, details)],
                "package": finding.package or None,
                "waived": finding.waiver.reason if finding.waiver else None,
            }
            for finding in verdict.findings
        ],
    }


def _gpu_json(gpu: Version, coverage: Coverage) -> dict[str, Any]:
    return {
        "capability": str(gpu),
        "covered": coverage.has_code,
        "code": coverage.code.value,
        "ptx_driver": str(coverage.driver) if coverage.driver else None,
    }


def _package_json(package: PackageCoverage, details: bool) -> dict[str, Any]:
    entry = {"path": package.path, "gpus": [_gpu_json(*item) for item in package.gpus.items()]}
    if not details:
        return entry
    files = [
        {
            "path": file.binary.path,
            "gpus": [_gpu_json(*item) for item in file.gpus.items()],
            "fatbins": list(map(_fatbin_json, file.binary.fatbins)),
        }
        for file in package.files
    ]
    return {**entry, "files": files}


def _fatbin_json(fatbin: Fatbin) -> dict[str, Any]:
    """Each name is given once, not once for each image."""
    kernels = kernels_of([fatbin])
    images = [
        {
            "target": str(image.target),
            "compression": image.compression,
            "lacks": None if image.fault else sorted(kernels.difference(image.kernels)),
        }
        for image in fatbin
    ]
    return {"kernels": sorted(kernels), "images": images}


def as_text(verdict: Verdict, details: bool) -> str:
    spellings = _spell_kernels(verdict, details)
    findings = [
        _finding_text(finding, spellings, details)
        for finding in verdict.findings
        if details or _is_always_shown(finding)
    ]
    tables = [_table(verdict, details)] if any(p.gpus for p in verdict.packages) else []
    if not tables and not verdict.has_unusable_path:
        tables = ["Found no kernel for any GPU."]
    if details:
        tables += [_contents(file.binary) for package in verdict.packages for file in package.files]
    return "\n\n".join([*tables, *findings, printable(summarise(verdict, details))])


def _is_always_shown(finding: Finding) -> bool:
    is_note = finding.severity is Severity.NOTE and not finding.waiver
    return not is_note or finding.rule in ("link", "run-time-compiler", "other-maker")


def _table(verdict: Verdict, details: bool) -> str:
    gpus = _columns(verdict)
    packages = [package for package in verdict.packages if package.gpus]
    names = [last_parts(package.path) or package.path for package in packages]
    if len(set(names)) < len(names):
        names = [package.path for package in packages]
    rows = []
    for name, package in zip(names, packages, strict=True):
        rows.append((name, package.gpus))
        for file in package.files if details else ():
            if file.gpus and file.binary.path != package.path:
                rows.append((f"  {package.inside(file.binary.path)}", file.gpus))
    cells = [[printable(name), *(_cell(row[gpu]) for gpu in gpus)] for name, row in rows]
    used = {row[gpu].code for _, row in rows for gpu in gpus}
    legend = "; ".join(text for code, text in _LEGEND.items() if code in used)
    return f"{format_table(['Package', *map(str, gpus)], cells)}\n({legend})"


def _columns(verdict: Verdict) -> list[Version]:
    if verdict.demand.required:
        return list(verdict.gpus)
    named = {
        image.target.capability
        for package in verdict.packages
        for file in package.files
        for image in file.binary.images
    }
    return [gpu for gpu in verdict.gpus if gpu in _USUAL_GPUS or gpu in named]


def _cell(coverage: Coverage) -> str:
    if coverage.code is Code.PTX:
        return f"PTX {coverage.driver}"
    return "code" if coverage.code is Code.MACHINE else coverage.code.value


def _contents(binary: Binary) -> str:
    images = binary.images
    rows = []
    for target in sorted({image.target for image in images}):
        these = [image for image in images if image.target == target]
        kernels = sum(len(image.kernels) for image in these)
        undecoded = sum(image.fault is not None for image in these)
        rows.append([f"  {target}", *map(str, (len(these), kernels, undecoded))])
    table = format_table(["  Target", "Images", "Kernels", "Not decoded"], rows)
    return f"{printable(binary.path)}\n{table}"


def _finding_text(finding: Finding, spellings: dict[str, str], details: bool) -> str:
    def lines() -> Iterator[str]:
        label = "waived" if finding.waiver else finding.severity.name.lower()
        yield f"{label} [{finding.rule}] {finding.path}: {finding.message}"
        if finding.waiver:
            yield f"    Reason: {finding.waiver.reason}"
        shown = _shown(finding, details)
        for name in map(spellings.__getitem__, shown):
            is_whole = details or len(name) <= _NAME_WIDTH
            yield f"    {name}" if is_whole else f"    {name[:_NAME_WIDTH]}..."
        if hidden := len(finding.kernels) - len(shown):
            yield f"    and {hidden} more"

    return "\n".join(map(printable, lines()))


def _shown(finding: Finding, details: bool) -> tuple[str, ...]:
    return finding.kernels if details else finding.kernels[:_KERNELS_SHOWN]


def _spell_kernels(verdict: Verdict, details: bool) -> dict[str, str]:
    return demangle(name for finding in verdict.findings for name in _shown(finding, details))

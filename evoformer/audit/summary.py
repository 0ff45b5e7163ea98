"""The last line of a report."""

from collections import Counter

from evoformer.archs.gpus import Version
from evoformer.audit.coverage import Code
from evoformer.audit.names import last_parts
from evoformer.audit.packages import PackageCoverage
from evoformer.audit.policy import GAP_RULES, Demand, counted, listed
from evoformer.audit.verdict import Verdict

_SHOWN = 3


def summarise(verdict: Verdict, details: bool) -> str:
    counts = Counter(
        "waived finding" if finding.waiver else finding.severity.name.lower()
        for finding in verdict.findings
    )
    tally = listed(counted(count, noun) for noun, count in counts.items())
    gaps, gpus = _gaps(verdict), listed(verdict.gpus)
    if not verdict.ok:
        head = "Failed"
    elif not verdict.demand.required:
        head = "No GPU was required, and no error was found"
    elif gaps or not _is_whole(verdict):
        head = f"No error for {gpus}"
    else:
        head = f"Has code for {gpus}"
    sentences = [f"{head}: {tally}." if tally else f"{head}."]
    if gaps:
        more = [counted(len(gaps) - _SHOWN, "other")] if len(gaps) > _SHOWN else []
        sentences.append(f"Gaps: {'; '.join(gaps[:_SHOWN] + more)}.")
    if intended := {f.package for f in verdict.findings if f.rule == "by-design" and f.gpus}:
        sentences.append(f"Partial by design: {counted(len(intended), 'package')}.")
    if tally and not details:
        sentences.append("--details shows more.")
    return " ".join(sentences)


def _is_whole(verdict: Verdict) -> bool:
    """Whether every part that was found has code for every GPU, however the findings were rated."""
    is_seen = all(verdict.worst(gpu).code in (Code.MACHINE, Code.PTX) for gpu in verdict.gpus)
    doubts = GAP_RULES | {"by-design", "run-time-compiler"}
    return is_seen and not any(f.gpus and f.rule in doubts for f in verdict.findings)


def _gaps(verdict: Verdict) -> list[str]:
    """Which part lacks which required GPU, with waived gaps last."""
    packages = {package.path: package for package in verdict.packages}
    clauses: dict[str, None] = {}
    for finding in verdict.findings:
        if not finding.gpus:
            continue
        package = packages.get(finding.package) or PackageCoverage(finding.package, [], {}, {})
        gpus = listed(finding.gpus)
        name = _name(package, finding.path)
        if finding.rule in ("partial", "known-gap"):
            found = _lacking_files(package, finding.gpus, finding.rule == "known-gap")
        elif finding.rule in ("no-code", "empty-slice"):
            found = [f"{name} has nothing for {gpus}"]
        elif finding.rule in ("kernels-differ", "near-empty", "unregistered"):
            found = [f"{name} lacks some kernels for {gpus}"]
        elif finding.rule == "wrong-cpu":
            found = [f"{name} is for another CPU type"]
        elif finding.rule == "cpu-only-framework":
            found = [f"{name} is built without CUDA"]
        else:
            continue
        clauses |= dict.fromkeys(clause + " (waived)" * bool(finding.waiver) for clause in found)
    return list(clauses)


def _name(package: PackageCoverage, path: str) -> str:
    """EasyBuild names a package's folder for its version, and the one above for the software."""
    name = package.inside(path)
    return last_parts(path, 2) if name[:1].isdigit() else name


def _lacking_files(
    package: PackageCoverage, gpus: tuple[Version, ...], is_known: bool
) -> list[str]:
    clauses = []
    for file in package.files:
        if is_known:
            row = {gpu: file.gpus[gpu] for gpu, excuse in file.excuses.items() if excuse.can_fail}
        else:
            row = file.judged
        for code, words in (Code.NONE, "has nothing"), (Code.PARTIAL, "lacks some kernels"):
            if these := Demand(gpus).having(code, row):
                clauses.append(f"{package.inside(file.binary.path)} {words} for {listed(these)}")
    return clauses

"""Holds a built wheel to the strict audit, and explains a refusal by how it was built."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from evoformer.audit import report, verdict
from evoformer.audit.names import last_parts
from evoformer.audit.policy import Demand, Severity, listed
from evoformer.audit.reader.scan import scan
from evoformer.audit.site_policy import SitePolicy
from evoformer.audit.verdict import Verdict
from evoformer.errors import BuildError
from evoformer.extensions.builder import Build
from evoformer.extensions.variables import Known

# What the audit finds where __CUDA_ARCH__ decides which kernels exist.
_GENCODE_FAULT = {"unregistered", "empty-slice", "kernels-differ"}
_PARAGRAPH = "\n\n"  # a report ends with one about the options of `evoformer audit`


class Refused(BuildError):
    """The wheel was built, and fails the audit."""


def audit(wheel: Path, builds: Sequence[Build], policy: SitePolicy) -> Verdict:
    gpus = sorted({target.capability for build in builds for target in build.targets})
    found = verdict.judge(scan([str(wheel)]), Demand(tuple(gpus)), True, policy, rebuild_for=())
    # Its folder is ours, and a site's policy has waivers for other packages.
    findings = [
        replace(finding, path=finding.path.removeprefix(f"{wheel.parent}/"))
        for finding in found.findings
        if finding.rule != "unused-waiver"
    ]
    packages = [replace(package, path=wheel.name) for package in found.packages]
    findings = [replace(finding, package=wheel.name) for finding in findings]
    return replace(found, findings=findings, packages=packages)


def why_split(found: Verdict, build: Build) -> str | None:
    """A clause, if a build for each GPU may cure what the audit found in one for all."""
    if _errors(found) & _GENCODE_FAULT:
        return "its kernels depend on the order of -gencode"
    if not found.ok and (files := [call.file for call in build.compiled if call.is_cut_short]):
        return f"{files[0]} is compiled to a cubin, which holds one GPU's code"
    return None


def refusal(found: Verdict, builds: Sequence[Build], known: Known) -> Refused:
    compiled = [call for build in builds for call in build.compiled]
    alone = {call.file: call.targets for call in compiled if call.is_for_one_architecture}
    errors, gpus = _errors(found), listed(found.gpus)
    if not compiled and "no-device-code" in errors:
        cure = f"It built a CPU stub, and never called nvcc for {gpus}. " + (
            known.if_no_kernels
            or "Look in its setup.py for a variable that asks for CUDA, and give that as in "
            "--env FORCE_CUDA=1."
        )
    elif not compiled:
        ready = [last_parts(file.binary.path) for one in found.packages for file in one.files]
        cure = (
            f"It never called nvcc, so its code is downloaded or ready-made: {listed(ready, 4)}. "
            "Look in its setup.py for a variable that forces a build, and give that with --env."
        )
    elif errors & (_GENCODE_FAULT | {"no-device-code"}):
        cure = (
            f"Its source leaves out kernels for some of {gpus}. If a variable names the GPU to its "
            "build, give that as in --env 'NAME={sm}'. Or take that GPU out of the list."
        )
    elif alone:
        files = listed(f"{file} ({listed(targets)})" for file, targets in alone.items())
        cure = (
            f"These are written for one architecture, and were not forced on others: {files}. If "
            "other GPUs never call them, waive the finding with --policy."
        )
    else:
        cure = "Take that GPU out of the list, or waive the finding with --policy."
    logs = listed(build.log for build in builds)
    return Refused(
        f"no wheel was written, since it fails the strict audit for {gpus}.\n\n"
        f"{report.as_text(found, details=False).rpartition(_PARAGRAPH)[0]}\n\n{cure} See {logs}."
    )


def _errors(found: Verdict) -> set[str]:
    return {finding.rule for finding in found.findings if finding.severity is Severity.ERROR}

"""What the doctor found on a node, as JSON and as text."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from evoformer.archs.gpus import Version
from evoformer.compat import FRAMEWORKS
from evoformer.doctor.builds import Build
from evoformer.runtime.coverage import describe
from evoformer.runtime.selector import Selection

# The largest error allowed, as a share of a result's largest element. Each is several times what
# rounding gives, and far below what one misplaced element gives.
LIMITS = {"float16": 8e-3, "bfloat16": 5e-2, "float32": 5e-5, "tf32": 2e-2}


@dataclass(frozen=True)
class Check:
    op: str
    dtype: str
    error: float  # infinite where a result is not finite
    limit: float
    where: str
    framework: str = "torch"

    @property
    def title(self) -> str:
        return self.op if self.framework == "torch" else f"{self.op} under {self.framework}"

    @property
    def ok(self) -> bool:
        return self.error <= self.limit


@dataclass
class GpuReport:
    index: int
    name: str
    selection: Selection
    checks: list[Check] = field(default_factory=list)
    seconds: float = 0
    ok: bool = False  # until every check has run and passed


@dataclass(frozen=True)
class Python:
    path: str
    version: str


@dataclass
class NodeReport:
    host: str
    version: str
    slurm_name: str | None = None  # which need not be the host's
    driver: Version | None = None
    python: Python | None = None  # None if the one that was named could not run the doctor
    builds: dict[str, Build] = field(default_factory=dict)  # of the frameworks that import
    checked: list[str] = field(default_factory=list)  # the frameworks that jobs would use
    gpus: list[GpuReport] = field(default_factory=list)
    replaces: dict[str, str] = field(default_factory=dict)  # by library
    problems: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return bool(self.gpus) and all(gpu.ok for gpu in self.gpus) and not self.problems


def as_json(node: NodeReport) -> dict[str, Any]:
    return {
        "host": node.host,
        "node": node.slurm_name,
        "ok": node.ok,
        "version": node.version,
        "driver": str(node.driver) if node.driver else None,
        "python": asdict(node.python) if node.python else None,
        **dict.fromkeys(FRAMEWORKS),
        **{name: build_json(build) for name, build in node.builds.items()},
        "gpus": [_gpu_json(gpu) for gpu in node.gpus],
        "replaces": node.replaces,
        "problems": node.problems,
    }


def build_json(build: Build) -> dict[str, Any]:
    return {
        "version": build.version,
        "cuda": str(build.cuda) if build.cuda else None,
        "targets": list(map(str, build.targets)),
    }


def _gpu_json(gpu: GpuReport) -> dict[str, Any]:
    # `checks` has always had one entry for each dtype.
    worst: dict[str, Check] = {}
    for check in gpu.checks:
        other = worst.setdefault(check.dtype, check)
        if check.error / check.limit > other.error / other.limit:
            worst[check.dtype] = check
    return {
        "index": gpu.index,
        "name": gpu.name,
        "ok": gpu.ok,
        **describe(gpu.selection),
        "checks": list(map(_check_json, worst.values())),
        "op_checks": list(map(_check_json, gpu.checks)),
        "seconds": round(gpu.seconds, 2),
    }


def _check_json(check: Check) -> dict[str, Any]:
    return {
        "op": check.op,
        "framework": check.framework,
        "dtype": check.dtype,
        "ok": check.ok,
        "error": float(f"{check.error:.3g}") if math.isfinite(check.error) else None,
        "limit": check.limit,
    }


def as_text(node: NodeReport) -> str:
    facts = "\n".join(f"{label:<11}{value}" for label, value in _node_facts(node).items())
    verdict = [f"Problem: {problem}" for problem in node.problems]
    if node.ok:
        verdict = ["Every GPU passed."]
    return "\n\n".join([facts, *map(_gpu_text, node.gpus), *verdict])


def _node_facts(node: NodeReport) -> dict[str, str]:
    """The report's head: one line for each fact about the node as a whole."""
    facts = {
        "Host": node.host,
        "evoformer": node.version,
        "Driver": f"for CUDA {node.driver}" if node.driver else "unknown",
    }
    if not node.python:
        return facts
    return facts | {
        "Python": f"{node.python.version}, {node.python.path}",
        **dict.fromkeys(node.checked, "cannot be imported"),
        **{
            name: _build_text(build) + ", so not checked" * (name not in node.checked)
            for name, build in node.builds.items()
        },
        "Replaces": f"\n{'':11}".join(node.replaces.values()) or "nothing",
    }


def _build_text(build: Build) -> str:
    if not build.cuda:
        return f"{build.version}, without CUDA"
    return " ".join([f"{build.version}, for CUDA {build.cuda}:", *map(str, build.targets)])


def _gpu_text(gpu: GpuReport) -> str:
    selection = gpu.selection
    lines = [f"GPU {gpu.index}: {gpu.name}, compute capability {selection.capability}"]
    if module := selection.module:
        lines.append(f"  Loads {module.target} ({describe(selection)['code']})")
    else:
        lines.append("  NOT COVERED")
    lines += [f"    {target} {reason}" for target, reason in selection.passed_over.items()]
    if selection.caveat and not gpu.ok:
        lines.append(f"  {selection.caveat}")
    width = max((len(check.title) for check in gpu.checks), default=0)
    lines += [
        f"  {check.title:<{width}}  {check.dtype:<9}{'passed' if check.ok else 'WRONG':<8}"
        f"error {check.error:.1e}, limit {check.limit:.0e}"
        for check in gpu.checks
    ]
    lines.append(f"  Checked in {gpu.seconds:.1f} s" if gpu.checks else "  Not checked")
    return "\n".join(lines)

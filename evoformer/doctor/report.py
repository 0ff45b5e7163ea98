"""What the doctor found on a node, as JSON and as text."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

from evoformer.archs.gpus import Version
from evoformer.doctor.torch_builds import TorchBuild
from evoformer.runtime.coverage import describe
from evoformer.runtime.selector import Selection


@dataclass(frozen=True)
class Check:
    op: str
    dtype: str
    error: float  # infinite where a result is not finite
    limit: float
    where: str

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
    torch: TorchBuild | None = None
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
        "torch": torch_json(node.torch) if node.torch else None,
        "gpus": [_gpu_json(gpu) for gpu in node.gpus],
        "replaces": node.replaces,
        "problems": node.problems,
    }


def torch_json(build: TorchBuild) -> dict[str, Any]:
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
        "torch": _torch_text(node.torch) if node.torch else "cannot be imported",
        "Replaces": f"\n{'':11}".join(node.replaces.values()) or "nothing",
    }


def _torch_text(build: TorchBuild) -> str:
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
    width = max((len(check.op) for check in gpu.checks), default=0)
    lines += [
        f"  {check.op:<{width}}  {check.dtype:<9}{'passed' if check.ok else 'WRONG':<8}"
        f"error {check.error:.1e}, limit {check.limit:.0e}"
        for check in gpu.checks
    ]
    lines.append(f"  Checked in {gpu.seconds:.1f} s" if gpu.checks else "  Not checked")
    return "\n".join(lines)

"""Markdown tables of a run. Every ratio compares figures from that one run."""

import importlib
import statistics
from collections.abc import Iterable
from types import ModuleType
from typing import Any

OURS = "evoformer"
PASSES = ("forward_ms", "train_ms")
_FIRST_OP = "attention"  # that of a saved record which names none

Record = dict[str, Any]
# Op and suite, then case, then implementation.
Index = dict[tuple[str, str], dict[str, dict[str, Record]]]


def index(records: Iterable[Record]) -> Index:
    suites: Index = {}
    for record in records:
        cases = suites.setdefault((op_of(record), record["suite"]), {})
        cases.setdefault(record["case"]["name"], {})[record["implementation"]] = record
    return suites


def op_of(record: Record) -> str:
    return str(record.get("op", _FIRST_OP))


def folder_of(op: str) -> ModuleType:
    """It has the op's AXES, SWEPT, WORK and work(case)."""
    return importlib.import_module(f"benchmarks.{op}")


def names_in(cases: dict[str, dict[str, Record]]) -> list[str]:
    return list(dict.fromkeys(name for records in cases.values() for name in records))


def title(machine: dict[str, Any]) -> str:
    forced = f", {machine['target']} module" if machine["target"] else ""
    return f"{machine['gpu']}, torch {machine['torch']}, {machine['dtype']}{forced}"


def render(run: dict[str, Any]) -> str:
    parts = [f"{title(run['machine'])}. A pair is forward / forward plus backward."]
    for (op, suite), cases in index(run["records"]).items():
        unit, factor = ("host µs per call", 1e3) if suite == "host" else ("ms", 1)
        rows = [_row(folder_of(op), suite, name, cases, factor) for name in cases]
        columns = list(dict.fromkeys(column for row in rows for column in row))
        lines = [
            columns,
            ["---"] * len(columns),
            *([row.get(c, "") for c in columns] for row in rows),
        ]
        parts += [
            f"## {op}: {suite} ({unit})",
            "\n".join(f"| {' | '.join(line)} |" for line in lines),
        ]
        if len(gains := [gain for records in cases.values() if (gain := _gain(records))]) > 1:
            means = map(statistics.geometric_mean, zip(*gains, strict=False))
            parts.append(f"Geometric mean of the speed-ups: {_pair(means)}")
    return "\n\n".join(parts)


def _row(
    op: ModuleType, suite: str, name: str, cases: dict[str, dict[str, Record]], factor: float
) -> dict[str, str]:
    records = cases[name]
    case = next(iter(records.values()))["case"]
    row = {"Case": name, ", ".join(op.AXES): ", ".join(str(case[f]) for f in op.AXES.values())}
    for implementation, record in records.items():
        failed = "failure" in record
        row[implementation] = (
            "fails" if failed else _pair(record[p] * factor for p in PASSES if p in record)
        )
    ours = records.get(OURS)
    if ours is None or "failure" in ours:
        return row
    timed = [p for p in PASSES if p in ours]  # an op may be for prediction alone
    if gain := _gain(records):
        row["Speed-up over the best peer"] = _pair(gain)
    if "floor_ms" in ours:
        row["Forward ÷ floor"] = f"{ours['forward_ms'] / ours['floor_ms']:.3g}"
    if suite == "sweep":
        row[f"ps per {op.WORK}"] = _pair(ours[p] * 1e9 / op.work(case) for p in timed)
    if suite == "models" and "peak_mib" in ours:
        row["Peak MiB"] = f"{ours['peak_mib']:.0f}"
    baseline = cases.get(case["baseline"], {}).get(OURS)
    if baseline and "failure" not in baseline:
        ratios = _pair(ours[p] / baseline[p] for p in timed)
        row["Relative time"] = f"{ratios} of {case['baseline']}"
    return row


def _gain(records: dict[str, Record]) -> list[float] | None:
    """The fastest peer's time over ours, for each pass that a peer has."""
    timed = {name: record for name, record in records.items() if "failure" not in record}
    ours = timed.pop(OURS, None)
    if ours is None or not timed:
        return None
    times = {p: [peer[p] for peer in timed.values() if p in peer] for p in PASSES}
    return [min(theirs) / ours[p] for p, theirs in times.items() if theirs]


def _pair(values: Iterable[float]) -> str:
    return " / ".join(f"{value:.3g}" if value < 999 else f"{value:.0f}" for value in values)

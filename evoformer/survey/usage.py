"""Sums the lines that jobs add to EVOFORMER_LOG."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from evoformer.errors import EvoformerError
from evoformer.survey.model import Problem, Usage
from evoformer.survey.records import optional_text, typed

KEY, FORMAT = "log_format", 1
HEADING = ("Model", "Partition", "GPU", "Module", "Jobs", "Processes", "Idle", "Calls")

_IDLE = (
    "Read the last evoformer line of such a job's standard error, and check that "
    "EVOFORMER_REPLACE includes layers."
)


class Line(NamedTuple):
    """Of one process."""

    kind: tuple[str | None, ...]  # the first four fields of a Usage
    job: str | None
    calls: dict[str, int]


def is_line(record: dict[str, Any]) -> bool:
    return KEY in record


def read_line(record: dict[str, Any]) -> Line:
    if record[KEY] != FORMAT:
        raise EvoformerError(
            f"it has a log line of format {str(record[KEY])[:20]!r}, and this version reads format "
            f"{FORMAT}. Update evoformer."
        )
    return Line(_kind(record), optional_text(record["job"]), _counts(record["calls"]))


def read_row(row: dict[str, Any]) -> Usage:
    model, partition, gpu, module = _kind(row)
    jobs, processes, idle = (typed(row[key], int) for key in ("jobs", "processes", "idle"))
    return Usage(model, partition, gpu, module, jobs, processes, idle, _counts(row["calls"]))


def add_up(lines: Iterable[Line]) -> list[Usage]:
    """The busiest first."""
    kinds = defaultdict(list)
    for line in lines:
        kinds[line.kind].append(line)
    rows = []
    for (model, partition, gpu, module), these in kinds.items():
        calls: Counter[str] = Counter()
        for line in these:
            calls.update(line.calls)
        jobs = len({line.job for line in these} - {None})
        idle = sum(not any(line.calls.values()) for line in these)
        rows.append(Usage(model, partition, gpu, module, jobs, len(these), idle, dict(calls)))
    return sorted(rows, key=lambda row: -row.processes)


def cells(row: Usage) -> list[str]:
    counts = row.jobs, row.processes, row.idle, sum(row.calls.values())
    return [*(text or "-" for text in row[:4]), *(f"{count:,}" for count in counts)]


def find_idle(rows: Iterable[Usage]) -> list[Problem]:
    """Only advice: a job may import a model just to prepare its input."""
    return [
        Problem(
            False,
            _IDLE,
            f"{row.model} was imported by {row.idle:,} process{'es' * (row.idle != 1)} that made "
            "no call.",
            row.partition or "",
        )
        for row in rows
        if row.idle and row.model
    ]


def _kind(record: dict[str, Any]) -> tuple[str | None, ...]:
    return tuple(optional_text(record[key]) for key in ("model", "partition", "gpu", "module"))


def _counts(calls: object) -> dict[str, int]:
    return {name: typed(count, int) for name, count in typed(calls, dict).items()}

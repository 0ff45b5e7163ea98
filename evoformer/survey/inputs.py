"""Tells what each file holds, by its content, and gathers it."""

import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from evoformer.archs import listings, pasted, schedulers, text_files
from evoformer.archs.rows import SAVE_WITH, Row
from evoformer.errors import EvoformerError
from evoformer.survey import health, records, saved, usage
from evoformer.survey.model import Problem, Survey

_FROM_SLURM = re.compile(r"(?:\d+: )?(?:srun|slurmstepd|salloc|sbatch)\b[\w-]*: ")
_SOFTWARE_HINT = "Name software after --software."
_RUN_IT_AGAIN = "Run the doctor again on the nodes that have no report."


@dataclass
class Contents:
    """Of one file."""

    rows: list[Row] = field(default_factory=list)
    reports: list[health.Report] = field(default_factory=list)
    surveys: list[Survey] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)
    log_lines: list[usage.Line] = field(default_factory=list)
    included_files: list[str] = field(default_factory=list)  # by slurm.conf
    stray_lines: int = 0
    is_from_srun: bool = False

    @property
    def has_health(self) -> bool:
        return bool(self.reports or self.problems or self.is_from_srun)


def _take_report(record: dict[str, Any], found: Contents) -> None:
    try:
        found.reports.append(health.read_report(record))
    except records.MALFORMED:
        found.problems.append(_damaged_report(str(record["host"])))


def _take_error(record: dict[str, Any], found: Contents) -> None:
    cause = f"A command could not do its work: {record['error']}"
    found.problems.append(Problem(True, _RUN_IT_AGAIN, cause))


_Record = dict[str, Any]
# For each kind of JSON record: how to know it, and how to keep it.
_KINDS: list[tuple[Callable[[_Record], bool], Callable[[_Record, Contents], None]]] = [
    (health.is_report, _take_report),
    (saved.is_survey, lambda record, found: found.surveys.append(saved.read_survey(record))),
    (lambda record: record.keys() == {"error"}, _take_error),
]


def read_file(path: str) -> Contents:
    try:
        found = read_text(_load(path))
        if not (found.rows or found.surveys or found.has_health or found.log_lines):
            raise EvoformerError(
                "it is not a list of nodes with its heading, the output of `evoformer doctor "
                f"--json`, a saved survey or an EVOFORMER_LOG. {SAVE_WITH} {_SOFTWARE_HINT}"
            )
    except EvoformerError as error:
        raise EvoformerError(f"{path!r}: {error}") from None
    return found


def read_saved(path: str) -> Survey:
    surveys = read_file(path).surveys
    if not surveys:
        raise EvoformerError(f"{path!r} is not a saved survey. Make one with --save.")
    return surveys[-1]


def read_text(text: str) -> Contents:
    if f'"{usage.KEY}"' in text:
        return _read_log(text)
    # A large listing has many lines, and none that needs to be looked at alone.
    is_plain = "{" not in text and "srun" not in text
    is_whole = is_plain or schedulers.is_json_listing(pasted.plain(text[:1024]))
    if is_whole and (rows := listings.read_listing(pasted.plain(text))):
        return Contents(rows, included_files=listings.included_files(text))
    found, lines = Contents(), []
    for record in records.split(text):
        if isinstance(record, dict):
            take = next((take for is_kind, take in _KINDS if is_kind(record)), None)
            if take:
                take(record, found)
            else:
                found.stray_lines += 1
        elif records.is_listing_line(record) and not _FROM_SLURM.match(record):
            lines.append(record)
        elif f'"{saved.KEY}"' in record:
            raise EvoformerError("it is a survey that is cut off or damaged. Save it again.")
        elif cut_off := re.search(r'"host": ?"([^"]*)', record):
            found.problems.append(_damaged_report(cut_off[1]))
            found.stray_lines += 1
        elif _FROM_SLURM.match(record):
            found.is_from_srun = True
            found.stray_lines += 1
        else:
            lines.append(record)
    found.rows = listings.read_listing(pasted.plain("\n".join(lines)))
    found.included_files = listings.included_files(text) if found.rows else []
    found.stray_lines += 0 if found.rows else len(lines)
    return found


def _read_log(text: str) -> Contents:
    """Every user can write to the log, so nothing in it may speak for a node."""
    found = Contents()
    for record in records.split(text):
        if isinstance(record, dict) and usage.is_line(record):
            with contextlib.suppress(*records.MALFORMED):
                found.log_lines.append(usage.read_line(record))
                continue
        found.stray_lines += 1
    return found


def _damaged_report(host: str) -> Problem:
    return Problem(True, _RUN_IT_AGAIN, "The doctor's report is cut off or damaged.", host[:80])


def _load(path: str) -> str:
    if os.path.isdir(path):
        raise EvoformerError(f"it is a folder. Name the files in it. {_SOFTWARE_HINT}")
    try:
        return text_files.read_text_file(path)
    except EvoformerError as error:
        raise EvoformerError(f"{error} {_SOFTWARE_HINT}") from None

"""Puts a survey together: the nodes from files or Slurm, then the software on them."""

import os
import shutil
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import TextIO

from evoformer.archs import gres
from evoformer.archs.gpus import Version
from evoformer.archs.rows import Row
from evoformer.errors import EvoformerError
from evoformer.survey import (
    changes,
    check,
    health,
    hostlist,
    inputs,
    inventory,
    slurm,
    software,
    usage,
)
from evoformer.survey.inventory import Listed
from evoformer.survey.model import Problem, Survey
from evoformer.survey.selection import Selection, refuse_unmatched
from evoformer.survey.summary import counted


def gather_nodes(
    paths: Sequence[str], selection: Selection, request: check.Request | None, log: TextIO
) -> Survey:
    """Slurm is asked for the nodes unless a file lists them."""
    files = {path: inputs.read_file(path) for path in paths}
    rows = [row for found in files.values() for row in found.rows]
    saved = [survey for found in files.values() for survey in found.surveys]
    if saved and (rows or request or len(saved) > 1):
        raise EvoformerError(
            "a saved survey cannot be joined to another, to a list of nodes or to --check. To "
            "compare with it, name it after --since."
        )
    now = datetime.now().astimezone().isoformat(sep=" ", timespec="seconds")
    survey = saved[0] if saved else Survey(now, [])
    is_only_logs = files and all(
        found.log_lines and not found.has_health for found in files.values()
    )
    if not rows and not saved and (request or not is_only_logs):
        rows = slurm.list_rows() if request or not files else _rows_if_any(survey)
    listed = [Listed(node) for node in survey.nodes] or inventory.list_nodes(rows)

    read = set(map(os.path.basename, paths))
    for path, found in files.items():
        survey.file_problems += found.problems
        if unread := [name for name in found.included_files if os.path.basename(name) not in read]:
            cause = f"It includes {', '.join(unread)}, which was not read."
            cure = "Name the included files too, if they define nodes or partitions."
            survey.file_problems.append(Problem(False, cure, cause, path))
        if found.stray_lines:
            survey.notes.append(f"Skipped {counted(found.stray_lines, 'stray line')} in {path}.")
    if any(found.has_health for found in files.values()):
        survey.is_health_asked, known = True, len(listed)
        listed = health.apply_reports(listed, [found.reports for found in files.values()])
        if known and (strangers := hostlist.fold(entry.node.name for entry in listed[known:])):
            survey.notes.append(f"These hosts match no one node of Slurm's: {strangers}.")
    if lines := [line for found in files.values() for line in found.log_lines]:
        survey.usage = usage.add_up(lines)
    if not selection.is_whole:
        listed = _select(survey, listed, selection)
    survey.nodes = [entry.node for entry in listed]
    survey.notes += (foreign := _foreign_notes(listed))
    has_errors = any(problem.is_error for problem in survey.file_problems)
    if not (survey.gpu_nodes or has_errors or survey.usage):
        cure = (
            "If Slurm does not manage this site's GPUs, name a file of `evoformer doctor --json` "
            "lines."
        )
        raise EvoformerError(
            "no node has a GPU of NVIDIA's in its GRES, and no doctor's report shows one. "
            + " ".join([*foreign, cure if selection.is_whole else selection.note])
        )
    if request:
        refuse_unmatched("--wake", request.may.wake, {node.name for node in survey.nodes})
        survey.is_health_asked = True
        survey.nodes = check.check_nodes(listed, request, log)
    return survey


def _select(survey: Survey, listed: list[Listed], selection: Selection) -> list[Listed]:
    nodes = [entry.node for entry in listed]
    if nodes:
        selection.refuse_unknown_names(nodes)
    survey.usage = [row for row in survey.usage if selection.has_partition(row.partition)]
    survey.notes.append(selection.note)
    pairs = zip(listed, selection.narrow(nodes), strict=True)
    return [entry._replace(node=node) for entry, node in pairs if node]


def _foreign_notes(listed: list[Listed]) -> list[str]:
    nodes = defaultdict(list)
    for entry in listed:
        for name in entry.foreign_gpus:
            nodes[name].append(entry.node.name or ",".join(entry.node.partitions))
    return [gres.describe_foreign(name, hostlist.fold(these)) for name, these in nodes.items()]


def _rows_if_any(survey: Survey) -> list[Row]:
    """The doctor's reports alone make a survey too, but cannot show what is missing from them."""
    try:
        return slurm.list_rows()
    except EvoformerError:
        cause = "did not list its nodes" if shutil.which("scontrol") else "is not here"
        survey.notes.append(f"Slurm {cause}, so nodes with no report cannot be named.")
        return []


def judge_software(
    survey: Survey, judge: software.Judge, added_cpus: frozenset[tuple[Version, str]]
) -> None:
    """Under a supposition, the changes are those that it would bring."""
    added: list[software.AddedGpu] = []
    for gpu in survey.added_gpus:
        added += [pair for pair in sorted(added_cpus) if pair[0] == gpu] or [(gpu, None)]
    sites = software.list_sites(survey.nodes, survey.driver, added)
    survey.software, survey.software_problems = judge.judge(sites)
    if survey.driver or survey.added_gpus:
        today = replace(survey, software=judge.judge(software.list_sites(survey.nodes))[0])
        survey.compared_with = "the cluster as it is"
        survey.changes = changes.compare_software(today, survey)

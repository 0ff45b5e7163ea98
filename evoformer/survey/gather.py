"""Puts a survey together: the nodes from files or Slurm, then the software on them."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import TextIO

from evoformer.archs import listings
from evoformer.archs.gpus import Version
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
from evoformer.survey.model import Survey
from evoformer.survey.summary import counted


def gather_nodes(paths: Sequence[str], request: check.Request | None, log: TextIO) -> Survey:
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

    for path, found in files.items():
        survey.file_problems += found.problems
        if found.stray_lines:
            survey.notes.append(f"Skipped {counted(found.stray_lines, 'stray line')} in {path}.")
    if any(found.has_health for found in files.values()):
        survey.is_health_asked, known = True, len(listed)
        listed = health.apply_reports(listed, [found.reports for found in files.values()])
        if known and (strangers := hostlist.fold(entry.node.name for entry in listed[known:])):
            survey.notes.append(f"These hosts match no one node of Slurm's: {strangers}.")
    survey.nodes = [entry.node for entry in listed]
    if lines := [line for found in files.values() for line in found.log_lines]:
        survey.usage = usage.add_up(lines)
    if not (survey.gpu_nodes or survey.file_problems or survey.usage):
        raise EvoformerError(
            "no node has a GPU in its GRES, and no doctor's report shows one. If Slurm does not "
            "manage this site's GPUs, name a file of `evoformer doctor --json` lines."
        )
    if request:
        survey.is_health_asked = True
        survey.nodes = check.check_nodes(listed, request, log)
    return survey


def _rows_if_any(survey: Survey) -> list[listings.Row]:
    """The doctor's reports alone make a survey too, but cannot show what is missing from them."""
    try:
        return slurm.list_rows()
    except EvoformerError:
        cause = "did not list its nodes" if shutil.which("scontrol") else "is not here"
        survey.notes.append(f"Slurm {cause}, so nodes with no report cannot be named.")
        return []


def suppose(survey: Survey, driver: Version | None, added: tuple[Version, ...]) -> None:
    """Replaces the suppositions of a saved survey, and drops what was judged under them."""
    survey.driver, survey.added_gpus = driver, added
    survey.software, survey.software_problems = {}, []


def judge_software(survey: Survey, judge: software.Judge) -> None:
    """Under a supposition, the changes are those that it would bring."""
    sites = software.list_sites(survey.nodes, survey.driver, survey.added_gpus)
    survey.software, survey.software_problems = judge.judge(sites)
    if survey.driver or survey.added_gpus:
        today = replace(survey, software=judge.judge(software.list_sites(survey.nodes))[0])
        survey.compared_with = "the cluster as it is"
        survey.changes = changes.compare_software(today, survey)

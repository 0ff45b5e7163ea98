"""Asks Slurm about its nodes, its settings and the survey's own jobs."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from evoformer.archs import listings
from evoformer.archs.rows import SAVE_WITH, Row
from evoformer.errors import EvoformerError

_ANSWER_SECONDS = 60
_SHOW = ("scontrol", "--all", "--details", "--oneliner", "show")
_CANNOT_VOUCH = "Without that, --check cannot tell that its jobs would harm no one."


class HeldJob(NamedTuple):
    number: str
    node: str
    partitions: list[str]
    qos: str


def list_rows() -> list[Row]:
    """scontrol cuts no field short, and unlike its JSON, this output is alike in every version."""
    cure = f"Run this on a login node, or name a file. {SAVE_WITH}"
    said = _output([*_SHOW, "nodes"], cure)
    if not (rows := listings.read_listing(said)):
        raise EvoformerError(f"scontrol listed no node, and said {last_line(said)!r}. {cure}")
    return rows


def rows_of(names: Sequence[str]) -> list[Row]:
    """Of those that Slurm knows and answers for."""
    try:
        return listings.read_listing(run([*_SHOW, "nodes", ",".join(names)]).stdout)
    except subprocess.TimeoutExpired:
        return []


def settings() -> dict[str, str]:
    said = _output(["scontrol", "show", "config"], _CANNOT_VOUCH)
    return dict(re.findall(r"(?m)^(\w+) *= (.*?) *$", said))


def records(kind: str) -> list[dict[str, str]]:
    """Of partitions or of reservations. Times are in seconds since 1970."""
    lines = _output([*_SHOW, kind], _CANNOT_VOUCH).splitlines()
    found = (dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line)[::-1]) for line in lines)
    return [record for record in found if record]


def preempting_qos() -> dict[str, bool]:
    """For each QOS, whether its jobs may preempt those of any."""
    command = ["sacctmgr", "-nP", "show", "qos", "format=name,preempt,preemptmode"]
    rows = (line.split("|") for line in _output(command, _CANNOT_VOUCH).splitlines())
    return {row[0]: bool(row[1]) or "within" in row[2].lower() for row in rows if len(row) == 3}


def held_jobs(job_name: str) -> list[HeldJob]:
    command = ["squeue", "--all", "--noheader", f"--user={os.getuid()}", f"--name={job_name}"]
    try:
        said = run([*command, "--states=pending", "--format=%i|%n|%P|%q"]).stdout
    except subprocess.TimeoutExpired:
        return []
    rows = (line.split("|") for line in said.splitlines())
    return [HeldJob(row[0], row[1], row[2].split(","), row[3]) for row in rows if len(row) == 4]


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:300]


def environment() -> dict[str, str]:
    """This process's, without what would steer a job or narrow one of Slurm's answers."""
    dropped: tuple[str, ...] = ("SQUEUE_", "SCANCEL_", "SLURM_RESERVATION")
    if "SLURM_JOB_ID" in os.environ:  # as under scrontab: srun would stay inside that job
        dropped += ("SLURM_",)
    kept = ("SLURM_CONF", "SLURM_JWT", "SLURM_CLUSTERS")
    return {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(dropped) or name.startswith(kept)
    }


def run(command: list[str]) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        errors="replace",
        timeout=_ANSWER_SECONDS,
        env=environment() | {"SLURM_TIME_FORMAT": "%s"},
        start_new_session=True,
    )


def _output(command: list[str], cure: str) -> str:
    program = command[0]
    try:
        done = run(command)
    except FileNotFoundError:
        raise EvoformerError(f"Slurm's {program} is not on PATH. {cure}") from None
    except subprocess.TimeoutExpired:
        raise EvoformerError(f"{program} gave no answer in {_ANSWER_SECONDS} s. {cure}") from None
    if done.returncode:
        said = last_line(done.stderr or done.stdout)
        raise EvoformerError(f"`{' '.join(command)}` failed, and said {said!r}. {cure}")
    return done.stdout

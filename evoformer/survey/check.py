"""Chooses the nodes to run the doctor on, and says what became of each."""

import re
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, TextIO

from evoformer.errors import EvoformerError
from evoformer.survey import health, records, slurm
from evoformer.survey.inventory import Listed
from evoformer.survey.model import Health, Node

_LOG_SECONDS = 30
_QUEUED = re.compile(r"queued and waiting|nodes are busy|node not available")
_REFUSED = re.compile(r"Unable to allocate resources.*|srun: (?:unrecognized|invalid).*")
_MIG = re.compile(r"\dg\.\d+gb|\bmig\b", re.IGNORECASE)


class Request(NamedTuple):
    is_every_node: bool
    srun_options: Sequence[str]
    doctor: Sequence[str]
    seconds: int


def check_nodes(listed: list[Listed], request: Request, log: TextIO) -> list[Node]:
    with_gpus = [entry for entry in listed if entry.node.gpus]
    if not all(entry.node.name for entry in with_gpus):
        raise EvoformerError(
            "--check needs the nodes' names, and this listing has none. Name no file, so that "
            "Slurm is asked."
        )
    chosen = _choose(with_gpus, request.is_every_node)
    jobs = {entry.node.name: _job(entry) for entry in chosen}
    show = _progress(len(jobs), request.seconds, log)
    command = [*request.doctor, "--json"]
    try:
        outcomes = slurm.run_jobs(
            list(jobs.values()), request.srun_options, command, request.seconds, show
        )
    finally:
        show(None)
    is_count_ours = not any(
        re.match("--gres=?$|--gres=|--gpus|-G", o) for o in request.srun_options
    )

    def updated(node: Node) -> Node:
        if node.name in outcomes:
            given = jobs[node.name].gpus if is_count_ours else 0
            return _with_outcome(node, outcomes[node.name], given)
        if node.name in jobs:
            return _unchecked(node, Health.SILENT, "the time ran out before its turn")
        if node.gpus and node.health in (Health.NOT_ASKED, Health.NO_REPORT):
            return _unchecked(node, Health.NOT_SAMPLED, "")
        return node

    return [updated(entry.node) for entry in listed]


def _choose(listed: list[Listed], is_every_node: bool) -> list[Listed]:
    """Idle nodes come first, so that none waits behind a busy one."""
    ready = sorted(
        (entry for entry in listed if entry.node.health is not Health.DOWN),
        key=lambda entry: (not entry.is_idle, entry.gpus_in_use, entry.node.name),
    )
    if is_every_node:
        return ready
    kinds: dict[object, Listed] = {}
    for entry in ready:
        # Only their features can tell nodes with unknown GPUs apart.
        is_known = all(gpu.capability for gpu in entry.node.gpus)
        kind = entry.node.partitions, entry.node.gpus, "" if is_known else entry.features
        kinds.setdefault(kind, entry)
    return list(kinds.values())


def _job(entry: Listed) -> slurm.Job:
    """It asks for the GPUs that are free, or else waits for one."""
    free = health.count_gpus(entry.node) - entry.gpus_in_use
    return slurm.Job(entry.node.name, entry.node.partitions, max(1, free))


def _with_outcome(node: Node, outcome: slurm.Outcome, gpus_given: int) -> Node:
    for record in records.split(outcome.stdout):
        if isinstance(record, dict) and record.keys() == {"error"}:
            problem = f"The doctor could not do its work: {record['error']}"
            return node._replace(health=Health.FAILED, detail="", problems=(problem,))
        if isinstance(record, dict) and health.is_report(record):
            try:
                seen = health.read_report(record).seen
            except records.MALFORMED:
                return _unchecked(node, Health.SILENT, "its report is damaged")
            return health.with_report(node, _with_lost_gpus(node, seen, gpus_given))
    if _QUEUED.search(outcome.stderr) and "has been allocated" not in outcome.stderr:
        return _unchecked(node, Health.BUSY, "")
    if refusal := _REFUSED.search(outcome.stderr):
        return _unchecked(node, Health.REFUSED, refusal[0][:300])
    if outcome.timed_out:
        return _unchecked(node, Health.SILENT, "no answer in time")
    # srun's own last words only give the exit status. Without the node's name, like faults join.
    words = re.sub(r"(?m)^srun: .*|^slurmstepd\S*: ", "", outcome.stderr).strip() or outcome.stderr
    return _unchecked(node, Health.SILENT, slurm.last_line(words) or "it printed no report")


def _with_lost_gpus(node: Node, seen: Node, given: int) -> Node:
    count = health.count_gpus(seen)
    # A process sees only one MIG slice, however many it was given.
    if not 0 < count < given or any(_MIG.search(gpu.name) for gpu in node.gpus + seen.gpus):
        return seen
    problem = (
        f"Slurm gave the job {given} GPUs, but the driver shows {count}. Check the node with "
        "nvidia-smi, and its lines in gres.conf."
    )
    return seen._replace(problems=(*seen.problems, problem))


def _unchecked(node: Node, reason: Health, detail: str) -> Node:
    """A failure that a file reported still stands."""
    return node if node.health is Health.FAILED else node._replace(health=reason, detail=detail)


def _progress(total: int, limit: int, log: TextIO) -> Callable[[int | None], None]:
    """A terminal gets one line that is redrawn, until None erases it. A log gets a few lines."""
    start, is_terminal = time.monotonic(), log.isatty()
    shown: object = None

    def show(done: int | None) -> None:
        nonlocal shown
        seconds = int(time.monotonic() - start)
        line = f"Checking nodes: {done} of {total} done, {seconds} of {limit} s"
        if is_terminal and (done, seconds) != shown:
            shown = done, seconds
            print("\r\x1b[K" + ("" if done is None else line), end="", file=log, flush=True)
        elif not is_terminal and done is not None and seconds // _LOG_SECONDS != shown:
            shown = seconds // _LOG_SECONDS
            print(line, file=log, flush=True)

    return show

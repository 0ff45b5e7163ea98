"""Chooses the nodes to run the doctor on, and says what became of each."""

import re
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TextIO

from evoformer.errors import EvoformerError
from evoformer.survey import health, jobs, records, slurm
from evoformer.survey.guard import Guard, Job, Obstacle, Permissions
from evoformer.survey.inventory import Listed
from evoformer.survey.model import Health, Node

_LOG_SECONDS = 30
_QUEUED = re.compile(r"queued and waiting|nodes are busy|node not available")
_REFUSED = re.compile(r"Unable to allocate resources.*|srun: (?:unrecognized|invalid).*")
_MIG = re.compile(r"\dg\.\d+gb|\bmig\b", re.IGNORECASE)
_TOO_LATE = Obstacle(Health.SILENT, "the time ran out before its turn")


class Request(NamedTuple):
    is_every_node: bool
    srun_options: Sequence[str]
    doctor: Sequence[str]
    seconds: int
    may: Permissions


def check_nodes(listed: list[Listed], request: Request, log: TextIO) -> list[Node]:
    with_gpus = [entry for entry in listed if entry.node.gpus]
    _refuse_out_of_reach(with_gpus, request.srun_options)
    jobs.require_programs()
    wanted = [entry for entry in with_gpus if entry.node.health is not Health.DOWN]
    guard = Guard(wanted, request.srun_options, request.may, jobs.longest_life(request.seconds))
    plans = guard.plan([entry.node.name for entry in wanted])
    names = list(plans) if request.is_every_node else _sample(wanted, plans, guard.now)
    barred = {name: plan for name in names if isinstance(plan := plans[name], Obstacle)}
    chosen = sorted(set(names) - barred.keys(), key=lambda name: _cost(guard.now[name]))
    show = _progress(len(chosen), request.seconds, log)
    command = [*request.doctor, "--json"]
    try:
        results = jobs.run_jobs(chosen, guard, request.srun_options, command, request.seconds, show)
    finally:
        show(None)
    results = dict.fromkeys(chosen, _TOO_LATE) | barred | results
    is_count_ours = not any(
        re.match("--gres=?$|--gres=|--gpus|-G", o) for o in request.srun_options
    )

    def updated(node: Node) -> Node:
        if now := guard.now.get(node.name):
            node = node._replace(cpu=now.node.cpu or node.cpu)
        result = results.get(node.name)
        if isinstance(result, Obstacle):
            return _unchecked(node, *result)
        if result:
            return _with_outcome(node, result, result.job.gpus if is_count_ours else 0)
        if node.gpus and node.health in (Health.NOT_ASKED, Health.NO_REPORT):
            return _unchecked(node, Health.NOT_SAMPLED, "")
        return node

    return [updated(entry.node) for entry in listed]


def _refuse_out_of_reach(listed: list[Listed], srun_options: Sequence[str]) -> None:
    """The guard asks one Slurm about nodes by name, so the jobs must go there too."""
    if not all(entry.node.name for entry in listed):
        raise EvoformerError(
            "--check needs the nodes' names, and this listing has none. Name no file, so that "
            "Slurm is asked."
        )
    has_clusters = len({entry.cluster for entry in listed} - {""}) > 1
    if has_clusters or any(re.match("-M|--clusters?(?:=|$)", option) for option in srun_options):
        raise EvoformerError(
            "--check reaches one cluster at a time. Name it in SLURM_CLUSTERS, and not in --srun "
            "or in a file."
        )


def _sample(
    listed: list[Listed], plans: dict[str, Job | Obstacle], now: dict[str, Listed]
) -> list[str]:
    """One node of each kind, an idle one if there is any. All of them if none may be checked."""
    # A node that has not started has no known CPU type. It is taken to be like its fellows.
    cpus = {(e.node.partitions, e.node.gpus): e.node.cpu for e in listed if e.node.cpu}
    kinds = defaultdict(list)
    for entry in listed:
        node = entry.node
        cpu = node.cpu or cpus.get((node.partitions, node.gpus))
        # Only their features can tell nodes with unknown GPUs apart.
        features = "" if all(gpu.capability for gpu in node.gpus) else entry.features
        kinds[node.partitions, node.gpus, cpu, features].append(node.name)
    chosen = []
    for names in kinds.values():
        free = [name for name in names if not isinstance(plans[name], Obstacle)]
        chosen += [min(free, key=lambda name: _cost(now[name]))] if free else names
    return chosen


def _cost(entry: Listed) -> tuple[bool, bool, int, str]:
    """Idle nodes come first, so that none waits behind a busy one."""
    return entry.is_powered_down, not entry.is_idle, entry.gpus_in_use, entry.node.name


def _with_outcome(node: Node, outcome: jobs.Outcome, gpus_given: int) -> Node:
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

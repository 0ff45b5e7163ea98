"""Keeps a check from preempting a job, waking a node or entering a reservation."""

import itertools
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from evoformer.survey import health, hostlist, inventory, preemption, slurm
from evoformer.survey.inventory import Listed
from evoformer.survey.model import Health

_RESERVED = re.compile(r"reserved|maint")
_NAMES_AT_ONCE = 256


class Obstacle(NamedTuple):
    reason: Health
    detail: str = ""


class Job(NamedTuple):
    partitions: tuple[str, ...]
    gpus: int


class Permissions(NamedTuple):
    """What the admin asked for by name."""

    wake: tuple[str, ...] = ()  # ranges of nodes
    preempt: bool = False


class Guard:
    """It goes by what Slurm says now, since a listing in a file may be weeks old."""

    def __init__(
        self, wanted: list[Listed], srun_options: Sequence[str], may: Permissions, seconds: int
    ) -> None:
        """`seconds` is the longest that a job could take to start and end."""
        self._chosen_partitions = {entry.node.name: entry.node.partitions for entry in wanted}
        self._may_wake = set(hostlist.expand(",".join(may.wake)))
        self._preemption = preemption.Preemption() if may.preempt else preemption.ask_slurm()
        self._reservations = _reservations_by_node(time.time() + seconds)
        self._named_reservations = _named_reservations(srun_options)
        self.now: dict[str, Listed] = {}

    @property
    def holds_jobs(self) -> bool:
        """The site's options and its plugins can move a job, so only Slurm can say where it is."""
        return self._preemption.is_on

    def plan(self, names: Sequence[str]) -> dict[str, Job | Obstacle]:
        """Looks at these nodes afresh."""
        if not names:
            return {}
        rows = slurm.list_rows() if len(names) > _NAMES_AT_ONCE else slurm.rows_of(names)
        found = {entry.node.name: entry for entry in inventory.list_nodes(rows)}
        self.now |= found
        unknown = Obstacle(Health.REFUSED, "scontrol does not show it")
        return {name: self._plan(found[name]) if name in found else unknown for name in names}

    def obstacle_to(self, job: slurm.HeldJob) -> Obstacle | None:
        reason = self._preemption.why_not(job, self.now[job.node].node.partitions)
        return Obstacle(Health.COULD_PREEMPT, reason) if reason else None

    def _plan(self, entry: Listed) -> Job | Obstacle:
        node = entry.node
        if node.health is Health.DOWN:
            return Obstacle(Health.DOWN, node.detail)
        if entry.is_powered_down and node.name not in self._may_wake:
            return Obstacle(Health.POWERED_DOWN)
        reservations = self._reservations.get(node.name, [])
        is_reserved = reservations or _RESERVED.search(entry.state)
        if is_reserved and self._named_reservations.isdisjoint(reservations):
            return Obstacle(Health.RESERVED, ", ".join(reservations))
        reasons = {p: self._preemption.why_not_through(p, node.partitions) for p in node.partitions}
        harmless = tuple(partition for partition, reason in reasons.items() if not reason)
        if reasons and not harmless:
            return Obstacle(Health.COULD_PREEMPT, min(filter(None, reasons.values())))
        chosen = tuple(name for name in harmless if name in self._chosen_partitions[node.name])
        # It asks for the GPUs that are free, or else waits for one.
        return Job(chosen or harmless, max(1, health.count_gpus(node) - entry.gpus_in_use))


def _reservations_by_node(until: float) -> dict[str, list[str]]:
    """Naming none is not enough: a magnetic reservation draws in any job of its users."""
    found: dict[str, list[str]] = {}
    for record in slurm.records("reservations"):
        start = record.get("StartTime", "")
        if "ReservationName" in record and not (start.isdecimal() and int(start) > until):
            for name in hostlist.expand(record.get("Nodes", "")):
                found.setdefault(name, []).append(record["ReservationName"])
    return found


def _named_reservations(options: Sequence[str]) -> set[str]:
    words = [word for option in options for word in option.split("=", 1)]
    values = [value for name, value in itertools.pairwise(words) if name == "--reservation"]
    return {name for value in values for name in value.split(",")}

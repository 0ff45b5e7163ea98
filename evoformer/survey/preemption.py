"""Which jobs Slurm would let stop or suspend others.

No option of srun's forbids that, and a node that is idle now can be full when the job arrives. So
a job is harmless only if Slurm's settings rank it above no job that could be on its node.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from evoformer.audit.policy import listed
from evoformer.survey import slurm

_NO_PLUGIN = ("preempt/none", "(null)", "none")
_BY_TIER, _BY_QOS = "preempt/partition_prio", "preempt/qos"


class _Partition(NamedTuple):
    tier: int
    can_be_preempted: bool
    shares_by_turns: bool  # gang scheduling suspends one of its jobs to run another


@dataclass(frozen=True)
class Preemption:
    plugin: str | None = None
    is_gang: bool = False
    partitions: dict[str, _Partition] = field(default_factory=dict)
    preempting_qos: dict[str, bool] = field(default_factory=dict)

    @property
    def is_on(self) -> bool:
        return bool(self.plugin or self.is_gang)

    def why_not_through(self, partition: str, of_node: Iterable[str]) -> str | None:
        """A clause, if a job in this partition could displace one in any of its node's."""
        if self.plugin not in (None, _BY_TIER, _BY_QOS):
            return f"the rules of {self.plugin} are not known"
        if not self.is_gang and self.plugin != _BY_TIER:
            return None
        if unknown := sorted({partition, *of_node} - self.partitions.keys()):
            return f"the tier of the partition {unknown[0]} is not known"
        own = self.partitions[partition]
        if own.shares_by_turns:
            return f"jobs in the partition {partition} take turns on a CPU"
        others = {name: self.partitions[name] for name in of_node}
        below = [name for name, p in others.items() if p.can_be_preempted and p.tier < own.tier]
        return f"the partition {partition} outranks {listed(below, 4)}" if below else None

    def why_not(self, job: slurm.HeldJob, of_node: Sequence[str]) -> str | None:
        if self.plugin == _BY_QOS and self.preempting_qos.get(job.qos, True):
            meek = sorted(name for name, preempts in self.preempting_qos.items() if not preempts)
            rest = f", unlike {listed(meek, 4)}" if meek else ""
            return f"the QOS {job.qos} may preempt others{rest}"
        reasons = (self.why_not_through(partition, of_node) for partition in job.partitions)
        return next(filter(None, reasons), None)


def ask_slurm() -> Preemption:
    settings = slurm.settings()
    plugin = settings.get("PreemptType", "a PreemptType that Slurm does not show")
    is_gang = "GANG" in settings.get("PreemptMode", "").upper()
    if plugin in _NO_PLUGIN and not is_gang:
        return Preemption()
    partitions = {}
    for record in slurm.records("partitions"):
        if record.get("PriorityTier", "").isdecimal():
            sharing = record.get("OverSubscribe", "")
            partitions[record["PartitionName"]] = _Partition(
                int(record["PriorityTier"]),
                is_gang or record.get("PreemptMode") != "OFF",
                is_gang and sharing.startswith("FORCE") and sharing != "FORCE:1",
            )
    qos = slurm.preempting_qos() if plugin == _BY_QOS else {}
    return Preemption(None if plugin in _NO_PLUGIN else plugin, is_gang, partitions, qos)

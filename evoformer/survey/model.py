"""What a survey knows. Every other module here fills these records in, or shows them."""

import enum
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from evoformer.archs.gpus import Version
from evoformer.doctor.builds import Build

NO_PARTITION = "(none)"


class Health(enum.Enum):
    """All but the first two mean that the node was not checked."""

    FAILED = "failed"
    PASSED = "passed"
    DOWN = "down"
    POWERED_DOWN = "powered down"
    RESERVED = "reserved"
    COULD_PREEMPT = "could preempt"
    BUSY = "busy"
    SILENT = "silent"
    REFUSED = "refused"
    NO_REPORT = "no report"
    NOT_SAMPLED = "not sampled"
    NOT_ASKED = "not asked"

    @property
    def is_checked(self) -> bool:
        return self in (Health.PASSED, Health.FAILED)

    @property
    def summary(self) -> str:
        return self.value if self.is_checked else "not checked"


class Gpu(NamedTuple):
    name: str
    capability: Version | None  # None if it is unknown
    number: int = 1

    @property
    def label(self) -> str:
        if not self.capability:
            return f"unknown ({self.name})" if self.name else "unknown"
        return f"{self.name} ({self.capability})" if self.name else str(self.capability)


class Node(NamedTuple):
    name: str  # empty where a listing gives only a partition's GPUs
    partitions: tuple[str, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    health: Health = Health.NOT_ASKED
    detail: str = ""  # why it was not checked, or how far
    driver: Version | None = None
    torch: Build | None = None
    version: str | None = None  # evoformer's
    problems: tuple[str, ...] = ()
    cpu: str | None = None  # its type, such as x86_64

    @property
    def hardware(self) -> str:
        return ", ".join(f"{gpu.number} x {gpu.label}" for gpu in self.gpus) or "none"


class Status(enum.Enum):
    """From best to worst."""

    OK = "ok"
    WARNING = "warning"
    UNKNOWN = "unknown"
    FAILS = "fails"


class Gap(NamedTuple):
    """A finding of the audit, on the nodes of one partition that share a GPU and a driver."""

    gpu: str
    driver: str | None
    nodes: str
    rule: str
    is_error: bool
    message: str


class Cell(NamedTuple):
    status: Status
    label: str  # such as "machine code", "PTX" or "no code"
    affected: int  # the nodes that have this status
    total: int
    gaps: tuple[Gap, ...]
    waivers: tuple[str, ...] = ()  # the site's reasons for the findings that it accepts

    @property
    def scope(self) -> str:
        return (
            f" on {self.affected:,} of {self.total:,} nodes" if self.affected < self.total else ""
        )


class Problem(NamedTuple):
    is_error: bool
    cure: str
    cause: str
    where: str = ""


class Change(NamedTuple):
    what: str
    where: str


class Usage(NamedTuple):
    """The processes in the logs that are alike in the first four of these."""

    model: str | None
    partition: str | None
    gpu: str | None
    module: str | None
    jobs: int
    processes: int
    idle: int  # those that made no call
    calls: dict[str, int]


@dataclass
class Survey:
    created: str
    nodes: list[Node]
    is_health_asked: bool = False
    driver: Version | None = None  # what if every node had it
    added_gpus: tuple[Version, ...] = ()
    software: dict[str, dict[str, Cell]] = field(default_factory=dict)  # by package and partition
    software_problems: list[Problem] = field(default_factory=list)  # those of no cell
    file_problems: list[Problem] = field(default_factory=list)  # such as a damaged report
    notes: list[str] = field(default_factory=list)
    usage: list[Usage] = field(default_factory=list)
    compared_with: str | None = None
    changes: list[Change] = field(default_factory=list)

    @property
    def gpu_nodes(self) -> list[Node]:
        return [node for node in self.nodes if node.gpus or node.health.is_checked]


def group_alike(nodes: list[Node]) -> dict[Node, list[str]]:
    """The names of the nodes that are the same in all else."""
    groups = defaultdict(list)
    for node in nodes:
        groups[node[1:]].append(node.name)
    return {Node._make(("", *facts)): names for facts, names in groups.items()}

"""Joins the rows of Slurm's listings into one record for each node."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from evoformer.archs import gres
from evoformer.archs.listings import Row
from evoformer.survey import hostlist
from evoformer.survey.model import Gpu, Health, Node

# As scontrol and both of sinfo's styles spell them. A star means that the node does not respond.
_DOWN = re.compile(
    r"(?<![a-z_])(?:down|drain|drng|fail|inval|futu?r|unk|not_responding|no_respond|error)|\*"
)


class Listed(NamedTuple):
    """A node, with what it takes to reach it."""

    node: Node
    host: str = ""
    features: str = ""
    is_idle: bool = True
    gpus_in_use: int = 0


@dataclass
class _Facts:
    row: Row
    partitions: set[str] = field(default_factory=set)
    parts: list[str] = field(default_factory=list)


def list_nodes(rows: Iterable[Row]) -> list[Listed]:
    """Where rows disagree about a node, the later one counts."""
    named: dict[str, _Facts] = {}
    unnamed: dict[tuple[str, ...], _Facts] = {}
    for row in rows:
        names = hostlist.expand(row.nodes or row.host)
        for name in names:
            _add(named.setdefault(name, _Facts(Row())), row)
        if not names and row.gres:
            key = () if row.is_part else (row.partitions, repr(_gpus(row.gres, row.features)))
            # One state cannot stand for all of a partition's nodes.
            _add(unnamed.setdefault(key, _Facts(Row())), row._replace(state=""))
        hostlist.refuse_too_many(len(named))
    covered = {partition for facts in named.values() for partition in facts.partitions}
    return [_listed(name, facts) for name, facts in named.items()] + [
        _listed("", facts) for facts in unnamed.values() if not facts.partitions & covered
    ]


def _add(facts: _Facts, row: Row) -> None:
    if row.is_part:
        facts.parts.append(row.gres)
        return
    facts.partitions.update(name.rstrip("*") for name in row.partitions.split(",") if name)
    facts.row = Row._make(new or old for new, old in zip(row, facts.row, strict=True))


def _listed(name: str, facts: _Facts) -> Listed:
    row, state = facts.row, facts.row.state.lower()
    gpus = _gpus(row.gres, row.features)
    if facts.parts and not (gpus and all(gpu.capability for gpu in gpus)):
        gpus = _gpus(",".join(facts.parts), row.features)
    node = Node(name, tuple(sorted(facts.partitions)), gpus)
    if _DOWN.search(state):
        detail = f"{state} ({row.reason})" if row.reason else state
        node = node._replace(health=Health.DOWN, detail=detail)
    in_use = gres.count_gpus(row.gres_used).total()
    return Listed(node, row.host, row.features, state in ("", "idle"), in_use)


@functools.lru_cache(maxsize=4096)
def _gpus(resources: str, features: str) -> tuple[Gpu, ...]:
    gpus = []
    for gpu in gres.gpus_of(resources, features):
        capabilities = {target.capability for target in gpu.targets}
        capability = capabilities.pop() if len(capabilities) == 1 else None
        gpus.append(Gpu(gpu.name, capability, gpu.number))
    return tuple(sorted(gpus, key=lambda gpu: gpu.name))

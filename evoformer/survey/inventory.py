"""Joins the rows of listings into one record for each node."""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from evoformer.archs import cpus, gres
from evoformer.archs.rows import EVERY_NODE, Row
from evoformer.errors import EvoformerError
from evoformer.survey import hostlist
from evoformer.survey.model import Gpu, Health, Node

# As scontrol, both of sinfo's styles and PBS spell them.
_DOWN = re.compile(r"(?<![a-z_])(?:down|drain|drng|fail|inval|futu?r|unk|error|offline)")
_NOT_RESPONDING = re.compile(r"not_responding|no_respond|\*")
_POWERED_DOWN = re.compile(r"power|pow_|[~#%!]")  # or on its way down or up


class Listed(NamedTuple):
    """A node, with what it takes to reach it."""

    node: Node
    host: str = ""
    features: str = ""
    state: str = ""
    gpus_in_use: int = 0
    cluster: str = ""
    foreign_gpus: tuple[str, ...] = ()  # other makers'

    @property
    def is_idle(self) -> bool:
        return self.state in ("", "idle", "idle+cloud")

    @property
    def is_powered_down(self) -> bool:
        return bool(_POWERED_DOWN.search(self.state))


@dataclass
class _Facts:
    row: Row
    partitions: set[str] = field(default_factory=set)
    parts: list[str] = field(default_factory=list)


def list_nodes(rows: Sequence[Row]) -> list[Listed]:
    """Where rows disagree about a node, the later one counts, unless that would lose a GPU."""
    named: dict[str, _Facts] = {}
    unnamed: dict[tuple[str, ...], _Facts] = {}
    has_clusters = len({row.cluster for row in rows} - {""}) > 1
    for row in sorted(rows, key=lambda row: row.nodes == EVERY_NODE):
        names = list(named) if row.nodes == EVERY_NODE else hostlist.expand(row.nodes or row.host)
        if has_clusters and row.cluster:
            names = [f"{row.cluster}:{name}" for name in names]
            partitions = (f"{row.cluster}:{name}" for name in row.partitions.split(",") if name)
            row = row._replace(partitions=",".join(partitions))
        for name in names:
            _add(name, named.setdefault(name, _Facts(Row())), row)
        if not names and row.gres:
            key = () if row.is_part else (row.partitions, repr(_gpus(row.gres, row.features)))
            # One state cannot stand for all of a partition's nodes.
            _add("", unnamed.setdefault(key, _Facts(Row())), row._replace(state=""))
        hostlist.refuse_too_many(len(named))
    covered = {partition for facts in named.values() for partition in facts.partitions}
    return [_listed(name, facts) for name, facts in named.items()] + [
        _listed("", facts) for facts in unnamed.values() if not facts.partitions & covered
    ]


def _add(name: str, facts: _Facts, row: Row) -> None:
    if row.is_part:
        facts.parts.append(row.gres)
        return
    if facts.row.gres and row.gres:
        was, now = (
            {gpu.capability for gpu in _gpus(one.gres, one.features)} for one in (facts.row, row)
        )
        if None not in was | now and was != now:
            raise EvoformerError(
                f"{name!r} is listed with both {facts.row.gres!r} and {row.gres!r}. Survey each "
                "cluster alone, or name only the newer listing."
            )
    facts.partitions.update(name.rstrip("*") for name in row.partitions.split(",") if name)
    facts.row = Row._make(new or old for new, old in zip(row, facts.row, strict=True))


def _listed(name: str, facts: _Facts) -> Listed:
    row, state = facts.row, facts.row.state.lower()
    resources = row.gres
    known = gres.gpus_of(resources, row.features)
    if facts.parts and not (known and all(gpu.is_one_product for gpu in known)):
        resources = ",".join(facts.parts)
    cpu = cpus.of_node(row.cpu, resources, row.features)
    node = Node(name, tuple(sorted(facts.partitions)), _gpus(resources, row.features), cpu=cpu)
    if _DOWN.search(state) or (_NOT_RESPONDING.search(state) and not _POWERED_DOWN.search(state)):
        detail = f"{state} ({row.reason})" if row.reason else state
        node = node._replace(health=Health.DOWN, detail=detail)
    in_use = gres.count_gpus(row.gres_used).total()
    foreign = tuple(gpu.name for gpu in gres.gpus_of(resources, row.features) if gpu.is_foreign)
    return Listed(node, row.host, row.features, state, in_use, row.cluster, foreign)


@functools.lru_cache(maxsize=4096)
def _gpus(resources: str, features: str) -> tuple[Gpu, ...]:
    gpus = []
    for gpu in gres.gpus_of(resources, features):
        capabilities = {target.capability for target in gpu.targets}
        capability = capabilities.pop() if len(capabilities) == 1 else None
        if not gpu.is_foreign:
            gpus.append(Gpu(gpu.name, capability, gpu.number))
    return tuple(sorted(gpus, key=lambda gpu: gpu.name))

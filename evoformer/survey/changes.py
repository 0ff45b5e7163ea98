"""What differs between two surveys."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from evoformer.survey import hostlist
from evoformer.survey.model import Cell, Change, Health, Node, Status, Survey
from evoformer.survey.problems import short_names

# Known only for nodes that were checked.
_VERSIONS: dict[str, Callable[[Node], str | None]] = {
    "driver": lambda node: str(node.driver) if node.driver else None,
    "torch": lambda node: node.torch.version if node.torch else None,
    "evoformer": lambda node: node.version,
}
_UNREMARKABLE = (Health.PASSED, Health.NOT_SAMPLED, Health.NOT_ASKED)


def compare(old: Survey, new: Survey) -> list[Change]:
    """Software is compared only if both surveys judged some."""
    changes = compare_software(old, new) if old.software and new.software else []
    before, after = _by_name(old), _by_name(new)
    places = defaultdict(list)
    for name in before | after:
        for what in _of_node(before.get(name), after.get(name)):
            places[what].append(name)
    changes += [Change(what, hostlist.fold(names)) for what, names in sorted(places.items())]
    return changes + list(_of_samples(before, after))


def compare_software(old: Survey, new: Survey) -> list[Change]:
    """What has come to fail is listed first."""
    names = short_names(old.software | new.software)
    worse: list[Change] = []
    others = []
    for path, name in names.items():
        if path not in new.software or path not in old.software:
            others.append(Change("package added" if path in new.software else "package gone", name))
        places = defaultdict(list)
        for partition, cell in new.software.get(path, {}).items():
            earlier = old.software.get(path, {}).get(partition)
            if _state(earlier) != _state(cell) and (earlier or cell.status is not Status.OK):
                places[cell.status, _state(earlier), _state(cell)].append(partition)
        for (status, was, now), partitions in places.items():
            what = f"{name}: {was} -> {now}" if was else f"{name}: {now}"
            (worse if status is Status.FAILS else others).append(
                Change(what, ", ".join(partitions))
            )
    return worse + others


def _state(cell: Cell | None) -> str:
    if not cell:
        return ""
    gpus = ", ".join(sorted({gap.gpu for gap in cell.gaps if gap.is_error}))
    return (f"fails on {gpus}" if gpus else cell.label) + (", on some nodes" if cell.scope else "")


def _by_name(survey: Survey) -> dict[str, Node]:
    return {
        node.name or f"{'+'.join(node.partitions)} ({node.hardware})": node for node in survey.nodes
    }


def _of_node(old: Node | None, new: Node | None) -> Iterator[str]:
    if not old or not new:
        node = new or old
        if node and node.gpus:
            yield f"{'added' if new else 'removed'}, with {node.hardware}"
        return
    if not old.gpus and not new.gpus:
        return
    if old.partitions != new.partitions:
        was, now = (",".join(node.partitions) or "none" for node in (old, new))
        yield f"partitions: {was} -> {now}"
    if _gpus_differ(old, new):
        yield f"GPUs: {old.hardware} -> {new.hardware}"
    for name, version_of in _VERSIONS.items():
        if version_of(old) and version_of(new) and version_of(old) != version_of(new):
            yield f"{name}: {version_of(old)} -> {version_of(new)}"
    if old.health != new.health and not {old.health, new.health}.issubset(_UNREMARKABLE):
        was, now = (
            "up" if node.health in _UNREMARKABLE[1:] and Health.DOWN in (old.health, new.health)
            else node.health.value
            for node in (old, new)
        )  # fmt: skip
        yield f"health: {was} -> {now}"
    elif old.problems != new.problems:
        yield "health: still failed, for another reason"


def _gpus_differ(old: Node, new: Node) -> bool:
    """Learning what an unknown GPU is changes no GPU."""
    if all(gpu.capability for gpu in old.gpus + new.gpus):
        return old.gpus != new.gpus
    return sum(gpu.number for gpu in old.gpus) != sum(gpu.number for gpu in new.gpus)


def _of_samples(before: dict[str, Node], after: dict[str, Node]) -> Iterator[Change]:
    """Each survey may have checked other nodes of a kind, so that no one node shows a change."""
    kinds = defaultdict(list)
    for name, node in after.items():
        if name in before:
            kinds[node.partitions, node.hardware].append((before[name], node))
    for (partitions, hardware), pairs in kinds.items():
        for name, version_of in _VERSIONS.items():
            versions = [(version_of(old), version_of(new)) for old, new in pairs]
            was, now = (
                ", ".join(sorted(set(filter(None, s)))) for s in zip(*versions, strict=True)
            )
            if was and now and was != now and not any(a and b and a != b for a, b in versions):
                where = f"the nodes checked in {','.join(partitions)} with {hardware}"
                yield Change(f"{name}: {was} -> {now}", where)

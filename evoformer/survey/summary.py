"""The sentences and the table of kinds that the text and the page both show."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from evoformer.survey import hostlist
from evoformer.survey.model import (
    NO_PARTITION,
    Health,
    Problem,
    Status,
    Survey,
    group_alike,
)
from evoformer.survey.problems import short_names
from evoformer.survey.software import list_sites

HEADING = ("Partition", "GPUs", "Driver", "torch", "Health", "Nodes")


class Kind(NamedTuple):
    cells: tuple[str, ...]  # under HEADING
    has_failure: bool
    has_passed: bool  # every node of it


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def list_kinds(survey: Survey) -> list[Kind]:
    kinds: dict[tuple[str, ...], list[tuple[Health, str]]] = defaultdict(list)
    for node, names in group_alike(survey.gpu_nodes).items():
        key = (
            ",".join(node.partitions) or NO_PARTITION,
            (node.hardware if node.gpus else "none seen") + _unusual_cpu(node.cpu),
            str(node.driver or "?"),
            node.torch.version if node.torch else "?",
        )
        kinds[key] += [(node.health, name) for name in names]
    rows = []
    for facts, members in sorted(kinds.items()):
        healths = [health for health, _ in members]
        nodes = hostlist.fold(name for _, name in members)
        cells = (*facts, _tally(healths) if nodes else "not checked", nodes or "(not listed)")
        rows.append(Kind(cells, Health.FAILED in healths, set(healths) == {Health.PASSED}))
    return rows


def describe_cluster(survey: Survey) -> str:
    nodes = survey.gpu_nodes
    if survey.usage and not nodes:
        return f"The logs hold {counted(sum(row.processes for row in survey.usage), 'line')}."
    partitions = {partition for node in nodes for partition in node.partitions}
    within = f" in {counted(len(partitions), 'partition')}" if partitions else ""
    named = [node for node in nodes if node.name]
    if not named:
        return f"{counted(len(nodes), 'kind')} of GPU node{within}."
    others = len(survey.nodes) - len(nodes)
    rest = f" No NVIDIA GPU is listed for {counted(others, 'other node')}." if others else ""
    tally = _tally(node.health for node in named)
    return f"{counted(len(named), 'GPU node')}{within}: {tally}.{rest}"


def describe_what_if(survey: Survey) -> str:
    parts = [f"every driver were for CUDA {survey.driver}"] if survey.driver else []
    if gpus := ", ".join(map(str, survey.added_gpus)):
        parts.append(f"there were GPUs of compute capability {gpus}")
    return f"What if {' and '.join(parts)}?" if parts else ""


def describe_software(survey: Survey) -> str:
    if not survey.software:
        return ""
    worst = Counter(
        max((cell.status for cell in cells.values()), key=list(Status).index, default=Status.OK)
        for cells in survey.software.values()
    )
    words = {
        Status.FAILS: "failing on some partition",
        Status.UNKNOWN: "not judged on an unknown GPU",
        Status.WARNING: "with warnings",
        Status.OK: "fit for every partition",
    }
    parts = [f"{worst[status]:,} {text}" for status, text in words.items() if worst[status]]
    return f"{counted(len(survey.software), 'package')}: {', '.join(parts)}."


def describe_verdict(survey: Survey, problems: list[Problem]) -> str:
    if errors := sum(problem.is_error for problem in problems):
        return f"FAILED: {counted(errors, 'problem')}."
    unchecked = sum(not node.health.is_checked for node in survey.gpu_nodes)
    if not survey.is_health_asked:
        return "No problem was found, but no node was checked. --check kinds runs the doctor."
    if unchecked:
        return f"Passed, with {counted(unchecked, 'node')} not checked. --check all covers them."
    return "Passed."


def list_notes(survey: Survey) -> list[str]:
    partly: dict[str, list[str]] = defaultdict(list)
    drivers = defaultdict(set)
    alike = group_alike(survey.gpu_nodes)
    for node, names in alike.items():
        if node.health.is_checked and node.detail:
            partly[node.detail] += names
        if node.driver:
            drivers[node.partitions, node.gpus].add(node.driver)
    behind = [
        name
        for node, names in alike.items()
        if node.driver and node.driver < max(drivers[node.partitions, node.gpus])
        for name in names
    ]
    notes = [f"The doctor saw {seen} on {hostlist.fold(names)}." for seen, names in partly.items()]
    if behind:
        notes.insert(
            0, f"These have an older driver than others of their kind: {hostlist.fold(behind)}."
        )
    if survey.software:
        added = [(gpu, None) for gpu in survey.added_gpus]
        sites = list_sites(survey.nodes, survey.driver, added)
        if blind := [name for name in sites if not all(site.driver for site in sites[name])]:
            notes.append(
                "Software was judged for any driver where none is known; --check or --driver gives "
                f"one. Partitions: {', '.join(blind)}."
            )
        real = {name: these for name, these in sites.items() if any(s.names for s in these)}
        if blind := [name for name in real if not all(site.cpu for site in real[name])]:
            notes.append(
                "Software was judged for any CPU type where none is known; `scontrol show nodes` "
                f"gives it. Partitions: {', '.join(blind)}."
            )
    return [*notes, *survey.notes, *_waiver_notes(survey)]


def _waiver_notes(survey: Survey) -> list[str]:
    partitions = defaultdict(list)
    for path, name in short_names(survey.software).items():
        for partition, cell in survey.software[path].items():
            for reason in cell.waivers:
                partitions[name, reason].append(partition)
    return [
        f"{name} is waived on {', '.join(these)}: {reason}"
        for (name, reason), these in partitions.items()
    ]


def _unusual_cpu(cpu: str | None) -> str:
    return "" if cpu in (None, "x86_64") else f", {cpu}"


def _tally(healths: Iterable[Health]) -> str:
    counts = Counter(health.summary for health in healths)
    words = "passed", "failed", "not checked"
    return ", ".join(f"{counts[word]:,} {word}" for word in words if counts[word])

"""Reads the doctor's reports, and gives each to its node."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from evoformer.archs import cpus
from evoformer.survey import records
from evoformer.survey.inventory import Listed
from evoformer.survey.model import Gpu, Health, Node

_GPU_LABEL = re.compile(r"^GPU \d+ \(.*?\): ")


class Report(NamedTuple):
    host: str
    seen: Node  # its name is Slurm's, which 0.1.0 did not record


def is_report(record: dict[str, Any]) -> bool:
    return "host" in record and "problems" in record


def read_report(record: dict[str, Any]) -> Report:
    gpus = Counter(
        (records.typed(gpu["name"], str), records.version(gpu["capability"]))
        for gpu in record["gpus"]
    )
    # Without its number, one fault of eight GPUs is one problem.
    problems = tuple(
        dict.fromkeys(_GPU_LABEL.sub("", text) for text in records.strings(record["problems"]))
    )
    if not problems and not (records.typed(record["ok"], bool) and gpus):
        problems = ("The doctor failed it, and gave no cause. Run `evoformer doctor` there.",)
    seen = Node(
        records.optional_text(record.get("node")) or "",
        gpus=tuple(Gpu(name, capability, count) for (name, capability), count in gpus.items()),
        health=Health.FAILED if problems else Health.PASSED,
        driver=records.version(record["driver"]),
        torch=records.torch_build(record["torch"]),
        version=records.optional_text(record["version"]),
        problems=problems,
        cpu=cpus.of_product(" ".join(name for name, _ in gpus)),
    )
    return Report(records.typed(record["host"], str), seen)


def apply_reports(listed: list[Listed], files: Iterable[list[Report]]) -> list[Listed]:
    """A later file replaces an earlier one. Within a file, a failure outweighs a pass."""
    aliases = _aliases(listed)
    # In a survey of several clusters, a node's name starts with its cluster's.
    bare = Counter(entry.node.name.rpartition(":")[2] for entry in listed)
    in_cluster = {
        name: entry.node.name
        for entry in listed
        if bare[name := entry.node.name.rpartition(":")[2]] == 1
    }
    latest: dict[str, Node] = {}
    for reports in files:
        found: dict[str, Node] = {}
        for host, seen in reports:
            name = in_cluster.get(seen.name, seen.name)
            name = name or aliases.get(host) or aliases.get(_short(host)) or host
            earlier = found.get(name)
            if earlier and earlier.problems:
                problems = tuple(dict.fromkeys(earlier.problems + seen.problems))
                seen = earlier._replace(problems=problems)
            found[name] = seen
        latest |= found
    updated = []
    for entry in listed:
        node = entry.node
        if node.name and node.name in latest:
            node = with_report(node, latest.pop(node.name))
        elif node.gpus and node.health is Health.NOT_ASKED:
            node = node._replace(health=Health.NO_REPORT)
        updated.append(entry._replace(node=node))
    return updated + [Listed(seen._replace(name=name)) for name, seen in latest.items()]


def with_report(node: Node, seen: Node) -> Node:
    if not node.gpus and not seen.gpus and node.health is not Health.FAILED:
        return node  # the doctor fails any node that has no GPU
    listed = {gpu.capability for gpu in node.gpus}
    gpus, problems, detail = node.gpus, seen.problems, ""
    strangers = [gpu for gpu in seen.gpus if gpu.capability not in listed]
    count, total = count_gpus(seen), count_gpus(node)
    if strangers or (None in listed and count >= total):
        gpus = seen.gpus
        if count < total:  # the GPUs that it was not shown may be others
            gpus += (Gpu("", None, total - count),) if len(node.gpus) > 1 else ()
            gpus = (gpus[0]._replace(number=total),) if len(gpus) == 1 else gpus
    if strangers and listed and None not in listed:
        problems += (
            f"Slurm lists {node.gpus[0].label}, but the GPU is {strangers[0].label}. Correct its "
            "Type in gres.conf and slurm.conf.",
        )
    if 0 < count < total:
        detail = f"{count} of {total} GPUs"
    health = Health.FAILED if problems else Health.PASSED
    if node.health is Health.DOWN and not problems:  # the report may be older than the fault
        health, detail = node.health, node.detail
    return Node(
        node.name,
        node.partitions,
        gpus,
        health,
        detail,
        seen.driver,
        seen.torch,
        seen.version,
        problems,
        node.cpu or seen.cpu,
    )


def count_gpus(node: Node) -> int:
    return sum(gpu.number for gpu in node.gpus)


def _aliases(listed: list[Listed]) -> dict[str, str]:
    """The node that each host name means, unless several nodes share it."""
    owners = defaultdict(set)
    for entry in listed:
        for host in entry.host or entry.node.name, _short(entry.host or entry.node.name):
            owners[host].add(entry.node.name)
    unique = {host: min(names) for host, names in owners.items() if len(names) == 1}
    return {entry.node.name: entry.node.name for entry in listed} | unique


def _short(host: str) -> str:
    return host.partition(".")[0]

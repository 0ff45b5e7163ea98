"""Everything that is wrong in a survey, with like faults joined and set under their cure."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from evoformer.archs import gres
from evoformer.archs.drivers import driver_mismatch
from evoformer.archs.gpus import Version
from evoformer.audit.names import parts_of
from evoformer.survey import hostlist, usage
from evoformer.survey.model import Health, Node, Problem, Survey, group_alike

# The doctor's and the audit's messages give a cause, and then a cure that starts with a verb.
_CURE = re.compile(
    r"(?<=\.) (?=(?:Add|Check|Correct|Do not|Free|If|Install|Keep|Mend|Rebuild|Reinstall|Remove|"
    r"Run|Set|To avoid|Unset|Update|Use)\b)"
)
_UNCHECKED = {
    Health.DOWN: "Check these when they are back in service.",
    Health.POWERED_DOWN: "Name these in --wake to have Slurm start them, or in --exclude.",
    Health.RESERVED: "Check these after the reservation, or in it with --srun=--reservation=NAME.",
    Health.COULD_PREEMPT: (
        "Give srun a partition or a QOS that preempts nothing, as in --srun=--qos=NAME. "
        "--allow-preemption checks them at the risk of others' jobs."
    ),
    Health.BUSY: "Check these when they are free, or with a longer --time-limit.",
    Health.SILENT: "Run the doctor on one of these by hand, or give a longer --time-limit.",
    Health.REFUSED: "Give srun what this site needs, as in --srun=--account=NAME.",
    Health.NO_REPORT: "Run the doctor on these too, as --check all does.",
}
NO_CURE = "Look into these with `evoformer audit -v`, or on a node with `evoformer doctor`."
_UNKNOWN_GPU = f"{gres.NAME_THE_TYPE} Or let --check all ask the nodes."


def split_cure(message: str) -> tuple[str, str]:
    """The cure is empty if the message has none."""
    cause, *cure = _CURE.split(message, maxsplit=1)
    return cause, "".join(cure)


def find_problems(survey: Survey) -> list[Problem]:
    """Errors come first. The survey passes if there is none."""
    alike = group_alike(survey.gpu_nodes)
    names: dict[Problem, list[str]] = defaultdict(list)
    partitions: dict[Problem, list[str]] = defaultdict(list)
    for node, these in alike.items():
        for problem in dict.fromkeys(_of_node(node, survey)):
            names[problem] += these
            partitions[problem] += [] if all(these) else node.partitions
    problems = [
        problem._replace(where=_join([hostlist.fold(these), *partitions[problem]]))
        for problem, these in names.items()
    ]
    problems += usage.find_idle(survey.usage)
    torches = dict.fromkeys(node.torch for node in alike)
    for capability in survey.added_gpus:
        for torch in torches or [None]:
            for problem in _what_if(Node("", torch=torch), capability, survey.driver):
                problems.append(problem._replace(where=f"new {capability}"))
    problems += [*_of_software(survey), *survey.software_problems, *survey.file_problems]
    return sorted(
        dict.fromkeys(problems), key=lambda p: (not p.is_error, p.cure in _UNCHECKED.values())
    )


def by_cure(problems: Iterable[Problem]) -> dict[tuple[bool, str], list[Problem]]:
    groups = defaultdict(list)
    for problem in problems:
        groups[problem.is_error, problem.cure].append(problem)
    return groups


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """Each package's path, without the folder that they all share."""
    parts = {path: parts_of(path) for path in paths}
    folders = zip(*(these[:-1] for these in parts.values()), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, folders)))
    return {path: "/".join(these[shared:]) or path for path, these in parts.items()}


def _of_node(node: Node, survey: Survey) -> Iterator[Problem]:
    for message in node.problems:
        cause, cure = split_cure(message)
        yield Problem(True, cure, cause)
    if node.health in _UNCHECKED:
        # Slurm's own state may say "down" already.
        reason = [] if node.detail.startswith(node.health.value) else [node.health.value]
        cause = f"{': '.join(filter(None, ['not checked', *reason, node.detail]))}."
        yield Problem(survey.is_health_asked, _UNCHECKED[node.health], cause)
    for gpu in node.gpus:
        if not gpu.capability:
            yield Problem(True, _UNKNOWN_GPU, f"Slurm lists {gres.describe_unknown(gpu.name)}.")
        elif survey.driver and survey.driver != node.driver:
            yield from _what_if(node, gpu.capability, survey.driver)


def _what_if(node: Node, gpu: Version, driver: Version | None) -> Iterator[Problem]:
    if mismatch := driver_mismatch(gpu, driver):
        yield Problem(True, mismatch.cure, f"{mismatch.cause}.")
    elif node.torch and (reason := node.torch.why_not_on(gpu, driver)):
        # The doctor has already named what is wrong under the node's own driver.
        is_known = node.driver and reason == node.torch.why_not_on(gpu, node.driver)
        if not is_known:
            cure = "Install a torch that suits that GPU and driver first."
            yield Problem(True, cure, f"torch {node.torch.version} {reason}.")


def _of_software(survey: Survey) -> Iterator[Problem]:
    names = short_names(survey.software)
    for path, cells in survey.software.items():
        places: dict[tuple[bool, str], dict[str, list[str]]] = defaultdict(dict)
        for partition, cell in cells.items():
            for gap in cell.gaps:
                places[gap.is_error, gap.message].setdefault(partition, []).append(gap.nodes)
        for (is_error, message), nodes in places.items():
            cause, cure = split_cure(message)
            ranges = _join(itertools.chain.from_iterable(nodes.values()))
            where = f"{_join(nodes)} ({ranges})" if ranges else _join(nodes)
            yield Problem(is_error, cure, f"{names[path]}: {cause}", where)


def _join(places: Iterable[str]) -> str:
    return ", ".join(filter(None, dict.fromkeys(places)))

"""Slurm's node ranges, such as gpu[01-04,07]."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable

from evoformer.errors import EvoformerError

MAX_NODES = 200_000

_NUMBER = re.compile(r"([0-9]{1,18})")
_BRACKETS = r"\[[0-9]{1,18}(?:[,-][0-9]{1,18})*\]"
_RANGE = re.compile(rf"(?:[^,\[\]]|{_BRACKETS})+")


def expand(text: str) -> list[str]:
    if "[" not in text and "]" not in text:
        return [name for name in text.split(",") if name]
    if _RANGE.sub("", text).strip(","):
        raise _bad_range(text)
    names: list[str] = []
    for pattern in _RANGE.findall(text):
        parts = re.split(r"\[(.*?)\]", pattern)
        spans = [[_span(item, text) for item in part.split(",")] for part in parts[1::2]]
        count = math.prod(sum(len(numbers) for numbers, _ in these) for these in spans)
        refuse_too_many(len(names) + count)
        choices = [[part] for part in parts]
        choices[1::2] = [
            [f"{number:0{width}}" for numbers, width in these for number in numbers]
            for these in spans
        ]
        names += map("".join, itertools.product(*choices))
    return names


def split(text: str) -> list[str]:
    """The ranges of a list, each as it was written."""
    expand(text := re.sub(r"\s+", ",", re.sub(r"\s*,\s*", ",", text)))
    return _RANGE.findall(text)


def refuse_too_many(count: int) -> None:
    if count > MAX_NODES:
        raise EvoformerError(
            f"there are more than {MAX_NODES:,} nodes, which is the limit. Check the node ranges."
        )


def fold(names: Iterable[str]) -> str:
    """Names that differ in several numbers are folded on the last one that varies."""
    families = defaultdict(list)
    for name in set(names) - {""}:
        parts = _NUMBER.split(name)
        families[tuple(parts[::2])].append(parts)
    folded = []
    for _, family in sorted(families.items()):
        places = range(len(family[0]) - 2, 0, -2)
        if not places:
            folded.append(family[0][0])
            continue
        place = max(places, key=lambda n: len({parts[n] for parts in family}) > 1)
        groups = defaultdict(list)
        for parts in family:
            groups["".join(parts[:place]), "".join(parts[place + 1 :])].append(parts[place])
        for (prefix, suffix), numbers in sorted(groups.items()):
            middle = numbers[0] if len(numbers) == 1 else f"[{_runs(numbers)}]"
            folded.append(prefix + middle + suffix)
    return ",".join(folded)


def _runs(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for number in sorted(numbers, key=lambda digits: (len(digits), digits)):
        if runs and number == f"{int(runs[-1][1]) + 1:0{len(runs[-1][0])}}":
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(first if first == last else f"{first}-{last}" for first, last in runs)


def _span(item: str, text: str) -> tuple[range, int]:
    bounds = item.split("-")
    numbers = range(int(bounds[0]), int(bounds[-1]) + 1)
    if len(bounds) > 2 or not numbers:
        raise _bad_range(text)
    return numbers, len(bounds[0])


def _bad_range(text: str) -> EvoformerError:
    return EvoformerError(
        f"{text[:80]!r} is not a range of nodes such as gpu[01-04]. If sinfo cut it short, save "
        "the output of `scontrol show nodes` instead."
    )

"""The table of the classes whose code we know, in known.jsonl. `ci/slow/add-version` adds to it."""

import functools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

PATH = Path(__file__).with_suffix(".jsonl")


class Row(NamedTuple):
    name: str  # of the class, with its module's
    code: str  # the digest of all that its forward reaches
    is_served: bool  # if not, it was found to compute something else, and is left without a word
    releases: list[str]
    holds: dict[str, str]  # the kind of each attribute, weight and child


@functools.cache
def table() -> dict[str, list[Row]]:
    """By the name of the class."""
    return indexed(load(PATH))


def indexed(rows: Iterable[Row]) -> dict[str, list[Row]]:
    found: dict[str, list[Row]] = {}
    for row in rows:
        found.setdefault(row.name, []).append(row)
    return found


def load(path: Path) -> list[Row]:
    return [Row(**json.loads(line)) for line in path.read_text().splitlines()]


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"

"""Finds the JSON objects in a file that may hold other lines, and checks their fields."""

import functools
import json
import re
from collections.abc import Iterator
from typing import Any, TypeVar

from evoformer.archs.gpus import Version
from evoformer.doctor.builds import Build, parse_build

_T = TypeVar("_T")
_DECODER = json.JSONDecoder()
_TASK_LABEL = re.compile(r" *(\d+): ?")
_LISTING_LINE = re.compile(r" *(?:Extra|Comment|Reason)=|.*?(?:NodeName=|\bgpu:\w|\(null\))")
_PIECE_LENGTHS = (1023, 1024)  # an editor may have stripped a trailing space
_VERSION = re.compile(r"(\d{1,3})\.(\d{1,3})")

# What reading a record of the wrong shape raises.
MALFORMED = (KeyError, TypeError, ValueError, AttributeError)


def split(text: str) -> Iterator[dict[str, Any] | str]:
    """Each object, and each line that holds none. A label before an object is passed over."""
    text, position = _rejoined(text), 0
    while position < len(text):
        end = text.find("\n", position) + 1 or len(text)
        line = text[position:end].rstrip()
        if line in ("{", "["):  # as jq indents it
            found, after = _decode(text, position)
            end = after if found else end
        elif is_listing_line(line):
            found = []
        else:
            found, start = [], 0 if line.startswith("[{") else line.find("{")
            while start >= 0:
                more, after = _decode(line, start)
                if found and not more:
                    yield line[start:]
                found += more
                start = line.find("{", after) if more else -1
        yield from found
        if not found and line:
            yield line
        position = end


def is_listing_line(line: str) -> bool:
    """A node's Extra, Comment or Reason may hold JSON, which is then no record of ours."""
    if line.lstrip().startswith(("{", "[")):
        return False
    before, _, rest = line.partition("{")
    return bool(_LISTING_LINE.match(f"{before} {rest.rpartition('}')[2]}"))


def _rejoined(text: str) -> str:
    """`srun --label` breaks a long line into pieces, between which other tasks may print."""
    lines: list[list[str]] = []
    unfinished: dict[str, list[str]] = {}
    for line in text.split("\n"):
        label = _TASK_LABEL.match(line)
        if not label:
            lines.append([line])
            continue
        if pieces := unfinished.pop(label[1], None):
            pieces.append(line[label.end() :])
        else:
            lines.append(pieces := [line])
        if len(line) - label.end() in _PIECE_LENGTHS:
            unfinished[label[1]] = pieces
    return "\n".join(map("".join, lines))


def _decode(text: str, start: int) -> tuple[list[dict[str, Any]], int]:
    try:
        value, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError):
        return [], start
    values = value if isinstance(value, list) else [value]
    return [value for value in values if isinstance(value, dict)], end


def typed(value: object, kind: type[_T]) -> _T:
    if not isinstance(value, kind):
        raise TypeError(f"{str(value)[:40]!r} is not a {kind.__name__}")
    return value


def strings(value: object) -> tuple[str, ...]:
    return tuple(typed(item, str) for item in typed(value, list))


def optional_text(value: object) -> str | None:
    return None if value is None else typed(value, str)


def version(value: object) -> Version | None:
    if value is None:
        return None
    if not (found := _VERSION.fullmatch(typed(value, str))):
        raise ValueError(f"{str(value)[:40]!r} is not a version")
    return Version(int(found[1]), int(found[2]))


def torch_build(value: Any) -> Build | None:
    if value is None:
        return None
    return _parse_build(typed(value["version"], str), value["cuda"], " ".join(value["targets"]))


_parse_build = functools.lru_cache(maxsize=256)(parse_build)

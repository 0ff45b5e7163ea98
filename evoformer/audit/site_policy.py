"""A site's own waivers and severities, and the TOML file that holds them."""

import difflib
import functools
import os
import re
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from evoformer.archs.gpus import Version
from evoformer.archs.parser import parse_gpus
from evoformer.audit.policy import RULES, Finding, Severity, Waiver, listed
from evoformer.errors import EvoformerError

_FORMAT = 1
_MAX_CHARACTERS = 1 << 20
_LINE_SHOWN = 100
_SEVERITIES = {severity.name.lower(): severity for severity in Severity}
_NOT_WAIVABLE = {
    "unusable": "a PATH that cannot be read always gives status 2",
    "unused-waiver": "remove the unused waiver, or set this rule's severity",
}


@dataclass(frozen=True)
class SitePolicy:
    path: str = ""
    waivers: tuple[Waiver, ...] = ()
    severities: dict[str, Severity] = field(default_factory=dict)

    def waivers_for(self, package: str) -> list[Waiver]:
        if not package or not self.waivers:
            return []
        path = _normal(os.path.abspath(package))
        return [waiver for waiver in self.waivers if _pattern(waiver.package).search(path)]


def waives(waiver: Waiver, finding: Finding) -> bool:
    """For a finding about the waiver's package."""
    if finding.rule in _NOT_WAIVABLE or (waiver.rules and finding.rule not in waiver.rules):
        return False
    return not waiver.gpus or (bool(finding.gpus) and set(finding.gpus) <= set(waiver.gpus))


def load(path: str) -> SitePolicy:
    with _at(f"the policy {path}"):
        table = _table(_parse(path), ("format", "severity", "waiver"))
        if str(table.get("format", _FORMAT)) != str(_FORMAT):
            raise EvoformerError(
                f"its format is {table['format']!r}, and this evoformer reads format {_FORMAT}. "
                "Upgrade evoformer."
            )
        entries = table.get("waiver", [])
        if not isinstance(entries, list):
            raise EvoformerError("start each waiver with [[waiver]], in double brackets.")
        waivers = tuple(_waiver(f"waiver {n}", entry) for n, entry in enumerate(entries, 1))
        return SitePolicy(path, waivers, _severities(table.get("severity", {})))


def _parse(path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        try:
            import tomli as tomllib
        except ImportError:
            raise EvoformerError(
                "Python 3.10 needs tomli for it. Run `pip install tomli`."
            ) from None
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
        if len(text) > _MAX_CHARACTERS:
            raise EvoformerError("it is over the limit of 1 MiB. Check the path.")
        return dict(tomllib.loads(text))
    except OSError as error:
        raise EvoformerError(f"it cannot be read ({error.strerror}). Check the path.") from None
    except UnicodeDecodeError:
        raise EvoformerError("it is not UTF-8, as TOML must be. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise EvoformerError(f"it is not valid TOML: {error}.{_quote(text, error)}") from None


def _quote(text: str, error: Exception) -> str:
    """The line with its escapes, since a curly quote or a no-break space looks sound."""
    match = re.search(r"\(at line (\d+)", str(error))
    line = text.split("\n")[int(match[1]) - 1] if match else ""
    return f" The line is {line[:_LINE_SHOWN]!a}." if line else ""


def _waiver(place: str, entry: object) -> Waiver:
    with _at(place):
        table = _table(entry, ("package", "rule", "gpus", "reason"))
        package = _text(table, "package", 'Name one, or write "*" for all.').rstrip("/")
        reason = " ".join(_text(table, "reason", "Say why the finding does no harm.").split())
        rules = tuple(_choose("rule", word.lower(), RULES) for word in _words(table, "rule"))
        for rule in _NOT_WAIVABLE.keys() & rules:
            raise EvoformerError(f"{rule} cannot be waived: {_NOT_WAIVABLE[rule]}.")
        gpus: set[Version] = {gpu for word in _words(table, "gpus") for gpu in parse_gpus(word)}
        return Waiver(place, package, rules, tuple(sorted(gpus)), reason)


def _severities(entry: object) -> dict[str, Severity]:
    with _at("[severity]"):
        table = _table(entry, RULES, "rule")
        if "unusable" in table:
            raise EvoformerError(f"unusable cannot be changed: {_NOT_WAIVABLE['unusable']}.")
        return {
            rule: _SEVERITIES[_choose("severity", str(word).lower(), _SEVERITIES)]
            for rule, word in table.items()
        }


def _table(entry: object, keys: Collection[str], kind: str = "key") -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise EvoformerError(f"it must be a table, with lines of the form {kind} = value.")
    for key in entry:
        _choose(kind, key, keys)
    return entry


def _text(table: dict[str, Any], key: str, cure: str) -> str:
    value = table.get(key, "")
    if not isinstance(value, str):
        raise EvoformerError(f"its {key} must be one text, in quotes.")
    if not value.strip():
        raise EvoformerError(f"it has no {key}. {cure}")
    return value.strip()


def _words(table: dict[str, Any], key: str) -> list[str]:
    """One value or a list of them. A compute capability may be written as a number."""
    if key not in table:
        return []
    values = table[key] if isinstance(table[key], list) else [table[key]]
    if not values:
        raise EvoformerError(f"`{key}` is an empty list. Fill it, or leave it out to mean any.")
    if any(type(value) not in (str, int, float) for value in values):
        raise EvoformerError(f"`{key}` must be a text in quotes, or a list of them.")
    return [str(value).strip() for value in values]


def _choose(kind: str, word: str, choices: Collection[str]) -> str:
    if word in choices:
        return word
    close = difflib.get_close_matches(word.lower(), choices, 1)
    cure = f"Did you mean {close[0]!r}?" if close else f"Choose from {listed(sorted(choices))}."
    raise EvoformerError(f"there is no {kind} {word!r}. {cure}")


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except EvoformerError as error:
        raise EvoformerError(f"{place}: {error}") from None


def _normal(name: str) -> str:
    return name.lower().replace("_", "-")  # as pip compares names


@functools.cache
def _pattern(package: str) -> re.Pattern[str]:
    """It matches the end of a path, so that a folder's name does not waive all that is in it."""
    name, has_contents = _normal(package).removesuffix("/**"), package.endswith("/**")
    body = "[^/]*".join(map(re.escape, re.split(r"\*+", name)))
    # A version may follow a name, and a build's tags a version. torch-scatter is not torch.
    has_version = re.search(r"(?:^|-)\d[^/]*$", name.rpartition("/")[2])
    tail = "(?:-[^/]*)?" if has_version else r"(?:[-/]\d[^/]*)?"
    image = r"(?:\[[^\[\]]*\])?"  # an archive's name stands for each image in it
    return re.compile(f"(?:^|/){body}{tail}{image}{'(?:/.*)?' * has_contents}\\Z", re.DOTALL)

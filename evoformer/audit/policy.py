"""What is asked of a package, and the form of a finding about it."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from evoformer.archs.gpus import Version
from evoformer.audit.coverage import Code, Coverage

# These say that all or part of a package has no usable code for the GPUs that they name.
GAP_RULES = frozenset(
    {
        *("no-code", "partial", "no-device-code", "unknown", "damaged"),
        *("unregistered", "empty-slice", "kernels-differ", "near-empty"),
    }
)
RULES = GAP_RULES | {
    *("ptx-only", "run-time-compiler", "by-design", "known-gap", "no-kernels"),
    *("unreadable", "link", "unusable", "unused-waiver"),
}


class Severity(enum.IntEnum):
    NOTE = 0
    WARNING = 1
    ERROR = 2


class Demand(NamedTuple):
    required: tuple[Version, ...] = ()
    driver: Version | None = None
    allows_cpu_only: bool = False

    def having(self, code: Code, gpus: Mapping[Version, Coverage]) -> tuple[Version, ...]:
        """The required GPUs that get this kind of code."""
        return tuple(gpu for gpu in self.required if gpu in gpus and gpus[gpu].code is code)


@dataclass(frozen=True)
class Waiver:
    place: str  # in the policy file
    package: str  # a pattern
    rules: tuple[str, ...]  # none for any rule
    gpus: tuple[Version, ...]  # none for any GPU
    reason: str

    def __str__(self) -> str:
        rules = listed(self.rules) or "any rule"
        return f"{self.place} ({self.package}; {rules}; {listed(self.gpus) or 'any GPU'})"


@dataclass(frozen=True)
class Finding:
    severity: Severity
    rule: str
    path: str
    message: str
    gpus: tuple[Version, ...] = ()  # the required GPUs that it concerns
    kernels: tuple[str, ...] = ()  # mangled
    package: str = ""  # empty where it is about none
    waiver: Waiver | None = None


def listed(things: Iterable[object], limit: int = 32, separator: str = ", ") -> str:
    names = list(map(str, things))
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return separator.join(names[:limit]) + more


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"

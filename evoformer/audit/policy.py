"""What is asked of a package, and the form of a finding about it."""

import enum
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from evoformer.archs.gpus import Version
from evoformer.audit.coverage import Code, Coverage

# These say that all or part of a package has no usable code for the GPUs that they name.
GAP_RULES = frozenset(
    {
        *("no-code", "partial", "no-device-code", "unknown", "damaged"),
        *("unregistered", "empty-slice", "kernels-differ", "near-empty"),
        *("wrong-cpu", "cpu-only-framework"),
    }
)
RULES = GAP_RULES | {
    *("ptx-only", "run-time-compiler", "by-design", "known-gap", "no-kernels"),
    *("unreadable", "link", "unusable", "unused-waiver", "other-maker"),
}


class Severity(enum.IntEnum):
    NOTE = 0
    WARNING = 1
    ERROR = 2


class Demand(NamedTuple):
    required: tuple[Version, ...] = ()
    driver: Version | None = None
    allows_cpu_only: bool = False
    cpus: frozenset[tuple[Version, str]] = frozenset()  # each GPU with its nodes' type, if known
    left_out: tuple[str, ...] = ()  # a sentence for each GPU of another maker's in the list

    def cpus_of(self, gpu: Version) -> set[str]:
        return {cpu for other, cpu in self.cpus if other == gpu}

    def without(self, gpus: Container[Version]) -> "Demand | None":
        """None if no required GPU is left."""
        rest = tuple(gpu for gpu in self.required if gpu not in gpus)
        return self._replace(required=rest) if rest or not self.required else None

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

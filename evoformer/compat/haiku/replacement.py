"""What an adapter declares."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Unserved(Exception):
    """A call has a setting under which our forward would compute something else."""


class Replacement(NamedTuple):
    module: str  # the end of its name
    name: str  # of a Haiku module's class, or of a function
    # Takes the layer or, for a function, the module that defines it. Then come the arguments that
    # have no default, in order, and the others by name.
    forward: Callable[..., Any]


class Adapter(NamedTuple):
    replacements: tuple[Replacement, ...]
    # The globals that a digest leaves out. They choose among kernels, and programs set them.
    switches: frozenset[str]


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Unserved(otherwise)

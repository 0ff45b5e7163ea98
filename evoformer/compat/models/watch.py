"""Remembers what a verdict rests on, and tells in microseconds whether all of it still holds."""

from collections.abc import Sized
from typing import Any


class Watch:
    """Its facts are plain tuples, a list for each kind, since `holds` runs on every call."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, int, object]] = set()
        self.entries: list[tuple[Any, Any, object]] = []
        self.absences: list[tuple[Any, str]] = []
        self.sizes: list[tuple[Sized, int]] = []
        self._attributes: list[tuple[object, str, object]] = []
        self._empties: list[tuple[Any, str]] = []
        self._weights: list[tuple[Any, str, Any, object, object]] = []
        self._versions: list[tuple[Any, int]] = []

    def entry(self, space: Any, key: Any) -> Any:
        """space[key], which is to stay the same object."""
        self._add(self.entries, (space, key, space[key]))
        return space[key]

    def attribute(self, owner: object, name: str) -> Any:
        self._add(self._attributes, (owner, name, getattr(owner, name)))
        return getattr(owner, name)

    def absence(self, space: Any, key: str) -> None:
        self._add(self.absences, (space, key))

    def size(self, container: Sized) -> None:
        self._add(self.sizes, (container, len(container)))

    def container(self, space: Any, key: str) -> None:
        """space[key] is to keep its size. Only an empty one may give way to another."""
        if space[key]:
            self.size(self.entry(space, key))
        else:
            self._add(self._empties, (space, key))

    def weight(self, space: Any, key: str) -> None:
        """It may become another tensor, as under FSDP, but of the same type, dtype and shape."""
        weight = space[key]
        self._add(self._weights, (space, key, type(weight), weight.dtype, weight.shape))

    def contents(self, tensor: Any) -> None:
        """Nothing is to be written to it."""
        self._add(self._versions, (tensor, tensor._version))

    def include(self, other: "Watch") -> None:
        for name, facts in vars(other).items():
            for fact in facts if isinstance(facts, list) else ():
                self._add(getattr(self, name), fact)

    def holds(self) -> bool:
        try:
            for space, key, value in self.entries:
                if space[key] is not value:
                    return False
            for space, key in self._empties:
                if space[key]:
                    return False
            for container, size in self.sizes:
                if len(container) != size:
                    return False
            for owner, name, value in self._attributes:
                if getattr(owner, name) is not value:
                    return False
            for space, key in self.absences:
                if key in space:
                    return False
            for space, key, kind, dtype, shape in self._weights:
                weight = space[key]
                if type(weight) is not kind or weight.dtype is not dtype or weight.shape != shape:
                    return False
            for tensor, version in self._versions:
                if tensor._version != version:
                    return False
        except (AttributeError, LookupError):
            return False
        return True

    def _add(self, facts: list[Any], fact: tuple[Any, ...]) -> None:
        if (key := (id(facts), id(fact[0]), fact[1])) not in self._seen:
            self._seen.add(key)
            facts.append(fact)

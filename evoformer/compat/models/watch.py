"""Remembers what a verdict rests on, and tells in microseconds whether all of it still holds."""

from collections.abc import Sized
from operator import attrgetter, contains, getitem, is_
from typing import Any

_traits_of = attrgetter("__class__", "shape", "dtype")
_version_of = attrgetter("_version")


class Watch:
    """Its facts are in parallel lists, so that `holds` runs no Python for each."""

    def __init__(self) -> None:
        self._seen: set[tuple[str, int, object]] = set()
        self.entries: tuple[list[Any], list[Any], list[object]] = [], [], []
        self.attributes: tuple[list[object], list[str], list[object]] = [], [], []
        self.absences: tuple[list[Any], list[str]] = [], []
        self.sizes: tuple[list[Sized], list[int]] = [], []
        self._weights: tuple[list[Any], list[str], list[object]] = [], [], []
        self._tensors: tuple[list[object], list[int]] = [], []

    def entry(self, space: Any, key: Any) -> Any:
        """space[key], which is to stay the same object."""
        self._add("entry", self.entries, space, key, space[key])
        return space[key]

    def attribute(self, owner: object, name: str) -> Any:
        self._add("attribute", self.attributes, owner, name, getattr(owner, name))
        return getattr(owner, name)

    def absence(self, space: Any, key: str) -> None:
        self._add("absence", self.absences, space, key)

    def size(self, container: Sized) -> None:
        self._add("size", self.sizes, container, len(container))

    def weight(self, space: Any, key: str) -> None:
        """It may become another tensor, as under FSDP, but of the same type, shape and dtype."""
        self._add("weight", self._weights, space, key, _traits_of(space[key]))

    def contents(self, tensor: Any) -> None:
        """Nothing is to be written to it."""
        self._add("contents", self._tensors, tensor, tensor._version)

    def include(self, other: "Watch") -> None:
        for fact in zip(*other.entries, strict=True):
            self._add("entry", self.entries, *fact)
        for fact in zip(*other.attributes, strict=True):
            self._add("attribute", self.attributes, *fact)
        for absence in zip(*other.absences, strict=True):
            self._add("absence", self.absences, *absence)
        for size in zip(*other.sizes, strict=True):
            self._add("size", self.sizes, *size)

    def holds(self) -> bool:
        spaces, keys, values = self.entries
        owners, names, attributes = self.attributes
        containers, sizes = self.sizes
        holders, weights, traits = self._weights
        tensors, versions = self._tensors
        try:
            return (
                list(map(len, containers)) == sizes
                and all(map(is_, map(getitem, spaces, keys), values))
                and all(map(is_, map(getattr, owners, names), attributes))
                and not any(map(contains, *self.absences))
                and list(map(_traits_of, map(getitem, holders, weights))) == traits
                and (not tensors or list(map(_version_of, tensors)) == versions)
            )
        except (AttributeError, LookupError):
            return False

    def _add(self, kind: str, columns: tuple[list[Any], ...], *fact: Any) -> None:
        if (key := (kind, id(fact[0]), fact[1])) not in self._seen:
            self._seen.add(key)
            for column, item in zip(columns, fact, strict=True):
                column.append(item)

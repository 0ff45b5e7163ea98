"""Keeps what was made for a kind of call on tensors of some layouts. It holds no tensor."""

from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch

from evoformer._torch.arguments import Tensors

MAX_ENTRIES = 1024

Value = TypeVar("Value")

# Dynamo's check of layouts in C++, at a fifth of the cost of reading them in Python.
_TensorGuards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
_MOST_SHORTCUTS = 16  # for one kind and shape, since they are tried in turn


class Cache(Generic[Value]):
    """A shortcut is stricter than the key: it also tells apart autocast's state, for example."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, Value] = {}
        self._shortcuts: dict[Hashable, list[tuple[Callable[..., bool], Value]]] = {}

    def find(self, kind: Any, tensors: Any, make: Callable[[Any, Tensors], Value]) -> Value:
        present = [t for t in tensors if t is not None]
        group = kind, tensors[0].shape, *map(type, tensors)
        for matches, value in self._shortcuts.get(group, ()):
            if matches(*present):
                return value

        key = kind, *map(_layout, tensors)
        # Starting afresh needs no lock and no bookkeeping on a hit, and a value is cheap to make.
        if len(entries := self.entries) >= MAX_ENTRIES and key not in entries:
            entries = self.entries = {}
            self._shortcuts = {}
        value = entries[key] if key in entries else entries.setdefault(key, make(kind, tensors))
        # It refuses a tensor that is given twice.
        if _TensorGuards and len(set(map(id, present))) == len(present):
            guards = _TensorGuards(*present, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            others = self._shortcuts.get(group, [])[: _MOST_SHORTCUTS - 1]
            self._shortcuts[group] = [(guards.check, value), *others]
        return value


def _layout(t: torch.Tensor | None) -> Hashable:
    """A contiguous tensor's strides follow from its shape, and take four times as long to read."""
    if t is None:
        return None
    return t.shape, t.is_contiguous() or t.stride(), t.dtype, t.device, t.is_neg()

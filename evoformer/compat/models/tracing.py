"""Makes a compiled model notice a change to a layer.

Dynamo checks again, on each call, only what it saw a branch depend on, and it does not see a
verdict being reached. So all that the verdict rests on is read once more while it traces.
"""

import functools
import inspect
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from evoformer.compat.models import structure
from evoformer.compat.models.structure import Part
from evoformer.compat.models.watch import Watch

_Names = tuple[str, ...]
# A part's path, settings, weights, methods, and dictionaries of hooks and children.
_PartOutline = tuple[_Names, _Names, _Names, _Names, _Names]
# With the name of the watch on all the code. Dynamo takes only constants from a function that it
# does not trace.
Outline = tuple[str, tuple[_PartOutline, ...]]


class _Watches:
    """As attributes, since Dynamo would not see an item that joins a list while it traces."""


_watches = _Watches()


def outline(parts: list[Part]) -> Outline:
    return _joined(frozenset(part.code.watch for part in parts)), tuple(map(_outline_of, parts))


def read_again(layer: nn.Module, outline: Outline) -> int:
    """The count means nothing. It is in one function, since Dynamo takes long over each call."""
    watch, count = getattr(_watches, outline[0]), 0
    for path, settings, weights, methods, dictionaries in outline[1]:
        module: Any = layer
        for name in path:
            module = module._modules[name]
        state = module.__dict__
        for name in settings:
            count += 1 if state[name] == state[name] else 0
        for name in weights:
            count += 1 if module._parameters[name] is None else 0
        for name in methods:
            count += 1 if getattr(module, name).__code__ else 0
        for name in dictionaries:
            count += 1 if len(state[name]) else 0
    for space, key, value in watch.entries:
        count += 1 if space[key] is value else 0
    for space, key in watch.absences:
        # Only a computed key is a constant. For any other, Dynamo guards all of a module's globals.
        count += 1 if key + "" in space else 0
    for container, _ in watch.sizes:
        count += 1 if len(container) else 0
    for name in structure.HOOKS:
        count += 1 if len(getattr(torch_module, f"_global{name}")) else 0
    return count


@functools.cache
def _joined(watches: frozenset[Watch]) -> str:
    whole = Watch()
    for watch in watches:
        whole.include(watch)
    setattr(_watches, name := f"code_{id(whole)}", whole)
    return name


def _outline_of(part: Part) -> _PartOutline:
    kind, state = type(part.module), vars(part.module)
    settings = [name for name, held in part.holds.items() if held == structure.SETTING]
    settings += ["training", *getattr(kind, "__constants__", ())]
    names = [name for name in sorted(part.code.names) if not hasattr(nn.Module, name)]
    names += ["forward"] if part.path else []
    methods = [n for n in names if n not in state and inspect.isfunction(getattr(kind, n, None))]
    return (
        tuple(part.path.split(".")) if part.path else (),
        # Dynamo takes NumPy's numbers, such as RF3's widths, for tensors.
        tuple(name for name in settings if name in state and not hasattr(state[name], "dtype")),
        tuple(part.module._parameters),
        tuple(methods),
        ("_modules", *structure.HOOKS) if part.path else (),
    )

"""Makes a compiled model notice a change to a layer.

Dynamo checks again, on each call, only what it saw being read, and it does not see a verdict being
reached. So all that the verdict rests on is read once more while it traces.
"""

from typing import Any

from torch import nn
from torch.nn.modules import module as torch_module

from evoformer.compat.models import structure
from evoformer.compat.models.structure import Part
from evoformer.compat.models.watch import Watch

# For each part: its path, its settings, the names that it must not gain, and its code's watch.
Outline = tuple[tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...], str], ...]


class _Watches:
    """As attributes, since Dynamo would not see an item that joins a list while it traces."""


_watches = _Watches()


def outline(parts: list[Part]) -> Outline:
    """In constants, which is all that Dynamo takes from a function that it does not trace."""
    found = []
    for part in parts:
        module, name = part.module, f"code_{id(part.code.watch)}"
        setattr(_watches, name, part.code.watch)
        settings = [n for n, kind in part.holds.items() if kind == structure.SETTING]
        settings += ["training", *getattr(type(module), "__constants__", ())]
        methods = [n for n in part.code.names if callable(getattr(type(module), n, None))]
        methods = [n for n in methods if not hasattr(nn.Module, n)] + ["forward"] * bool(part.path)
        path = tuple(part.path.split(".")) if part.path else ()
        found.append((path, tuple(n for n in settings if n in vars(module)), tuple(methods), name))
    return tuple(found)


def read_again(layer: nn.Module, parts: Outline) -> None:
    for name in structure.HOOKS:
        _read(len(getattr(torch_module, f"_global{name}")))
    watches = {}
    for path, settings, methods, watch in parts:
        module: Any = layer
        for name in path:
            module = module._modules[name]
        state, watches[watch] = module.__dict__, None
        for name in settings:
            _read(state[name] == state[name])
        for name in methods:
            _read(name in state)
        for name in structure.MEMBERS + (structure.HOOKS if path else ()):
            _read(len(state[name]))
        if path:
            _read(type(module).forward.__code__ is None)
    for watch in watches:
        _read_code_again(getattr(_watches, watch))


def _read_code_again(watch: Watch) -> None:
    for space, key, value in zip(*watch.entries):  # noqa: B905
        _read(space[key] is value)
    for container in watch.sizes[0]:
        _read(len(container))


def _read(value: object) -> bool:
    """Dynamo looks at a value only once something depends on it."""
    return True if value else False  # noqa: SIM210

"""What a layer is made of: the code, state and children of itself and of each of its parts.

A part is a child whose code our forward passes over. The other children it calls as they are.
"""

import functools
import sys
from collections.abc import Collection, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from evoformer.compat import OUR_PREFIX
from evoformer.compat.models import reach
from evoformer.compat.models.watch import Watch

HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
MEMBERS = ("_parameters", "_buffers", "_modules")
WEIGHTS = ("weight", "bias")
SETTING, WEIGHT, CALLED = "setting", "weight", "called"

_SCALARS = (bool, int, float, str, torch.dtype, type(None))
_CONTAINERS = (nn.Sequential, nn.ModuleList)
# The last two are there after Module.compile and in DataParallel's replicas.
_TORCH_STATE = frozenset({*vars(nn.Module()), "_compiled_call_impl", "_former_parameters"})


class Part(NamedTuple):
    """Or the layer itself, whose path is empty."""

    path: str
    module: nn.Module
    code: reach.Reading
    holds: dict[str, str]  # the kind of each thing in it
    is_intercepted: bool  # by a hook, or by a forward on the instance


def parts_of(
    layer: nn.Module, forward: object, called: Collection[str], sources: tuple[str, ...]
) -> list[Part]:
    """The layer first. `forward` is the one in question, of those that its class has had."""

    def visit(path: str, module: nn.Module, forward: object) -> Iterator[Part]:
        state, prefix = vars(module), path and f"{path}."
        holds = {name: _kind(name, value) for name, value in _state_of(module).items()}
        holds |= {n: WEIGHT if n in WEIGHTS else "parameter" for n in module._parameters}
        holds |= dict.fromkeys(module._buffers, "buffer")
        holds |= {n: _child(prefix + n, child, called) for n, child in module._modules.items()}
        holds |= dict.fromkeys(_hidden_members(module), "hidden member")
        holds |= {name: CALLED for name in holds if prefix + name in called}
        children = [(n, c) for n, c in module._modules.items() if c is not None]
        children = [(name, child) for name, child in children if holds[name] != CALLED]
        if _is_stack(module):
            holds = {n: kind for n, kind in holds.items() if n not in module._modules}
        if path and _is_checkpointed(module):
            del holds["forward"]
        is_intercepted = "forward" in holds or any(map(state.get, HOOKS))
        yield Part(path, module, reach.read(type(module), forward, sources), holds, is_intercepted)
        for name, child in children:
            yield from visit(prefix + name, child, _forward_of(type(child), Watch()))

    return list(visit("", layer, forward))


def _state_of(module: nn.Module) -> dict[str, Any]:
    """Its attributes, less those that torch gives it."""
    torchs = "training", *getattr(type(module), "__constants__", ())
    return {name: value for name, value in _attributes(module).items() if name not in torchs}


def _hidden_members(module: nn.Module) -> list[str]:
    """Those that its own code would not find. Ours reads them from torch's dictionaries."""
    names = [name for name in module._modules if name in vars(module)]
    return names + [n for n in (*module._modules, *module._parameters) if hasattr(type(module), n)]


def weights_of(module: nn.Module) -> Iterator[Tensor]:
    """FSDP keeps them among the attributes."""
    found = *module._parameters.values(), *map(vars(module).get, WEIGHTS)
    return (weight for weight in found if isinstance(weight, Tensor))


def has_global_hooks() -> bool:
    return any(_global_hooks())


def fingerprint(parts: list[Part]) -> Hashable | None:
    """Layers with the same one compute the same function of their weights. None if we can't say."""
    found: list[object] = [part.code.watch for part in parts]
    for path, module in parts[0].module.named_modules():
        settings = {n: v for n, v in _attributes(module).items() if n not in WEIGHTS}
        if _is_einops(module):
            settings = {"pattern": repr(module)}
        if module._buffers or not all(map(_is_setting, settings.values())):
            return None
        weights = [(name, w.shape, w.dtype) for name, w in module.named_parameters(recurse=False)]
        found += path, type(module), repr((settings, weights))
    return tuple(found)


class Snapshot:
    """Tells whether anything in a layer has changed.

    It has no reference to the layer or to its __dict__, so a layer that keeps it is freed at once.
    """

    def __init__(self, parts: list[Part]) -> None:
        layer, self._watch = parts[0].module, Watch()
        self._kind, self._size = type(layer), len(vars(layer))
        for hooks in _global_hooks():
            self._watch.size(hooks)
        for part in parts:
            self._watch.include(part.code.watch)
            self._note_members(part.module)
        for name in MEMBERS:
            self._watch.size(vars(layer)[name])
        for part in parts[1:]:
            self._note_part(part)
        # What a hook or a wrapper keeps on the layer is its own affair, and may change on any call.
        names = parts[0].code.names if parts[0].is_intercepted else None
        own = {n: v for n, v in _attributes(layer).items() if names is None or n in names}
        own = {n: v for n, v in own.items() if not (n in WEIGHTS and isinstance(v, Tensor))}
        self._own = [*own.items(), *((name, vars(layer)[name]) for name in MEMBERS)]
        for value in own.values():
            self._note_contents(value)

    def matches(self, layer: nn.Module) -> bool:
        state = layer.__dict__
        if type(layer) is not self._kind or len(state) != self._size:
            return False
        for name, value in self._own:
            if state.get(name, state) is not value:
                return False
        return self._watch.holds()

    def _note_members(self, module: nn.Module) -> None:
        for name in module._modules:
            self._watch.entry(module._modules, name)
        for name in module._parameters:
            self._note(module._parameters, name, is_weight=True)
        for name in module._buffers:
            self._note(module._buffers, name)

    def _note_part(self, part: Part) -> None:
        state = vars(part.module)
        _forward_of(self._watch.attribute(part.module, "__class__"), self._watch)
        self._watch.size(state)
        for name in *HOOKS, *MEMBERS:
            self._watch.container(state, name)
        if not part.is_intercepted:
            for name in _attributes(part.module):
                self._note(state, name, is_weight=name in WEIGHTS)

    def _note(self, space: Any, key: Any, is_weight: bool = False, depth: int = 0) -> None:
        if is_weight and isinstance(space[key], Tensor):
            self._watch.weight(space, key)
        else:
            self._note_contents(self._watch.entry(space, key), depth)

    def _note_contents(self, value: object, depth: int = 0) -> None:
        if isinstance(value, list | dict | set):
            self._watch.size(value)
        if isinstance(value, list | dict) and depth < 3:
            for key in value if isinstance(value, dict) else range(len(value)):
                self._note(value, key, depth=depth + 1)
        elif isinstance(value, Tensor) and not value.is_inference():
            self._watch.contents(value)


def _attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if name == "training" or not (name in _TORCH_STATE or name.startswith(OUR_PREFIX))
    }


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(isinstance(item, int) for item in value) and bool(value)
    return isinstance(value, _SCALARS)


def _kind(name: str, value: object) -> str:
    if name in WEIGHTS and (value is None or isinstance(value, Tensor)):
        return WEIGHT
    return SETTING if _is_setting(value) else type(value).__name__


def _child(path: str, child: nn.Module | None, called: Collection[str]) -> str:
    if path in called or _is_einops(child):
        return CALLED
    if child is None or type(child) not in _CONTAINERS:
        return type(child).__name__
    if _is_stack(child):
        return f"a stack of {_child('', next(iter(child._modules.values())), ())}"
    inner = (_child(f"{path}.{name}", item, called) for name, item in child._modules.items())
    return f"{type(child).__name__}({', '.join(inner)})"


def _is_stack(module: nn.Module) -> bool:
    """A list of one kind of a model's layers, whose length is a setting like any other."""
    kinds = set(map(type, module._modules.values())) if type(module) is nn.ModuleList else set()
    if kinds == {nn.Sequential}:  # Boltz has such a list, with each layer's projection of its bias
        items = {_child("", item, ()) for item in module._modules.values()}
        return items == {"Sequential(LayerNorm, Linear)"}
    return len(kinds) == 1 and not kinds.pop().__module__.startswith(("torch.", "builtins"))


def _is_checkpointed(module: nn.Module) -> bool:
    """By fairscale, as Boltz-1's layers may be, whose wrapper only calls the class's forward."""
    forward = vars(module).get("forward")
    if type(forward) is not functools.partial or forward.args[:1] != (type(module).forward,):
        return False
    wrapper = sys.modules.get("fairscale.nn.checkpoint.checkpoint_activations")
    return forward.func is getattr(wrapper, "_checkpointed_forward", None)


def _is_einops(module: object) -> bool:
    """Its layers only move axes, and their state changes with its version."""
    return type(module).__module__.startswith("einops.")


def _forward_of(kind: type, watch: Watch) -> object:
    return next(reach.definitions(kind.__mro__, "forward", watch))[1]


def _global_hooks() -> list[Any]:
    return [getattr(torch_module, f"_global{name}", {}) for name in HOOKS]

"""Puts guards on a model's classes, as they are imported or for one model in hand."""

import functools
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

from torch import nn

from evoformer import _usage
from evoformer.compat import MARK, PRECISIONS, TORCH_MODELS, model_of
from evoformer.compat.models import alignment, fast, reach, samplers
from evoformer.compat.models.guard import Guard
from evoformer.compat.models.probe import Setting
from evoformer.compat.models.replacement import Adapter
from evoformer.compat.replay import roles

_guards: dict[type, Guard] = {}
_cast: set[tuple[type, roles.Role]] = set()


@dataclass(frozen=True)
class Accelerated:
    """What `accelerate` did. A layer goes by its name in the model's named_modules()."""

    replaced: tuple[str, ...]
    left: dict[str, str]  # the reason for each

    def __str__(self) -> str:
        lines = [f"Replaced {len(self.replaced)} layers, and left {len(self.left)}."]
        for reason in dict.fromkeys(self.left.values()):
            first, *others = (name for name, why in self.left.items() if why == reason)
            lines.append(f"  {first}{f' and {len(others)} more' * bool(others)}: {reason}")
        return "\n".join(lines)


def accelerate(model: nn.Module, precision: str | None = None) -> Accelerated:
    """Gives this model's pair layers evoformer's forward. Its parameters are not touched.

    A layer is left alone unless its code and state are those of a version that evoformer knows.

    Args:
        precision: "model" keeps the model's own, and "fast" predicts with 16-bit operands. By
            default it is EVOFORMER_PRECISION's, or else "model".
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}. Pass a torch.nn.Module.")
    if precision not in (None, *PRECISIONS):
        raise ValueError(f"precision is {precision!r}. Pass 'model' or 'fast', or leave it out.")
    fast.note(precision)
    replaced, left = [], {}
    for package in {type(layer).__module__.partition(".")[0] for layer in model.modules()}:
        for name, module in list(sys.modules.items()):
            if name.startswith(f"{package}.") and model_of(name, TORCH_MODELS):
                _give_roles(module)
    owners = tuple(owner for owner, _ in _cast)
    for name, layer in model.named_modules():
        if isinstance(layer, owners):
            vars(layer)[MARK] = precision or True
        guard = guard_of(layer)
        if guard is None:
            continue
        vars(layer)[MARK] = precision or True
        if not guard.replacement.is_announced:
            continue
        if refusal := guard.refusal(layer, Setting()):
            left[name] = ". ".join(filter(None, (refusal.reason, refusal.cure)))
        else:
            replaced.append(name)
    if not (replaced or left):
        left[""] = f"no layer of this {type(model).__name__} is from a model that evoformer knows"
    return Accelerated(tuple(replaced), left)


def replace_for_all(module: ModuleType) -> None:
    """For a module that has just been imported."""
    fast.note(None)
    for guard in _guards_in(module):
        guard.is_for_all = True
    roles.for_all.update(_give_roles(module))


def guard_of(layer: nn.Module) -> Guard | None:
    return next(filter(None, map(_guard_on, type(layer).__mro__)), None)


def _guard_on(kind: type) -> Guard | None:
    guard = _guards.get(kind)
    if guard and vars(kind).get(guard.replacement.method) is not guard.wrapper:  # patched since
        _guards[kind] = Guard(guard.replacement, kind, guard.sources)
        _guards[kind].is_for_all = guard.is_for_all
    if guard is None and (model := model_of(kind.__module__, TORCH_MODELS)):
        _usage.models[model] = None
        if kind.__module__ in sys.modules:
            list(_guards_in(sys.modules[kind.__module__]))
    return _guards.get(kind)


def _guards_in(module: ModuleType) -> Iterator[Guard]:
    model = model_of(module.__name__)
    assert model is not None
    adapter = _adapter(model)
    for replacement in adapter.replacements:
        owner = vars(module).get(replacement.classes[0])
        is_here = replacement.module == module.__name__ and hasattr(owner, replacement.method)
        if is_here and isinstance(owner, type):
            if owner not in _guards:
                _guards[owner] = Guard(replacement, owner, adapter.sources)
            yield _guards[owner]


def _give_roles(module: ModuleType) -> list[type]:
    """To the classes that the module defines, which it returns."""
    model, owners = model_of(module.__name__), []
    assert model is not None
    if (loop := _adapter(model).loop) and loop.module == module.__name__:
        samplers.replace_in(module, loop)
    for role in _adapter(model).roles:
        owner = vars(module).get(role.name)
        if role.module == module.__name__ and isinstance(owner, type):
            owners.append(owner)
            if (owner, role) not in _cast:
                _cast.add((owner, role))
                if method := role.give_to(owner):
                    reach.wrappers[method] = owner, method.__wrapped__  # the digest stays
                if isinstance(role, roles.Sampler):
                    alignment.replace_in(module)
                if hasattr(owner, "load_from_checkpoint"):
                    # Not above, since only with Lightning is there sure to be a NumPy.
                    from evoformer.compat.models import checkpoints

                    checkpoints.replace_in(owner)
    return owners


@functools.cache
def _adapter(model: str) -> Adapter:
    adapter: Adapter = importlib.import_module(f"evoformer.compat.models.{model}").ADAPTER
    return adapter

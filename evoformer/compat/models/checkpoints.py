"""Spares the random weights of a model that Lightning builds only to load a checkpoint into it.

The generators move on as they would have, and each weight that is not drawn is marked with NaNs.
So one that the checkpoint does not overwrite shows, as does what was computed from one. The model
is then built and loaded again, in the usual way.
"""

import contextlib
import math
import random
import threading
from collections.abc import Callable, Iterator, Mapping
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from evoformer.compat.models import twister
from evoformer.compat.replay.tape import leaves

_IDLE = frozenset({bool, int, str, set, type(None)})
_FEWEST_NORMALS = 16  # torch draws fewer in pairs, and keeps the second of a pair for later
_FEWEST_ZEROS = 2**15  # the system maps fewer at once
_only_loader = threading.Lock()
_loader: int | None = None


def may_skip(weight: Tensor) -> bool:
    """If so, its initialiser need only move the generator on, and then `mark` it."""
    is_plain = weight.dtype == torch.float32 and weight.is_contiguous() and weight.numel() > 0
    return is_plain and weight.is_cpu and _is_loading()


def mark(weight: Tensor) -> Tensor:
    """At both ends only, so that the rest of its memory is never touched."""
    values = weight.detach().numpy().reshape(-1)
    values[0] = values[-1] = math.nan
    return weight


def _is_loading() -> bool:
    return _loader == threading.get_ident()


def replace_in(owner: Any) -> None:
    if "load_from_checkpoint" in vars(owner):
        return

    def load_from_checkpoint(kind: Any, checkpoint_path: Any, *others: Any, **named: Any) -> Any:
        def load() -> Any:
            return super(owner, kind).load_from_checkpoint(checkpoint_path, *others, **named)

        # A stream could not be read again, and a load that is not strict may well need to be.
        if isinstance(checkpoint_path, str | PathLike) and named.get("strict") is True:
            states = random.getstate(), np.random.get_state(), torch.get_rng_state()
            if (model := _try_without_draws(kind, load)) is not None:
                return model
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])
        return load()

    owner.load_from_checkpoint = classmethod(load_from_checkpoint)


def _try_without_draws(kind: type[nn.Module], load: Callable[[], nn.Module]) -> nn.Module | None:
    global _loader
    if not (twister.is_torchs() and _only_loader.acquire(blocking=False)):
        return None
    draws, own_load, adopted = _Draws(), kind.load_state_dict, set[int]()

    def load_state_dict(model: nn.Module, state_dict: Any, *positional: Any, **named: Any) -> Any:
        if _is_loading():
            adopted.update(_adopt(model, state_dict))
        return own_load(model, state_dict, *positional, **named)

    _loader = threading.get_ident()
    try:
        with (
            contextlib.suppress(Exception),  # the usual load will raise it, unless it is ours
            _overridden(nn.Parameter, "uniform_", lambda *a, **k: draws.uniform(*a, **k)),
            _overridden(nn.Parameter, "normal_", lambda *a, **k: draws.normal(*a, **k)),
            _overridden(nn.Parameter, "fill_", _fill),
            _overridden(kind, "load_state_dict", load_state_dict),
        ):
            model = load()
            draws.settle()
            return model if draws.are_all_known and not _has_nan(model, adopted) else None
        return None
    finally:
        _loader = None
        _only_loader.release()


class _Draws:
    """Those of torch's generator. The skipped ones are owed, and paid in one jump at the end.

    A draw that is made meanwhile gets other values, so it must be for a weight that we mark.
    """

    def __init__(self) -> None:
        self.are_all_known, self._owed, self._state = True, 0, torch.get_rng_state()

    def uniform(self, weight: Tensor, *bounds: Any, **named: Any) -> Tensor:
        if not self._may_spoil(weight, named):
            return Tensor.uniform_(weight, *bounds, **named)
        self._owed += weight.numel()
        return mark(weight)

    def normal(self, weight: Tensor, *moments: Any, **named: Any) -> Tensor:
        if not self._may_spoil(weight, named, _FEWEST_NORMALS):
            return Tensor.normal_(weight, *moments, **named)
        Tensor.normal_(weight, *moments, **named)
        self._state = torch.get_rng_state()
        return mark(weight)

    def settle(self) -> None:
        self._look_for_others()
        twister.advance(torch.default_generator, self._owed)
        self._owed = 0

    def _may_spoil(self, weight: Tensor, named: dict[str, Any], fewest: int = 1) -> bool:
        if not (_is_loading() and weight.is_cpu) or named.get("generator") is not None:
            return False
        if may_skip(weight) and weight.numel() >= fewest:
            self._look_for_others()
            return True
        self.settle()
        return False

    def _look_for_others(self) -> None:
        state = torch.get_rng_state()
        self.are_all_known &= not self._owed or torch.equal(state, self._state)
        self._state = state


def _fill(weight: Tensor, value: Any) -> Tensor:
    """Large weights get zeros that the system has yet to map, and never has to."""
    is_zero = type(value) in (int, float) and value == 0 and math.copysign(1, value) > 0
    if not (is_zero and may_skip(weight) and weight.numel() >= _FEWEST_ZEROS and _is_alone(weight)):
        return Tensor.fill_(weight, value)
    weight.data = torch.from_numpy(np.zeros(weight.shape, np.float32))
    return weight


def _is_alone(weight: Tensor) -> bool:
    """Whether no other tensor has its memory. The storage that we ask is the second holder."""
    storage = weight.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) == 2


def _adopt(model: nn.Module, state_dict: Mapping[str, Any]) -> set[int]:
    """The weights take the checkpoint's memory, which leaves the load nothing to copy.

    Returns the addresses of those that did.
    """
    taken = set()
    for name, weight in model.named_parameters():
        saved = state_dict.get(name)
        if (
            type(saved) is Tensor
            and _form(saved) == _form(weight)
            and saved.data_ptr() not in taken
        ):
            taken.add(saved.data_ptr())
            weight.data = saved
    return taken


def _form(tensor: Tensor) -> object:
    """Only a tensor with memory of its own has the form of another."""
    is_whole = tensor.untyped_storage().nbytes() == tensor.nbytes
    return (tensor.shape, tensor.stride(), tensor.dtype, tensor.device) if is_whole else object()


def _has_nan(model: nn.Module, adopted: set[int]) -> bool:
    held = [v for module in model.modules() for v in vars(module).values() if type(v) not in _IDLE]
    held += [vars(v) for v in held if hasattr(v, "__dict__")]  # such as a moving average
    with torch.no_grad():
        values = leaves(held, Tensor | float)
        values = (v for v in values if not (type(v) is nn.Parameter and v.data_ptr() in adopted))
        return any(math.isnan(v if isinstance(v, float) else v.sum().real) for v in values)


@contextlib.contextmanager
def _overridden(owner: type, name: str, method: object) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, own) if own else delattr(owner, name)

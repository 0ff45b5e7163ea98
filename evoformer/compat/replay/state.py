"""Tells apart the arguments of calls, the modules that take them, and torch's settings."""

import contextlib
import functools
import pickle
import random
import sys
from collections.abc import Hashable, Iterator
from itertools import chain, filterfalse
from numbers import Number
from operator import is_, itemgetter, methodcaller
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from evoformer._torch import precision
from evoformer.compat import MARK, OUR_PREFIX

_PLAIN_SCALARS = frozenset({bool, int, float, str, torch.dtype, torch.device, type(None)})
_SCALARS = (*_PLAIN_SCALARS, Number)
_VALUES = methodcaller("values")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_TORCH_STATE = frozenset(vars(nn.Module())) - {"training"}
_LONGEST_LIST = 64  # a longer one is a record of the input, and not an argument of the network
_DEEPEST = 8
PLAIN_TENSORS = (Tensor, nn.Parameter)


def frozen(value: Any, depth: int = 0) -> Any:
    """A tensor counts by its place in memory, and an object that we cannot read by its identity."""
    if isinstance(value, Tensor):
        if type(value) not in PLAIN_TENSORS or value.layout != torch.strided:
            return id(value)
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    if isinstance(value, _SCALARS):
        return type(value), value
    if depth == _DEEPEST:
        return id(value)
    if isinstance(value, dict):
        return tuple(value), *(frozen(item, depth + 1) for item in value.values())
    if isinstance(value, tuple | list):
        is_short = len(value) <= _LONGEST_LIST
        return (
            tuple(frozen(item, depth + 1) for item in value)
            if is_short
            else (id(value), len(value))
        )
    if type(value) is torch.distributions.Bernoulli:  # each layer's dropout may have its own
        return type(value), repr(value.probs.tolist())
    if isinstance(value, functools.partial):
        return frozen((value.func, value.args, value.keywords), depth + 1)
    if isinstance(value, FunctionType):  # each layer may make its own, from the same code
        closure = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        options = value.__defaults__, value.__kwdefaults__, closure
        return value.__code__, id(value.__globals__), frozen(options, depth + 1)
    return id(value)


def form_of(tensor: Tensor) -> tuple[Hashable, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def settings(sample: Tensor) -> Hashable:
    """Those of torch's that change what an op computes."""
    return (
        precision.autocast_dtype(sample),
        precision.allows_tf32(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_inference_mode_enabled(),
    )


class Snapshot:
    """Of a module and all that is in it. A denoiser has a thousand, so little runs for each."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = _modules_in(root)
        self._states = list(map(vars, self._modules))
        self.weights: list[Tensor] = []  # once its structure has been read
        self.number: int | None = None  # a short name for that, which its holder gives
        everywhere = [vars(torch_module)[f"_global{name}"] for name in _HOOKS]
        self.obstacle = "every module has a hook" if any(everywhere) else self._find_obstacle()
        spaces = [*everywhere, *self._states, *self._each("_parameters", "_buffers", "_modules")]
        spaces += self._each(*_HOOKS)
        self._spaces, self._empty = list(filter(None, spaces)), list(filterfalse(None, spaces))
        self._contents = self._read_contents()

    def holds(self) -> bool:
        """No attribute, weight, child or hook has been replaced. It runs no Python for each."""
        contents = self._read_contents()
        is_as_long = len(contents) == len(self._contents) and not any(self._empty)
        return is_as_long and all(map(is_, contents, self._contents))

    def read_structure(self) -> Hashable:
        """Modules with the same one compute the same function of their `weights`."""
        found: list[object] = []  # flat, to make little work for Python's collector
        numbers: dict[int, int] = {}  # a tied weight has one
        self.weights = []
        for module, state in zip(self._modules, self._states, strict=True):
            found += type(module), *state["_modules"], None
            if type(module).__module__.startswith("einops."):  # each has its own parsed pattern
                found.append(repr(module))
            else:
                for name in _own_names(tuple(state)):
                    kind = type(value := state[name])
                    found += name, kind, value if kind in _PLAIN_SCALARS else frozen(value)
            for name, weight in (*state["_parameters"].items(), *state["_buffers"].items()):
                if weight is not None:
                    if (number := numbers.setdefault(id(weight), len(numbers))) == len(
                        self.weights
                    ):
                        self.weights.append(weight)
                    found += name, number, *form_of(weight), weight.requires_grad
        return tuple(found)

    def _each(self, *names: str) -> Iterator[Any]:
        """These attributes of every module."""
        return chain.from_iterable(map(itemgetter(name), self._states) for name in names)

    def _read_contents(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self._spaces)))

    def _find_obstacle(self) -> str | None:
        """Code that a replay would leave out, or that the recorder would not see."""
        for state in self._states:
            if "_orig_mod" in state["_modules"] or state.get("_compiled_call_impl"):
                return "a part of it is compiled"
        if any(self._each(*_HOOKS)) or any("forward" in state for state in self._states):
            return "a part of it has a hook, or a forward of its own"
        weights = chain.from_iterable(map(_VALUES, self._each("_parameters")))
        if strangers := set(map(type, weights)) - {*PLAIN_TENSORS, type(None)}:
            return f"one of its weights is a {min(kind.__name__ for kind in strangers)}"
        return None


def _modules_in(root: nn.Module) -> list[nn.Module]:
    """Not by `modules`, which takes longer to name each."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]
    return found


@functools.lru_cache(1024)
def _own_names(names: tuple[str, ...]) -> list[str]:
    return [n for n in names if n not in _TORCH_STATE and (n == MARK or OUR_PREFIX not in n)]


def host_generators() -> bytes:
    numpy = sys.modules.get("numpy")
    return pickle.dumps((random.getstate(), numpy and numpy.random.get_state()))


def generators(device: torch.device) -> list[Tensor]:
    """The states of torch's."""
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if _is_gpu(device) else [])]


def set_generators(states: list[Tensor], device: torch.device) -> None:
    torch.set_rng_state(states[0])
    if _is_gpu(device):
        torch.cuda.set_rng_state(states[1], device)


def generators_are_at(states: list[Tensor], device: torch.device) -> bool:
    return all(map(torch.equal, generators(device), states))


@contextlib.contextmanager
def generators_kept(device: torch.device) -> Iterator[None]:
    states = generators(device)
    try:
        yield
    finally:
        set_generators(states, device)


def _is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"

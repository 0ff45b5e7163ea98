"""Tells apart the arguments of calls, the modules that take them, and torch's settings."""

import contextlib
import functools
import pickle
import random
import sys
from collections.abc import Hashable, Iterator
from itertools import chain
from numbers import Number
from operator import is_
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from evoformer._torch import precision
from evoformer.compat import MARK, OUR_PREFIX

_SCALARS = (bool, int, float, str, torch.dtype, torch.device, type(None), Number)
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


def form_of(tensor: Tensor) -> Hashable:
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
    """Of a module and all that is in it."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = list(root.modules())
        self.weights: list[Tensor] = []
        self.obstacle = self._find_obstacle()
        self.structure = self.read_structure()
        names = ("_parameters", "_buffers", "_modules", *_HOOKS)
        spaces = [vars(torch_module)[f"_global{name}"] for name in _HOOKS]
        for state in map(vars, self._modules):
            spaces += state, *map(state.__getitem__, names)
        self._spaces, self._empty = list(filter(None, spaces)), [s for s in spaces if not s]
        self._contents = self._read_contents()

    def holds(self) -> bool:
        """No attribute, weight, child or hook has been replaced. It runs no Python for each."""
        contents = self._read_contents()
        is_as_long = len(contents) == len(self._contents) and not any(self._empty)
        return is_as_long and all(map(is_, contents, self._contents))

    def read_structure(self) -> Hashable:
        """Modules with the same one compute the same function of their `weights`."""
        found: list[object] = []
        numbers: dict[int, int] = {}  # a tied weight has one
        self.weights = []
        for module in self._modules:
            state = vars(module)
            found += type(module), tuple(module._modules), _attributes(module, state)
            for name, weight in chain(module._parameters.items(), module._buffers.items()):
                if weight is not None:
                    if id(weight) not in numbers:
                        numbers[id(weight)] = len(self.weights)
                        self.weights.append(weight)
                    found += name, numbers[id(weight)], form_of(weight), weight.requires_grad
        return tuple(found)

    def _read_contents(self) -> list[object]:
        return list(chain.from_iterable(map(dict.values, self._spaces)))

    def _find_obstacle(self) -> str | None:
        """Code that a replay would leave out, or that the recorder would not see."""
        if any(vars(torch_module)[f"_global{name}"] for name in _HOOKS):
            return "every module has a hook"
        for module in self._modules:
            state = vars(module)
            if "_orig_mod" in module._modules or state.get("_compiled_call_impl"):
                return "a part of it is compiled"
            if "forward" in state or any(map(state.get, _HOOKS)):
                return "a part of it has a hook, or a forward of its own"
            for weight in module._parameters.values():
                if weight is not None and type(weight) not in PLAIN_TENSORS:
                    return f"one of its weights is a {type(weight).__name__}"
        return None


def _attributes(module: nn.Module, state: dict[str, Any]) -> Hashable:
    if type(module).__module__.startswith("einops."):  # each holds its own parse of the pattern
        return repr(module)
    names = [n for n in state if n not in _TORCH_STATE and (n == MARK or OUR_PREFIX not in n)]
    return tuple(names), tuple(frozen(state[name]) for name in names)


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

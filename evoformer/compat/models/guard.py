"""Decides, for each call of a layer, between our forward and the model's own."""

import functools
import inspect
from collections.abc import Callable, Collection, Hashable
from types import FunctionType
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from evoformer import _usage
from evoformer._torch import precision, routing
from evoformer.compat import say_once
from evoformer.compat.models import probe, structure
from evoformer.compat.models.probe import Setting
from evoformer.compat.models.replacement import Replacement

# On the layers that `accelerate` chose. It survives a copy, and means nothing without us.
MARK = "_evoformer_accelerated"

# These choose among a model's kernels, or how it spares memory, and change no result.
_IGNORED = frozenset(
    {
        *("use_kernels", "use_cuequiv_mul", "use_cuequiv_attn"),
        *("triangle_attention", "triangle_multiplicative"),
        *("use_cueq_triangle_kernels", "use_triton_triangle_kernels"),
        *("use_cuequivariance_attention", "use_cuequivariance_multiplicative_update"),
        *("use_deepspeed_evo_attention", "use_memory_efficient_kernel"),
        *("use_lma", "lma_q_chunk_size", "lma_kv_chunk_size"),
        *("chunk_size", "chunk_size_tri_attn", "ckpt_chunk_size"),
        *("_attn_chunk_size", "_inplace_chunk_size"),
    }
)
_REQUIRED = inspect.Parameter.empty
_MOST_VERDICTS = 1024
# Earlier versions of Dynamo cannot hand a module to a function that runs as it traces.
_JUDGES_WHILE_TRACING = torch.__version__ >= "2.13.0a0"

_guards: list["Guard"] = []


class Guard:
    """Of one class. Making it changes the class's forward, but not yet what any layer computes."""

    def __init__(self, replacement: Replacement, owner: Any, known: Collection[str]) -> None:
        self.replacement, self.owner, self.known = replacement, owner, known
        self.is_for_all = False  # and not only for the layers with the mark
        self.own_forward = owner.forward
        ours = _parameters(replacement.forward)
        # A decorator may hide the names, and then the probe tries ours.
        self._defaults = _parameters(self.own_forward) or ours
        self._names, self._ours = tuple(self._defaults), tuple(ours)
        self._passed_over = (self._names[0], *_IGNORED)
        self._verdicts: dict[Hashable, str | None] = {}
        self._number = len(_guards)
        _guards.append(self)

        def forward(layer: Any, *positional: Any, **named: Any) -> Any:
            if self._is_chosen(layer):
                arguments = self._accepted(layer, positional, named)
                if arguments is not None:
                    return self._run_ours(layer, arguments)
            return self.own_forward(layer, *positional, **named)

        # TorchScript compiles the wrapped function's source, but looks in the wrapper's globals.
        names = getattr(self.own_forward, "__globals__", {})
        wrapper = FunctionType(forward.__code__, names, closure=forward.__closure__)
        owner.forward = functools.update_wrapper(wrapper, self.own_forward)

    def refusal(self, layer: nn.Module, setting: Setting) -> str | None:
        """Why the layer keeps its own code for such a call, if it does."""
        key = structure.fingerprint(layer, self.replacement.parts), setting
        if key not in self._verdicts:
            if setting.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return "it was first called while a CUDA graph was captured"
            if len(self._verdicts) >= _MOST_VERDICTS:
                return "its settings keep changing"
            self._verdicts[key] = self._judge(layer, setting)
        return self._verdicts[key]

    def _is_chosen(self, layer: nn.Module) -> bool:
        return self.is_for_all or getattr(layer, MARK, False)

    def _judge(self, layer: nn.Module, setting: Setting) -> str | None:
        kind, replacement = type(layer), self.replacement
        if kind.__module__ != replacement.module or kind.__name__ not in replacement.classes:
            return f"it is a subclass of {self.owner.__name__} that we do not know"
        return structure.unknown_part(layer, replacement.parts, self.known) or probe.Probe(
            replacement, layer, setting, self._run_theirs
        ).difference(self._run_ours)

    def _accepted(
        self, layer: Any, positional: tuple[Any, ...], named: dict[str, Any]
    ) -> dict[str, Any] | None:
        """The arguments that our forward takes, if it is to run."""
        if routing.is_compiling():
            if not _JUDGES_WHILE_TRACING:
                return _say_too_old() if routing.HAS_CUSTOM_OPS else None
        elif probe.thread.wants_own_code:
            return None
        if len(positional) > len(self._names):
            return None
        given = {**self._defaults, **{self._names[i]: a for i, a in enumerate(positional)}, **named}
        first = given[self._names[0]]
        x = given.get("z") if first is None else first  # a block may have no single track
        if not _takes(x):
            return None
        arguments, doubt = {self._ours[0]: first}, None
        for name, value in given.items():
            if value is _REQUIRED:
                return None
            if name in self._ours[1:]:
                arguments[name] = value
            elif name not in self._passed_over and value is not self._defaults.get(name, _REQUIRED):
                doubt = f"it was given {name}, which we do not know"
        try:
            if not self.replacement.fits(layer, first, **_but_first(arguments)):
                return None
        except (AttributeError, KeyError, TypeError):
            doubt = doubt or "it lacks an argument or an attribute that we know it by"
        options, dtypes = [], []
        for name, value in arguments.items():
            if isinstance(value, Tensor):
                dtypes.append((name, value.dtype))
            elif value is None or isinstance(value, (bool, str)):
                options.append((name, value))
        setting = tuple(options), tuple(dtypes), x.device, precision.autocast_dtype(x)
        return arguments if _admits(self._number, layer, doubt, *setting) else None

    def _run_ours(self, layer: nn.Module, arguments: dict[str, Any]) -> Any:
        return self.replacement.forward(layer, arguments[self._ours[0]], **_but_first(arguments))

    def _run_theirs(self, layer: nn.Module, arguments: dict[str, Any]) -> Any:
        named = {n: a for n, a in _but_first(arguments).items() if n in self._defaults}
        named |= {n: None for n in _IGNORED if self._defaults.get(n) is _REQUIRED}
        return self.own_forward(layer, arguments[self._ours[0]], **named)


def _admits(number: int, layer: nn.Module, doubt: str | None, *setting: Any) -> bool:
    guard = _guards[number]
    reason = doubt or guard.refusal(layer, Setting(*setting))
    if reason and guard.replacement.is_announced:
        kind = type(layer)
        name = f"{kind.__module__.partition('.')[0]}'s {kind.__name__}"
        _usage.left_alone[name] = reason
        say_once(f"left {name} alone: {reason}")
    return reason is None


def _say_too_old() -> Any:
    reason = "that needs torch 2.13 or later"
    _usage.left_alone["compiled layers"] = reason
    say_once(f"left the layers inside torch.compile alone: {reason}")


if routing.HAS_CUSTOM_OPS:
    # A compiled model is judged as it is traced.
    _admits = torch.compiler.assume_constant_result(_admits)
    _say_too_old = torch.compiler.assume_constant_result(_say_too_old)


def _takes(x: object) -> TypeGuard[Tensor]:
    if type(x) is not Tensor or x.dim() == 0 or not x.is_floating_point():
        return False
    return x.is_cpu or (x.is_cuda and x.dtype != torch.float64)


def _but_first(arguments: dict[str, Any]) -> dict[str, Any]:
    return dict(list(arguments.items())[1:])


def _parameters(method: Callable[..., Any]) -> dict[str, Any]:
    """The default of each that has a name, after the layer itself."""
    _, *parameters = inspect.signature(method).parameters.values()
    return {
        p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }

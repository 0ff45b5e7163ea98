"""Decides, for each call of a layer, between our forward and the model's own."""

import functools
import inspect
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from evoformer import _usage
from evoformer._torch import precision, routing
from evoformer.compat import MARK, OUR_PREFIX, say_once
from evoformer.compat.models import fast, probe, reach, structure, tracing, verdict
from evoformer.compat.models.probe import Setting
from evoformer.compat.models.replacement import Replacement
from evoformer.compat.models.verdict import Refusal, Verdict

# These choose among a model's kernels, or how it spares memory, and change no result.
IGNORED = frozenset(
    {
        *("use_kernels", "use_cuequiv_mul", "use_cuequiv_attn"),
        *("use_trifast", "use_flash_attn", "use_sdpa"),
        *("triangle_attention", "triangle_multiplicative"),
        *("use_cueq_triangle_kernels", "use_triton_triangle_kernels"),
        *("use_cuequivariance_attention", "use_cuequivariance_multiplicative_update"),
        *("use_deepspeed_evo_attention", "use_memory_efficient_kernel"),
        *("use_lma", "lma_q_chunk_size", "lma_kv_chunk_size"),
        *("chunk_size", "chunk_size_tri_attn", "ckpt_chunk_size"),
        *("_attn_chunk_size", "_inplace_chunk_size", "_inference_cache"),
    }
)
_REQUIRED = inspect.Parameter.empty
_MOST_PROBES = 1024
_PATIENCE, _PAUSE = 16, 256  # in verdicts, and in calls
# Earlier versions of Dynamo cannot hand a module to a function that runs as it traces.
_JUDGES_WHILE_TRACING = torch.__version__ >= "2.13.0a0"

_guards: dict[str, "Guard"] = {}  # not by number, which Dynamo would make a symbol
_topics: set[str] = set()


class _Finding:
    """A verdict on one layer, which keeps it for as long as the snapshot matches."""

    def __init__(self, parts: list[structure.Part], found: Verdict) -> None:
        self.verdict, self.snapshot = found, structure.Snapshot(parts)
        self.fingerprint = structure.fingerprint(parts) if found.needs_probe else None
        self.probed: dict[Hashable, str | None] = {}
        self.refusals = 0  # in a row

    def stands_for(self, layer: nn.Module) -> bool:
        """A layer that is refused, and changes on every call, is judged only now and then."""
        if self.refusals > _PATIENCE and self.refusals % _PAUSE:
            self.refusals += 1
            return True
        return self.snapshot.matches(layer)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return tuple, ()  # a copy is judged afresh, and a pickle opens without us


class Guard:
    """Of one class. Making it changes the class's forward, but not yet what any layer computes."""

    def __init__(self, replacement: Replacement, owner: Any, sources: tuple[str, ...]) -> None:
        self.replacement, self.owner, self.sources = replacement, owner, sources
        self.is_for_all = False  # and not only for the layers with the mark
        own, self._hidden = getattr(owner, replacement.method), vars(owner).get(replacement.method)
        ours = _parameters(replacement.forward)
        # A decorator may hide the names, which are then taken to be ours.
        self.defaults = _parameters(own) or ours
        self._names, self.first = tuple(self.defaults), next(iter(ours))
        self._ours = tuple(name for name in self._names[1:] if name in ours)
        self._required = tuple(n for n, default in self.defaults.items() if default is _REQUIRED)
        self._strange = tuple(n for n in self._names[1:] if n not in ours and n not in IGNORED)
        self._probed: dict[Hashable, str | None] = {}
        self._probes = 0
        self._slot = f"{OUR_PREFIX}finding_{len(_guards)}"
        _guards[self._slot] = self

        def forward(layer: Any, *positional: Any, **named: Any) -> Any:
            if (call := self._accepted(layer, positional, named)) is not None:
                ours, first, arguments = call
                return ours(layer, first, **arguments)
            return self._own_forward(layer)(layer, *positional, **named)

        # TorchScript compiles the wrapped function's source, but looks in the wrapper's globals.
        names = getattr(own, "__globals__", {})
        wrapper = FunctionType(forward.__code__, names, closure=forward.__closure__)
        self.wrapper = functools.update_wrapper(wrapper, own)
        setattr(owner, replacement.method, wrapper)
        reach.wrappers[wrapper] = owner, self._hidden

    def parts_of(self, layer: nn.Module) -> list[structure.Part]:
        return structure.parts_of(layer, self.wrapper, self.replacement.called, self.sources)

    def refusal(self, layer: nn.Module, setting: Setting) -> Refusal | None:
        """Why the layer keeps its own code for such a call, if it does."""
        return self._refusal(layer, self._finding(layer), setting)

    def run_ours(self, layer: nn.Module, arguments: dict[str, Any]) -> Any:
        named = {name: arguments[name] for name in self._ours if name in arguments}
        return self.replacement.forward(layer, arguments[self.first], **named)

    def run_theirs(self, layer: nn.Module, arguments: dict[str, Any]) -> Any:
        named = dict.fromkeys(IGNORED.intersection(self._required))
        named |= {name: arguments[name] for name in self._names[1:] if name in arguments}
        return self._own_forward(layer)(layer, arguments[self.first], **named)

    def fits(self, layer: nn.Module, arguments: dict[str, Any]) -> bool:
        named = {name: arguments[name] for name in self._ours if name in arguments}
        return self._fits(layer, arguments[self.first], named)

    def _own_forward(self, layer: nn.Module) -> Any:
        """An inherited one is looked up each time, since its class may be patched."""
        if self._hidden:
            return self._hidden
        return getattr(super(self.owner, type(layer)), self.replacement.method)

    def _accepted(
        self, layer: Any, positional: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[Callable[..., Any], Any, dict[str, Any]] | None:
        """Our forward, its first argument and its others, if it is to run."""
        if not (self.is_for_all or getattr(layer, MARK, False)):
            return None
        is_compiling = routing.is_compiling()
        if is_compiling and not _JUDGES_WHILE_TRACING:
            return _say_too_old() if routing.HAS_CUSTOM_OPS else None
        if len(positional) > len(self._names) or (not is_compiling and probe.thread.wants_own_code):
            return None
        given = {**self.defaults, **named}
        for index, value in enumerate(positional):
            given[self._names[index]] = value
        for name in self._required:
            if given[name] is _REQUIRED:
                return None
        first, arguments = given[self._names[0]], {name: given[name] for name in self._ours}
        try:
            if not self._fits(layer, first, arguments):
                return None
            is_clear = True
        except (AttributeError, KeyError, TypeError):
            is_clear = False  # a fork, of which the verdict will speak
        stranger = None
        if self._strange or len(given) > len(self._names):
            stranger = self._stranger(given)

        if is_compiling:
            setting = self._setting(first, arguments) if is_clear else ()
            choice, parts = _judge_while_tracing(self._slot, layer, stranger, *setting)
            tracing.read_again(layer, parts)
            forward = (None, self.replacement.forward, self.replacement.around)[choice]
        else:
            finding = self._finding(layer)
            forward = finding.verdict.forward
            if forward is None or finding.verdict.needs_probe or stranger or not is_clear:
                setting = self._setting(first, arguments) if is_clear else ()
                forward = self._choose(layer, finding, stranger, setting)
        if forward is not None and fast.is_chosen(layer) and self.replacement.stream is None:
            forward = functools.partial(fast.lowered, forward)
        return None if forward is None else (forward, first, arguments)

    def _fits(self, layer: nn.Module, first: Any, arguments: dict[str, Any]) -> bool:
        is_first = first is not None and self.replacement.stream is None  # which spares a call
        x = first if is_first else self._stream(first, arguments)
        return _takes(x) and self.replacement.fits(layer, first, **arguments)

    def _stream(self, first: Any, arguments: dict[str, Any]) -> Any:
        if self.replacement.stream is not None:
            return self.replacement.stream(first, **arguments)
        return arguments.get("z") if first is None else first  # a block may have no single track

    def _stranger(self, given: dict[str, Any]) -> str | None:
        """An argument that we do not know, and that is not at its default."""
        for name in given:
            if name not in self.defaults and name not in IGNORED:
                return name
            if name in self._strange and given[name] is not self.defaults[name]:
                return name
        return None

    def _setting(self, first: Any, arguments: dict[str, Any]) -> tuple[Any, ...]:
        x = self._stream(first, arguments)
        options: list[tuple[str, bool | None]] = []
        dtypes = []
        for name, value in {self.first: first, **arguments}.items():
            if isinstance(value, Tensor):
                dtypes.append((name, value.dtype))
            elif value is None:
                options.append((name, None))
            elif isinstance(value, bool):  # Dynamo makes it a constant only at a branch
                options.append((name, True) if value else (name, False))
        return tuple(options), tuple(dtypes), x.device, precision.autocast_dtype(x)

    def _finding(self, layer: nn.Module) -> _Finding:
        last: _Finding | None = layer.__dict__.get(self._slot)
        if last and last.stands_for(layer):
            return last
        vars(layer)[self._slot] = None  # so that the snapshot counts it
        finding = vars(layer)[self._slot] = self._judge(self.parts_of(layer))
        if last and finding.verdict.refusal:
            finding.refusals = last.refusals + 1
        return finding

    def _judge(self, parts: list[structure.Part]) -> _Finding:
        return _Finding(parts, verdict.judge(parts, self.replacement, self.sources))

    def _choose(
        self, layer: nn.Module, finding: _Finding, stranger: str | None, setting: tuple[Any, ...]
    ) -> Callable[..., Any] | None:
        refusal = finding.verdict.refusal
        if refusal is None and stranger:
            reason = f"it was given {stranger}, which we do not know"
            refusal = Refusal(reason, "Leave that at its default to have the layer served")
        elif refusal is None and not setting:
            refusal = Refusal("it lacks an argument or an attribute that we know it by", "")
        elif refusal is None:
            refusal = self._refusal(layer, finding, Setting(*setting))
        if refusal is None:
            return finding.verdict.forward
        if refusal.cure is not None and self.replacement.is_announced:
            kind = type(layer)
            _say(f"{kind.__module__.partition('.')[0]}'s {kind.__name__}", refusal)
        return None

    def _refusal(self, layer: nn.Module, finding: _Finding, setting: Setting) -> Refusal | None:
        if not finding.verdict.needs_probe:
            return finding.verdict.refusal
        probed = finding.probed if finding.fingerprint is None else self._probed
        key = finding.fingerprint, setting
        if key not in probed:
            if setting.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return Refusal("it was first called while a CUDA graph was captured", "")
            if self._probes >= _MOST_PROBES:
                return Refusal("its settings keep changing", "")
            self._probes += 1
            trial = probe.Probe(self.replacement, layer, setting, self.run_theirs, self.parts_of)
            probed[key] = trial.difference(self.run_ours)
        # Whoever asked for the probe is told what it found.
        return None if (reason := probed[key]) is None else Refusal(reason, "")


def _judge_while_tracing(
    slot: str, layer: nn.Module, stranger: str | None, *setting: Any
) -> tuple[int, tracing.Outline]:
    """Which forward to run: the model's, ours, or ours around the parts."""
    guard = _guards[slot]
    parts = guard.parts_of(layer)
    forward = guard._choose(layer, guard._judge(parts), stranger, setting)
    choices = None, guard.replacement.forward, guard.replacement.around
    return choices.index(forward), tracing.outline(parts)


def _say(name: str, refusal: Refusal) -> None:
    _usage.left_alone[name] = refusal.reason
    # A fork's block and its layer are left for one cause, which gets one line.
    topic = refusal.topic or (refusal.reason if refusal.cure else f"{name}: {refusal.reason}")
    if topic not in _topics:
        _topics.add(topic)
        say_once(f"left {name} alone: {refusal.reason}{refusal.cure and '. '}{refusal.cure}")


def _say_too_old() -> Any:
    reason = "that needs torch 2.13 or later"
    _usage.left_alone["compiled layers"] = reason
    say_once(f"left the layers inside torch.compile alone: {reason}")


if routing.HAS_CUSTOM_OPS:
    _judge_while_tracing = torch.compiler.assume_constant_result(_judge_while_tracing)
    _say_too_old = torch.compiler.assume_constant_result(_say_too_old)


def _takes(x: object) -> TypeGuard[Tensor]:
    if type(x) is not Tensor or x.dim() == 0 or not x.is_floating_point():
        return False
    dtype = x.dtype
    # We multiply a 16-bit x in its own dtype, and the model in autocast's.
    if dtype.itemsize == 2 and precision.autocast_dtype(x) not in (None, dtype):
        return False
    return x.is_cpu or (x.is_cuda and dtype != torch.float64)


def _parameters(method: Callable[..., Any]) -> dict[str, Any]:
    """The default of each that has a name, after the layer itself."""
    _, *parameters = inspect.signature(method).parameters.values()
    return {
        p.name: p.default for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    }

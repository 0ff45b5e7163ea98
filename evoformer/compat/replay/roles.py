"""The parts that a model's classes play in a prediction. An adapter lists them."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from evoformer._torch import routing
from evoformer.compat import MARK, collector
from evoformer.compat.replay import prediction, sampler
from evoformer.compat.replay.call import Call
from evoformer.compat.replay.templates import Templates

_FEWEST_STEPS = 12  # recording takes about as long as ten of the model's own


class _Thread(threading.local):
    templates: Templates | None = None
    after_sampling: dict[object, Callable[[], object]] | None = None


thread = _Thread()
for_all: set[type] = set()  # in any other class, a prediction starts only at a marked module


@dataclass(frozen=True)
class Role:
    module: str
    name: str  # of the class

    def give_to(self, owner: type) -> Any:
        """Returns the method that it wraps there, if any."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Method(Role):
    method: str = "forward"

    def give_to(self, owner: type) -> Any:
        own = vars(owner).get(self.method)
        if not inspect.isfunction(own):
            return None

        @functools.wraps(own)
        def method(holder: Any, *positional: Any, **named: Any) -> Any:
            if routing.is_compiling():
                return own(holder, *positional, **named)
            collector.restore()
            if not self._applies(owner, holder):
                return own(holder, *positional, **named)
            return self._run(own, holder, positional, named)

        setattr(owner, self.method, method)
        return method

    def _applies(self, owner: type, holder: Any) -> bool:
        is_chosen = owner in for_all or getattr(holder, MARK, False) or prediction.current()
        return bool(is_chosen) and not getattr(holder, "training", False)

    def _run(
        self, own: Any, holder: Any, positional: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        with prediction.predicting():
            return own(holder, *positional, **named)


class Model(_Method):
    """Its method is one whole prediction."""


@dataclass(frozen=True)
class Sampler(_Method):
    """Its method calls a Denoiser once for each step."""

    steps: str | None = None  # the argument that counts them, or that lists their noise levels

    def _run(
        self, own: Any, holder: Any, positional: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        if thread.after_sampling is not None:
            return own(holder, *positional, **named)
        given = dict(zip(list(inspect.signature(own).parameters)[1:], positional, strict=False))
        steps = (given | named).get(self.steps or "")
        steps = len(steps) if isinstance(steps, Sized) else steps
        with prediction.predicting() as current, _sampling(current, steps):
            return own(holder, *positional, **named)


@contextlib.contextmanager
def _sampling(current: prediction.Prediction, steps: object) -> Iterator[None]:
    current.is_sampling = current.is_replaying and not (
        type(steps) is int and steps < _FEWEST_STEPS
    )
    duties: dict[object, Callable[[], object]] = {}
    thread.after_sampling = duties
    try:
        with sampler.SamplerMode(current) if current.is_sampling else contextlib.nullcontext():
            yield
    finally:
        thread.after_sampling = None
        current.end_sampling()
    for duty in duties.values():
        duty()


class OneLevel(_Method):
    """Its method takes the samples' coordinates, and then a noise level that may be a float."""

    def _run(
        self, own: Any, holder: Any, positional: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        if len(positional) >= 2 and type(positional[1]) is float:
            x, level, *rest = positional
            positional = x, torch.full((1,), level, device=x.device).expand(len(x)), *rest
        return own(holder, *positional, **named)


@dataclass(frozen=True)
class OncePerLevel(_Method):
    """Its method takes each sample's noise level first, and nothing else that is a sample's own.

    Where those are one value in memory, its first result is too, as a transformer then sees.
    """

    # Its callers broadcast that result. Otherwise it is expanded along its last axis.
    is_broadcast: bool = False

    def _run(
        self, own: Any, holder: Any, positional: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        levels = positional[0] if positional else None
        if not (isinstance(levels, Tensor) and levels.dim() and levels.stride(-1) == 0):
            return own(holder, *positional, **named)
        results = own(holder, levels[..., :1], *positional[1:], **named)
        if self.is_broadcast:
            return results
        first, *others = results if isinstance(results, tuple) else (results,)
        shape = *first.shape[:-1], levels.shape[-1]
        return (first.expand(shape), *others) if others else first.expand(shape)


class TemplateLoop(_Method):
    """Its method calls a Template once for each template."""

    def _run(
        self, own: Any, holder: Any, positional: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        with prediction.predicting() as current:
            thread.templates = templates = Templates(current)
            try:
                return own(holder, *positional, **named)
            finally:
                thread.templates = None
                templates.forget()


class Template(_Method):
    """Its method's result depends only on its arguments."""

    def _applies(self, owner: type, holder: Any) -> bool:
        return thread.templates is not None

    def _run(
        self, own: Any, holder: Any, positional: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        assert thread.templates
        return thread.templates.run(Call(holder, functools.partial(own, holder), positional, named))


@dataclass(frozen=True)
class _Module(Role):
    """torch calls a module's _compiled_call_impl in its place, unless that is None.

    As a descriptor it is None outside a prediction, and the class's code stays as it was.
    """

    def give_to(self, owner: type) -> None:
        owner._compiled_call_impl = self  # type: ignore[attr-defined]

    def __get__(self, module: nn.Module | None, owner: type) -> Callable[..., Any] | None:
        current = None if module is None or routing.is_compiling() else prediction.current()
        if current is None or not current.is_replaying:
            return None
        return functools.partial(self._call, current, module)

    def _call(
        self, current: prediction.Prediction, module: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Denoiser(_Module):
    changing: tuple[str, ...]  # the arguments that hold the coordinates and the noise level

    def _call(
        self, current: prediction.Prediction, module: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        with sampler.suspended():
            return current.step(Call(module, module._call_impl, args, kwargs, self.changing))


class Block(_Module):
    """A stack calls many of these in turn, which differ only in their weights."""

    def _call(
        self, current: prediction.Prediction, module: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        return current.block(Call(module, module._call_impl, args, kwargs))

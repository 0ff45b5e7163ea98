"""Stands for one of a model's layers, and decides for each call as JAX traces it."""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import haiku as hk
import jax

from evoformer import _usage
from evoformer.compat import say_once
from evoformer.compat.haiku.replacement import Adapter, Replacement, Unserved, expect
from evoformer.compat.models import known, reach

PATH = Path(__file__).with_name("known.jsonl")

_INTERCEPTORS = sys.modules[hk.intercept_methods.__module__].interceptor_stack


@functools.cache
def table() -> dict[str, list[known.Row]]:
    return known.indexed(known.load(PATH))


class Guard:
    """`before` is called ahead of each call, whoever then serves it."""

    def __init__(
        self,
        home: ModuleType,
        replacement: Replacement,
        adapter: Adapter,
        before: Callable[[], None],
    ) -> None:
        self.name = f"{home.__name__}.{replacement.name}"
        self._home, self._forward, self._before = home, replacement.forward, before
        self._theirs = vars(home)[replacement.name]
        self._model = home.__name__.partition(".")[0]
        self._scope = reach.Scope((f"{self._model}.",), unread=adapter.switches)
        self._is_class = isinstance(self._theirs, type)
        self.stand_in = self._subclass() if self._is_class else self._function()

    def digest(self) -> str:
        if self._is_class:
            return reach.read_within(self._theirs, self._theirs.__call__, self._scope).digest
        return reach.read_within(object, self._theirs, self._scope).digest

    def _subclass(self) -> Any:
        """Haiku names parameters by the method that makes them, which it wraps with the class."""
        theirs = self._theirs

        def __call__(layer: Any, *arguments: Any, **keywords: Any) -> Any:
            return self._call(layer, functools.partial(theirs.__call__, layer), arguments, keywords)

        names = {name: getattr(theirs, name) for name in ("__module__", "__qualname__", "__doc__")}
        return type(theirs)(theirs.__name__, (theirs,), {**names, "__call__": __call__})

    def _function(self) -> Any:
        @functools.wraps(self._theirs)
        def stand_in(*arguments: Any, **keywords: Any) -> Any:
            return self._call(self._home, self._theirs, arguments, keywords)

        return stand_in

    def _call(self, owner: Any, theirs: Any, arguments: Any, keywords: Any) -> Any:
        self._before()
        # Their own code makes the parameters, so that a seed gives the same ones.
        if not hk.running_init():
            signature = inspect.signature(theirs)
            bound = signature.bind(*arguments, **keywords)
            bound.apply_defaults()
            named = dict(bound.arguments)
            needed = [named.pop(n) for n, p in signature.parameters.items() if p.default is p.empty]
            try:
                self._check(owner, needed[0])
                return self._forward(owner, *needed, **named)
            except Unserved as reason:
                self._leave_alone(str(reason))
        return theirs(*arguments, **keywords)

    def _check(self, owner: Any, x: Any) -> None:
        kind = type(owner)
        is_own = not self._is_class or kind is self.stand_in
        expect(is_own, f"{kind.__name__} is a subclass that we do not know")
        is_known = self.digest() in (row.code for row in table().get(self.name, ()))
        expect(is_known, "its code is no version that we know")
        # They would see each call of its children, which our forward never makes.
        expect(not len(_INTERCEPTORS), "Haiku's methods are being intercepted")
        expect(x.dtype != "float64", "it is in float64")
        client = jax.devices()[0].client
        is_ours = client.platform == "cpu" or "cuda" in client.platform_version
        expect(is_ours, "JAX runs on neither an NVIDIA GPU nor the CPU")

    def _leave_alone(self, reason: str) -> None:
        _usage.left_alone[self.name] = reason
        name = self.name.rpartition(".")[2]
        say_once(f"{self._model}'s {name} is left alone: {reason}. It runs its own code.")

"""Tries our forward against a layer's own, on twins of it and a small input."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_map

from evoformer import _usage
from evoformer.compat.models import structure
from evoformer.compat.models.replacement import Draw, Replacement
from evoformer.compat.models.twin import twin_of

# Relative L2 errors in float32. One ReLU that rounding flips moves a gradient by far more than an
# output, and only a gradient that is cut or rerouted need be caught there.
_OUTPUT_LIMIT, _GRADIENT_LIMIT = 1e-4, 2e-2
# How many times the layer's own error ours may have in 16 bits. float32 inside would be thousands.
_ROUNDING_LIMIT = 8

_CPU = torch.device("cpu")

# Takes a layer and its arguments by name.
Forward = Callable[[nn.Module, dict[str, Any]], Any]


class Setting(NamedTuple):
    """All of a call that can change a verdict."""

    options: tuple[tuple[str, object], ...] = ()  # the arguments that are not tensors
    dtypes: tuple[tuple[str, torch.dtype], ...] = ()  # of those that are
    device: torch.device = _CPU
    autocast: torch.dtype | None = None


class _Thread(threading.local):
    wants_own_code = False  # of every layer


thread = _Thread()


class Probe:
    def __init__(
        self,
        replacement: Replacement,
        layer: nn.Module,
        setting: Setting,
        theirs: Forward,
        parts_of: Callable[[nn.Module], list[structure.Part]],
        draws: Callable[[], Draw] = Draw,
    ) -> None:
        self._replacement, self._layer = replacement, layer
        self._setting, self._theirs = setting, theirs
        self._parts_of, self._draws = parts_of, draws

    def difference(self, ours: Forward) -> str | None:
        """Why ours cannot stand in, if it cannot."""
        return _tried(
            lambda: self._predicting(ours) or self._training(ours) or self._lowering(ours)
        )

    def difference_in_predicting(self, ours: Forward) -> str | None:
        return _tried(lambda: self._predicting(ours))

    def difference_in_precision(self, ours: Forward) -> str | None:
        return _tried(lambda: self._lowering(ours))

    @torch.no_grad()
    def _predicting(self, ours: Forward) -> str | None:
        layer, arguments = self.twin(as_called=False)
        before = structure.Snapshot(self._parts_of(layer))
        expected = self._call(self._theirs, layer, arguments, _CPU)
        if not before.matches(layer):
            return "its own forward keeps something from one call to the next"
        found = self._call(ours, *self.twin(as_called=False), _CPU)
        return _mismatch((found, []), (expected, []))

    def _training(self, ours: Forward) -> str | None:
        if dict(self._setting.options).get("inplace_safe") or not self._replacement.has_gradients:
            return None
        return _mismatch(self._train(ours), self._train(self._theirs))

    def _train(self, forward: Forward) -> tuple[list[Tensor], Sequence[Tensor | None]]:
        """In float32 on the CPU: the outputs and the gradients."""
        layer, arguments = self.twin(as_called=False)
        first = next(value for value in arguments.values() if isinstance(value, Tensor))
        leaves = [first.requires_grad_(), *layer.parameters()]
        outputs, draw = self._call(forward, layer, arguments, _CPU), Draw()
        upstream = [draw.normal(*out.shape) for out in outputs]
        return outputs, torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)

    def _lowering(self, ours: Forward) -> str | None:
        """Tries both as the layer was called, where a fork may keep float32 under autocast."""
        _, dtypes, device, autocast = self._setting
        if autocast is None and all(dtype.itemsize > 2 for _, dtype in dtypes):
            return None

        def predict(forward: Forward, as_called: bool) -> list[Tensor]:
            layer, arguments = self.twin(as_called)
            with (
                torch.no_grad(),
                torch.autocast(device.type, autocast, as_called and bool(autocast)),
            ):
                return self._call(forward, layer.eval(), arguments, device if as_called else _CPU)

        try:
            as_called = predict(self._theirs, True)
        except RuntimeError:  # such as bfloat16 on a P100, where only ours can run
            return None
        runs = predict(self._theirs, False), as_called, predict(ours, True)
        for truth, own, found in zip(*runs, strict=True):
            own_error, error = ((out.cpu() - truth).norm() for out in (own, found))
            allowed = _ROUNDING_LIMIT * own_error + _OUTPUT_LIMIT * truth.norm()
            if found.dtype.itemsize < own.dtype.itemsize or error > allowed:
                return "it keeps more precision than we would"
        return None

    def twin(self, as_called: bool) -> tuple[nn.Module, dict[str, Any]]:
        """And its arguments. Unless they are as called, they are in float32 on the CPU."""
        draw, device = self._draws(), self._setting.device if as_called else _CPU
        layer = twin_of(self._layer, draw, device, is_float32=not as_called)
        vars(layer).update(self._replacement.plain)
        dtypes = dict(self._setting.dtypes) if as_called else {}

        def placed(name: str, argument: object) -> object:
            dtype = dtypes.get(name, torch.float32)

            def place(value: object) -> object:
                if not isinstance(value, Tensor):
                    return value
                is_index = value.dtype == torch.int64
                return value.to(device) if is_index else value.bfloat16().to(device, dtype)

            return tree_map(place, argument)

        arguments = {n: placed(n, a) for n, a in self._replacement.example(layer, draw).items()}
        for name, option in self._setting.options:
            if option is None or name not in arguments:
                arguments[name] = option
        return layer, arguments

    def _call(
        self, forward: Forward, layer: nn.Module, arguments: dict[str, Any], device: torch.device
    ) -> list[Tensor]:
        """Both sides draw the same dropout masks, and the program's next draw is unchanged."""
        before, thread.wants_own_code = thread.wants_own_code, forward is self._theirs
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                outputs = tree_flatten(forward(layer, arguments))[0]
        finally:
            thread.wants_own_code = before
        return [output for output in outputs if isinstance(output, Tensor)]


def _tried(compare: Callable[[], str | None]) -> str | None:
    with _apart():
        try:
            return compare()
        except Exception as error:
            return f"it could not be tried ({_briefly(error)})"


def _mismatch(
    found: tuple[list[Tensor], Sequence[Tensor | None]],
    expected: tuple[list[Tensor], Sequence[Tensor | None]],
) -> str | None:
    if [out.shape for out in found[0]] != [out.shape for out in expected[0]] or not all(
        (ours - theirs).norm() <= _OUTPUT_LIMIT * theirs.norm()
        for ours, theirs in zip(found[0], expected[0], strict=True)
    ):
        return "its own forward gives another result"
    # Some gradients are zero but for rounding.
    floor = _OUTPUT_LIMIT * max((float(g.norm()) for g in expected[1] if g is not None), default=0)
    for ours, theirs in zip(found[1], expected[1], strict=True):
        if ours is None or theirs is None:
            is_same = ours is theirs
        else:
            is_same = bool((ours - theirs).norm() <= _GRADIENT_LIMIT * theirs.norm() + floor)
        if not is_same:
            return "its own forward gives other gradients"
    return None


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """Out of whatever the program is in the middle of, and unseen by it."""
    counted, has_mkldnn = _usage.calls.copy(), torch._C._get_mkldnn_enabled()
    threads = torch.get_num_threads()
    with (
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast("cpu", enabled=False),
        # Checkpointing's own would count these tensors as the program's.
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch._C._set_mkldnn_enabled(False)  # it may be set to multiply float32 in bfloat16
        torch.set_num_threads(1)  # or each rank of a node starts one for every core, and all wait
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            torch._C._set_mkldnn_enabled(has_mkldnn)
            _usage.calls.clear()
            _usage.calls.update(counted)


def _briefly(error: Exception) -> str:
    """The first sentence: a cure would be for a caller of our functions."""
    return str(error).partition("\n")[0].partition(". ")[0][:200].rstrip(".") or repr(error)

"""Sees each torch call that a sampler makes between two steps.

It spares the waits for the GPU that hold the next step back, tells the prediction of writes that
would leave a recording stale, and gives the sampler our memory if it runs out.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage, overrides

from evoformer._torch import routing
from evoformer.compat.replay.prediction import DEVICES, Prediction
from evoformer.compat.replay.recorder import address
from evoformer.compat.replay.state import PLAIN_TENSORS
from evoformer.compat.replay.tape import View, leaves

_LARGEST_TABLE = 2**16  # in bytes
_MOST_TABLES = 64
_READS = frozenset({"item", "__bool__", "__float__"})
_COMPARISONS = frozenset(f"{e}{name}{e}" for name in ("gt", "ge", "lt", "le") for e in ("", "__"))
_OPERATORS = "add sub mul truediv div floordiv mod pow and or xor lshift rshift"
_WRITES = frozenset({"__setitem__", "__set__", *(f"__i{name}__" for name in _OPERATORS.split())})


class SamplerMode(overrides.TorchFunctionMode):
    def __init__(self, prediction: Prediction) -> None:
        super().__init__()
        self._prediction = prediction
        # A noise schedule is read an element at a time. The storage keeps its address ours.
        self._on_host: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        named = kwargs or {}
        if routing.is_compiling():
            return func(*args, **named)
        handle = _handler(getattr(func, "__name__", ""))
        if named and (named.get("inplace") or "out" in named):
            self._note_writes(args[:1] if named.get("inplace") else named["out"])
        try:
            return func(*args, **named) if handle is None else handle(self, func, args, named)
        except torch.cuda.OutOfMemoryError:
            if not self._prediction.free_memory():
                raise
        return func(*args, **named)

    def _write(self, func: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        self._note_writes(args[:1] or tuple(named.values())[:1])
        return func(*args, **named)

    def _read(self, func: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        twin = self._twin(args[0])
        return func(args[0] if twin is None else twin)

    def _compare(self, func: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """The host makes the same comparison, for the branch that follows."""
        result = func(*args, **named)
        if len(args) == 2 and type(args[1]) in (int, float) and not named:
            twin = self._twin(args[0])
            if twin is not None and twin.dtype in (torch.float32, torch.float64):
                self._keep(result, func(twin, args[1]).untyped_storage())
        return result

    def _move(self, func: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """The driver has read memory that is not pinned by the time that it returns."""
        tensor, *rest = args
        is_to_gpu = len(rest) == 1 and getattr(rest[0], "type", None) == "cuda" and not named
        if is_to_gpu and type(tensor) is Tensor and tensor.is_cpu and not tensor.is_pinned():
            return func(*args, non_blocking=True)
        return func(*args, **named)

    def _twin(self, element: object) -> Tensor | None:
        """On the host, of one element of a small table on the GPU."""
        if type(element) is not Tensor or element.dim() or element.device.type not in DEVICES:
            return None
        if address(element) not in self._on_host:
            storage = element.untyped_storage()
            if not element.element_size() < storage.nbytes() <= _LARGEST_TABLE:
                return None
            copy = torch.UntypedStorage(storage.nbytes(), device="cpu").copy_(storage)
            self._keep(element, copy)
        found = self._on_host[address(element)] = self._on_host.pop(address(element))
        return View.of(element, 0).on(found[1])

    def _keep(self, tensor: Tensor, copy: UntypedStorage) -> None:
        if len(self._on_host) >= _MOST_TABLES:
            del self._on_host[next(iter(self._on_host))]  # the one that was read longest ago
        self._on_host[address(tensor)] = tensor.untyped_storage(), copy

    def _note_writes(self, written: object) -> None:
        for tensor in leaves(written, Tensor):
            if type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided:
                self._on_host.pop(address(tensor), None)
                self._prediction.note_write(address(tensor))


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """For a denoiser's own code, which it would only slow."""
    if isinstance(overrides._get_current_function_mode(), SamplerMode):
        with overrides._pop_mode_temporarily():
            yield
    else:
        yield


@functools.cache
def _handler(name: str) -> Callable[..., Any] | None:
    if name in _WRITES or (name.endswith("_") and not name.endswith("__")):
        return SamplerMode._write
    if name in _READS:
        return SamplerMode._read
    if name in _COMPARISONS:
        return SamplerMode._compare
    return SamplerMode._move if name == "to" else None

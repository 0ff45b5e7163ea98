"""Runs a call, and puts on a tape only the ops that depend on its changing inputs.

What the other ops compute is kept, where a recorded op reads it. Memory is followed by its
storage, so views and writes in place need no rules of their own.
"""

import functools
import gc
import itertools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from evoformer._torch import precision
from evoformer.compat.replay import Refused, ShortOfMemory
from evoformer.compat.replay.call import copy_of
from evoformer.compat.replay.tape import Step, Tape, View, leaves, replaced

_Function = TypeVar("_Function", bound=Callable[..., Any])
Keep = Callable[[Any], None]  # takes a copy of a call's result
_aten = torch.ops.aten
_INDEXING = {_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_}
_READS_ON_THE_HOST = "it reads a changing value on the host"
_WRITES_OUTSIDE = "it writes to a tensor that outlives the call"
_HAS_CHANGING_SHAPE = "the shape of one of its tensors depends on a changing value"

_active: "Recorder | None" = None


def as_one_step(function: _Function) -> _Function:
    """For our own ops, whose kernels no dispatch mode sees. `inplace` writes the first tensor."""

    @functools.wraps(function)
    def call(*positional: Any, **named: Any) -> Any:
        if _active is None or _active.thread != threading.get_ident():
            return function(*positional, **named)
        return _active.record_whole(function, positional, named)

    return cast(_Function, call)


def address(tensor: Tensor) -> int:
    """Names its storage, for as long as that or a weak reference to it lives."""
    found: int = tensor.untyped_storage()._cdata
    return found


class Recorder(TorchDispatchMode):
    """For one call. A rehearsal is stopped before it changes anything but `inputs`."""

    def __init__(self, inputs: Sequence[Tensor], room: int, keep: Keep | None = None) -> None:
        """It keeps at most `room` bytes.

        With `keep`, the call is no rehearsal. It runs to its end if it can, even once refused.
        """
        super().__init__()  # type: ignore[no-untyped-call]
        self.tape, self.thread = Tape(inputs[0].device), threading.get_ident()
        self.reads: set[int] = set()  # all that was there before the call, and that it read
        self._room, self._input_count, self._keep = room, len(inputs), keep
        self._numbers = itertools.count(len(inputs))
        self._changing = {address(tensor): index for index, tensor in enumerate(inputs)}
        self._constants: dict[int, int] = {}
        self._made: dict[int, StorageWeakRef] = {}
        self._refusal: Refused | None = None

    def record(self, call: Callable[[], Any]) -> Tape:
        global _active
        caches_casts = torch.is_autocast_cache_enabled()
        # Outside inference mode torch breaks each op into the kernels that it would run.
        with (
            warnings.catch_warnings(record=True) as heard,
            torch.inference_mode(False),
            torch.no_grad(),
        ):
            warnings.simplefilter("always")
            torch.set_autocast_cache_enabled(False)
            _active = self
            try:
                with self:
                    result = call()
            finally:
                _active = None
                torch.set_autocast_cache_enabled(caches_casts)
        if self._keep:
            self._keep(replaced(result, Tensor, copy_of))
        if self._refusal:  # even if the model's code caught it
            raise self._refusal
        if any("synchronizing CUDA operation" in str(warning.message) for warning in heard):
            raise Refused("one of its ops waits for the GPU")
        self.tape.result = replaced(result, Tensor, self._view)
        del result
        self._expect_nothing_kept()
        self.reads -= self._made.keys()
        self.tape.plan_lifetimes()
        return self.tape

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        named = kwargs or {}
        if _is_view(func):
            return func(*args, **named)
        return self._record_op(func, args, named)

    def record_whole(
        self, function: Callable[..., Any], positional: tuple[Any, ...], named: dict[str, Any]
    ) -> Any:
        global _active
        first = next(leaves(([t for t in positional if isinstance(t, Tensor)], positional), Tensor))
        written = [first] if named.get("inplace") else []
        _active = None
        try:
            with _disable_current_modes():
                if self._keep and self._refusal:
                    return function(*positional, **named)
                if not self._any_changes(given := _addresses((positional, named))):
                    return self._hoist(function, positional, named, written, given)
                dtype = precision.autocast_dtype(first)
                return self._add_step(function, positional, named, written, dtype)
        finally:
            _active = self

    def _refuse(self, refusal: Refused) -> None:
        self._refusal = refusal
        if not self._keep:
            raise refusal

    def _record_op(self, op: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> Any:
        written = [
            tensor
            for index, name in _written_arguments(op)
            for tensor in leaves(
                positional[index] if index < len(positional) else named.get(name), Tensor
            )
        ]
        if any(t.is_inference() for t in written) and not torch.is_inference_mode_enabled():
            self._keep = None  # torch would write to it, and then raise
            self._refuse(Refused(_WRITES_OUTSIDE))
        if self._keep and self._refusal:
            return op(*positional, **named)
        is_random = torch.Tag.nondeterministic_seeded in op.tags
        given = _addresses((positional, named))
        if is_random and any(leaves((positional, named), torch._C.Generator)):
            self._refuse(Refused("it draws from a generator of its own"))
        if not (self._any_changes(given) or is_random):
            return self._hoist(op, positional, named, written, given)
        if op.overloadpacket in _INDEXING:
            positional = self._with_places(positional)
        elif torch.Tag.dynamic_output_shape in op.tags:
            self._refuse(Refused(_HAS_CHANGING_SHAPE))
        elif op is _aten.segment_reduce.default and not self._any_changes(_addresses(named)):
            if self._keep:  # no call of the model's has checked these lengths yet
                op(*positional, **named)
            named = named | {"unsafe": True}
        if torch.Tag.data_dependent_output in op.tags:
            self._refuse(Refused(_READS_ON_THE_HOST))
        return self._add_step(op, positional, named, written)

    def _with_places(self, positional: tuple[Any, ...]) -> tuple[Any, ...]:
        """Indexing waits for the GPU to count a mask, or to take an index from the host."""
        tensor, indices, *rest = positional
        places: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype not in (torch.bool, torch.uint8):
                places.append(index)
            elif not self._any_changes({address(index)}):
                places += index.nonzero().unbind(1)
            else:
                if not rest:
                    self._refuse(Refused(_HAS_CHANGING_SHAPE))
                return positional
        return tensor, *replaced((places, *rest), Tensor, lambda t: t.to(tensor.device))

    def _any_changes(self, given: set[int]) -> bool:
        changing = self._changing.keys() & given
        self.reads |= given - changing
        return bool(changing)

    def _hoist(
        self, function: Any, positional: Any, named: Any, written: Sequence[Tensor], given: set[int]
    ) -> Any:
        for tensor in written:
            self._prepare_to_write(tensor)
        result = function(*positional, **named)
        for tensor in leaves(result, Tensor):
            # That op is the first that we see of a torch.tensor().
            if address(tensor) not in given or function is _aten.lift_fresh.default:
                self._made[address(tensor)] = StorageWeakRef(tensor.untyped_storage())
        return result

    def _add_step(
        self,
        function: Any,
        positional: Any,
        named: Any,
        written: Sequence[Tensor],
        autocast: torch.dtype | None = None,
    ) -> Any:
        for tensor in written:
            if address(tensor) not in self._changing:
                self._start_from_a_copy(tensor)
            elif (buffer := self._changing[address(tensor)]) < self._input_count:
                self.tape.written.add(buffer)
        views, named_views = replaced((positional, named), Tensor, self._view)
        step = Step(function, views, named_views, [], autocast)
        result = self._run_listening(function, positional, named)
        for tensor in leaves(result, Tensor):
            if not step.makes and tensor.device != self.tape.device:
                self._refuse(Refused(_READS_ON_THE_HOST))
            is_new = not (address(tensor) in self._changing or address(tensor) in self._constants)
            step.makes.append(self._add_buffer(tensor) if is_new else None)
        self.tape.steps.append(step)
        return result

    def _run_listening(self, function: Any, positional: Any, named: Any) -> Any:
        """torch warns of a wait. Under capture, one would leave the stream unusable."""
        if self.tape.device.type != "cuda":
            return function(*positional, **named)
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(1)
        try:
            return function(*positional, **named)
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def _prepare_to_write(self, tensor: Tensor) -> None:
        if address(tensor) not in self._made:
            self._refuse(Refused(_WRITES_OUTSIDE))
        elif (buffer := self._constants.pop(address(tensor), None)) is not None:
            self.tape.constants[buffer] = _copy(self.tape.constants[buffer]).untyped_storage()

    def _start_from_a_copy(self, tensor: Tensor) -> None:
        """Of a constant that now begins to change."""
        storage = tensor.untyped_storage()
        whole = self._view(_bytes_of(storage))
        self._prepare_to_write(tensor)
        self.tape.steps.append(Step(Tensor.clone, (whole,), {}, [self._add_buffer(tensor)]))

    def _add_buffer(self, tensor: Tensor) -> int:
        self._made[address(tensor)] = StorageWeakRef(tensor.untyped_storage())
        buffer = self._changing[address(tensor)] = next(self._numbers)
        return buffer

    def _view(self, tensor: Tensor) -> View:
        place = address(tensor)
        if place in self._changing:
            return View.of(tensor, self._changing[place])
        if place not in self._constants:
            self._constants[place] = buffer = next(self._numbers)
            self.tape.constants[buffer] = storage = tensor.untyped_storage()
            self._room -= storage.nbytes() if place in self._made else 0
            if self._room < 0:
                self._refuse(ShortOfMemory())
        return View.of(tensor, self._constants[place])

    def _expect_nothing_kept(self) -> None:
        def is_any_kept() -> bool:
            made = (self._made[place] for place in self._changing if place in self._made)
            return not all(reference.expired() for reference in made)

        if is_any_kept():
            gc.collect()
            if is_any_kept():
                raise Refused("its code keeps a tensor from each call")


def _addresses(arguments: Any) -> set[int]:
    return set(map(address, leaves(arguments, Tensor)))


def _bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _copy(storage: UntypedStorage) -> Tensor:
    return _bytes_of(storage).clone()


@functools.cache
def _is_view(op: Any) -> bool:
    if op is _aten._unsafe_view.default:
        return True
    if torch.Tag.inplace_view in op.tags:  # such as squeeze_, but not one that changes the storage
        return op.overloadpacket not in (_aten.resize_, _aten.resize_as_, _aten.set_)
    # These may copy, and reach us whole only if their tensors were made in inference mode.
    is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
    return bool(op.is_view) and not is_composite and op is not _aten.lift_fresh.default


@functools.cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(op._schema.arguments)
    return [(i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write]

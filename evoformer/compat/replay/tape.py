"""The ops of one call that depend on its changing inputs, over numbered buffers."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, UntypedStorage


@dataclass(frozen=True, slots=True)
class View:
    """Stands for a tensor. No op that only makes a view is on a tape."""

    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor, buffer: int) -> "View":
        offset = int(tensor.storage_offset())
        return cls(buffer, offset, tensor.shape, tensor.stride(), tensor.dtype)

    def on(self, storage: UntypedStorage) -> Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, self.offset, self.shape, self.strides)


@dataclass(slots=True)
class Step:
    function: Callable[..., Any]
    positional: tuple[Any, ...]
    named: dict[str, Any]
    makes: list[int | None]  # the buffer of each tensor that it returns, where that is a new one
    autocast: torch.dtype | None = None
    frees: list[int] = field(default_factory=list)


@dataclass
class Tape:
    """The first buffers are the inputs."""

    device: torch.device
    steps: list[Step] = field(default_factory=list)
    constants: dict[int, UntypedStorage] = field(default_factory=dict)
    written: set[int] = field(default_factory=set)  # those of the inputs that a step changes
    result: Any = None  # as the call returned it, with Views for its tensors

    def plan_lifetimes(self) -> None:
        """So that a run frees each buffer no later than the model's code did."""
        needed = {view.buffer for view in leaves(self.result, View)}
        for step in reversed(self.steps):
            read = (view.buffer for view in leaves((step.positional, step.named), View))
            touched = {*read, *(buffer for buffer in step.makes if buffer is not None)}
            step.frees = list(touched - needed)
            needed |= touched

    def run(self, inputs: Sequence[UntypedStorage]) -> dict[int, UntypedStorage]:
        """Gives the buffers of the result."""
        buffers = dict(enumerate(inputs)) | self.constants

        def tensor_of(view: View) -> Tensor:
            return view.on(buffers[view.buffer])

        with autocast(self.device, None):  # the recorder saw its casts as ops
            for step in self.steps:
                positional, named = replaced((step.positional, step.named), View, tensor_of)
                with autocast(self.device, step.autocast) if step.autocast else _AS_IT_IS:
                    made = list(leaves(step.function(*positional, **named), Tensor))
                for buffer, tensor in zip(step.makes, made, strict=False):
                    if buffer is not None:
                        buffers[buffer] = tensor.untyped_storage()
                positional = named = made = tensor = None  # type: ignore[assignment]
                for buffer in step.frees:
                    del buffers[buffer]
        return {view.buffer: buffers[view.buffer] for view in leaves(self.result, View)}


_AS_IT_IS = contextlib.nullcontext()
_NESTED = tuple, list, dict


def autocast(device: torch.device, dtype: torch.dtype | None) -> torch.autocast:
    """With no cache, whose casts would outlive the weights that they were made from."""
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


def leaves(value: Any, kind: Any) -> Iterator[Any]:
    """Not torch's pytree, which is several times slower."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, _NESTED):
        for item in value.values() if isinstance(value, dict) else value:
            if isinstance(item, kind):
                yield item
            elif isinstance(item, _NESTED) and item:
                yield from leaves(item, kind)


def replaced(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    """A copy in which each leaf of that kind is changed."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, dict):
        return type(value)((key, replaced(item, kind, change)) for key, item in value.items())
    if not isinstance(value, _NESTED):
        return value
    items = [replaced(item, kind, change) for item in value]
    return value._make(items) if hasattr(value, "_make") else type(value)(items)

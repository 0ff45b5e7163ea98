"""One call of a module, split into what changes from call to call and what does not."""

import functools
import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from evoformer.compat.replay import state


class Call:
    def __init__(
        self,
        module: nn.Module,
        own: Callable[..., Any],
        positional: tuple[Any, ...],
        named: dict[str, Any],
        changing: tuple[str, ...] | None = None,
    ) -> None:
        """`changing` names arguments. With None, every tensor changes."""
        self.module, self._own, self._count = module, own, len(positional)
        self.others: dict[Any, Any] = dict(enumerate(positional)) | named
        places = (
            None if changing is None else {*changing, *_positions(type(module).forward, changing)}
        )
        self._places = [
            place
            for place, value in self.others.items()
            if isinstance(value, Tensor) and (places is None or place in places)
        ]
        self.inputs: list[Tensor] = [self.others.pop(place) for place in self._places]

    def key(self) -> Hashable:
        """Calls with the same one differ only in the values of their inputs."""
        forms, settings = tuple(map(state.form_of, self.inputs)), state.settings(self.inputs[0])
        return tuple(self._places), forms, state.frozen(self.others), settings

    def run(self, inputs: Sequence[Tensor] | None = None) -> Any:
        """The model's own code, on these inputs if they are given."""
        named: dict[Any, Any] = self.others | dict(
            zip(self._places, inputs or self.inputs, strict=True)
        )
        return self._own(*[named.pop(index) for index in range(self._count)], **named)


def span_of(tensor: Tensor) -> Tensor:
    """All the memory from its first element to its last, since it may repeat or skip some."""
    if tensor.is_contiguous():
        return tensor
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.as_strided((1 + sum((size - 1) * stride for size, stride in steps),), (1,))


def copy_of(tensor: Tensor) -> Tensor:
    """With its strides, which choose the kernels that read it."""
    return span_of(tensor).clone().as_strided(tensor.shape, tensor.stride())


@functools.cache
def _positions(forward: Any, names: tuple[str, ...]) -> list[int]:
    _, *parameters = inspect.signature(forward).parameters
    return [index for index, name in enumerate(parameters) if name in names]

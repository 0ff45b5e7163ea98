"""What an adapter declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# Few, and unlike any width.
TOKENS = 5
BATCH = 2


class Draw:
    """Makes a probe's inputs on the CPU, from a generator of its own."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def tokens(self, *shape: int) -> Tensor:
        """Some are so small that a norm's eps shows."""
        return self.normal(*shape) * (2 * self.normal(*shape[:-1], 1) - 2).clamp(max=1).exp()

    def pair(self, channels: int) -> Tensor:
        return self.tokens(BATCH, TOKENS, TOKENS, channels)

    def single(self, channels: int) -> Tensor:
        return self.tokens(BATCH, TOKENS, channels)

    def mask(self, *shape: int) -> Tensor:
        """Every row and column keeps a token, since models differ on those that keep none."""
        mask = (self.normal(*shape) > -0.5).float()
        mask[..., 0] = 1
        if len(shape) > 2:
            mask[..., 0, :] = 1
        return mask

    def pair_mask(self) -> Tensor:
        return self.mask(BATCH, TOKENS, TOKENS)


def _always(*_: object, **__: object) -> bool:
    return True


@dataclass(frozen=True)
class Replacement:
    module: str
    # The class that has `forward`, and then those of its subclasses that only fix its arguments.
    classes: tuple[str, ...]
    # Takes the layer and its first argument, and the rest by the model's names.
    forward: Callable[..., Any]
    # Takes the layer and a Draw, and gives small arguments. The first is forward's first.
    example: Callable[[Any, Draw], dict[str, Any]]
    # Takes forward's arguments. A call that it refuses goes to the model's code, without a word.
    fits: Callable[..., bool] = _always
    # The children that forward does not call, but reads. None is all of them.
    parts: tuple[str, ...] | None = None
    # Attributes that put a layer on its PyTorch path.
    plain: Mapping[str, object] = field(default_factory=dict)
    is_announced: bool = True


@dataclass(frozen=True)
class Adapter:
    replacements: tuple[Replacement, ...]
    # The model's own classes that may be among a replaced layer's parts, beside those replaced.
    primitives: tuple[str, ...] = ()

"""What an adapter declares."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from evoformer.compat.models.samplers import Loop
from evoformer.compat.replay.roles import Role

BATCH = 2


class Unserved(Exception):
    """A layer has a setting under which our forward would compute something else."""


class PastLimits(Unserved):
    def __init__(self, reason: str, is_pair_layer: bool) -> None:
        super().__init__(reason)
        self.is_pair_layer = is_pair_layer


class Draw:
    """Makes a probe's inputs on the CPU, from a generator of its own."""

    length = 5  # in tokens: few, and unlike any width

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def tokens(self, *shape: int) -> Tensor:
        """Some are so small that a norm's eps shows."""
        return self.normal(*shape) * (2 * self.normal(*shape[:-1], 1) - 2).clamp(max=1).exp()

    def pair(self, channels: int) -> Tensor:
        return self.tokens(BATCH, self.length, self.length, channels)

    def single(self, channels: int) -> Tensor:
        return self.tokens(BATCH, self.length, channels)

    def mask(self, *shape: int) -> Tensor:
        """Every row and column keeps a token, since models differ on those that keep none."""
        mask = (self.normal(*shape) > -0.5).float()
        mask[..., 0] = 1
        if len(shape) > 2:
            mask[..., 0, :] = 1
        return mask

    def pair_mask(self) -> Tensor:
        return self.mask(BATCH, self.length, self.length)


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
    # Takes the layer, and raises Unserved unless forward is right for its settings and widths.
    check: Callable[[Any], object] = _always
    # The paths of the children that forward calls. It passes over the code of all others.
    called: tuple[str, ...] = ()
    # Stands for forward where one of those others is wrapped or hooked. It calls every child,
    # and `check` does not apply to it.
    around: Callable[..., Any] | None = None
    # Attributes that put a layer on its PyTorch path.
    plain: Mapping[str, object] = field(default_factory=dict)
    # Its layers have replacements of their own, so little is lost if it is left alone.
    is_block: bool = False
    is_announced: bool = True
    has_gradients: bool = True  # if not, `fits` refuses a call that may need them
    method: str = "forward"  # the one that it replaces. A class has one Replacement at most
    # Takes forward's arguments but the layer, and gives the tensor that a call is judged by, where
    # that is not the first. The fast mode then leaves it to forward to choose its precision.
    stream: Callable[..., Any] | None = None


@dataclass(frozen=True)
class Adapter:
    replacements: tuple[Replacement, ...]
    # These start the names of the modules whose code is the model's own, and not a library's.
    sources: tuple[str, ...]
    roles: tuple[Role, ...] = ()  # for replay
    loop: Loop | None = None  # our sampler, which runs within the role of one

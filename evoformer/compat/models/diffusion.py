"""A block of a model's token transformer as one call of ours, for prediction in float32."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evoformer._ops import passes
from evoformer._ops.diffusion_block import OP
from evoformer._torch import arguments, dispatch, precision, programs, routing
from evoformer.compat.models import settings
from evoformer.compat.models.replacement import BATCH, Draw, PastLimits, Unserved
from evoformer.compat.replay.recorder import as_one_step

Weights = Sequence[Tensor | None]
SAMPLES = 3  # in an example


class Conditioned(NamedTuple):
    """The layers through which the condition reaches one half of a block."""

    x_norm: Any
    norm: Any
    scale: Any
    shift: Any
    output: Any


class Block(NamedTuple):
    attention: Conditioned
    transition: Conditioned
    linears: dict[str, Any]  # by the op's names

    def layers(self) -> dict[str, Any]:
        halves = {"attention": self.attention, "transition": self.transition}
        return self.linears | {
            f"{half}_{name}": layer
            for half, layers in halves.items()
            for name, layer in zip(Conditioned._fields, layers)  # noqa: B905 (Dynamo takes no `strict`)
        }

    def weights(self) -> Weights:
        layers = self.layers()
        places = (name.rpartition("_") for name in OP.constants)
        return [getattr(layers[name], kind) if name in layers else None for name, _, kind in places]


def check(block: Block, heads: int) -> None:
    norms = [norm for half in block[:2] for norm in half[:2]]
    settings.expect_norms(*norms)
    for name, layer in block.layers().items():
        for kind in "weight", "bias":
            if getattr(layer, kind) is not None and f"{name}_{kind}" not in OP.constants:
                raise Unserved(f"its {name} has a {kind}, where we take none")
    weights = [w if w is None else torch.empty_like(w, device="meta") for w in block.weights()]
    channels, condition = block.attention.scale.weight.shape
    shapes = (1, 1, 1, channels), (1, 1, 1, condition), (1, heads, 1, 1)
    streams = [torch.empty(shape, dtype=torch.float32, device="meta") for shape in shapes]
    try:
        arguments.check(OP, [*streams, None, None, *weights], (norms[0].eps,))
    except (TypeError, ValueError) as refusal:
        raise PastLimits(str(refusal).partition(". ")[0].rstrip("."), False) from None


def fits(block: Any, x: Tensor, condition: object, *others: object) -> bool:
    """Training keeps the model's own code, around our attention."""
    if block.training or torch.is_grad_enabled() or x.dim() < 2 or condition is None:
        return False
    given = (tensor for tensor in (x, condition, *others) if tensor is not None)
    is_float32 = all(isinstance(t, Tensor) and t.dtype == torch.float32 for t in given)
    return is_float32 and precision.product_dtype(x) == torch.float32


def run(
    block: Block,
    x: Tensor,
    condition: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    update_mask: Tensor | None = None,
) -> Tensor:
    """The others broadcast to x's leading axes, of which the last may be the samples'."""
    *leading, tokens, channels = x.shape
    is_shared = len(leading) > 0 and (bias.dim() == 3 or bias.shape[-4] == 1)
    samples = leading[-1] if is_shared else 1

    def by_sample(tensor: Tensor, *last: int) -> Tensor:
        return tensor.expand(*leading, *last).reshape(-1, samples, *last)

    # Once, where a replay computes it: the kernels would gather a strided bias on every step.
    bias = by_sample(bias.contiguous(), *bias.shape[-3:])[:, 0]
    streams = [by_sample(x, tokens, channels), by_sample(condition, tokens, condition.shape[-1])]
    masks = [None if m is None else by_sample(m, tokens) for m in (mask, update_mask)]
    weights, options = block.weights(), (block.attention.norm.eps,)
    out: Tensor = _predict([*streams, bias, *masks, *weights], _prepare(weights, options), options)
    return out.view(x.shape)


def example(draw: Draw, channels: int, condition: int) -> tuple[Tensor, Tensor]:
    shape = BATCH, SAMPLES, draw.length
    return draw.tokens(*shape, channels), draw.tokens(*shape, condition)


@as_one_step
def _prepare(weights: Weights, options: tuple[float]) -> list[Tensor] | None:
    """Apart, so that a replay does it once. A tracer records the op whole."""
    if routing.choose(OP.function, *weights) != routing.BARE:
        return None
    return programs.run(OP, passes.PREPARING, weights, options, precision.allows_tf32())


@as_one_step
def _predict(inputs: Weights, prepared: list[Tensor] | None, options: tuple[float]) -> Any:
    if prepared is None or routing.choose(OP.function, *inputs) != routing.BARE:
        return dispatch.call(OP, inputs, options)
    tensors, allows_tf32 = [*inputs, *prepared], precision.allows_tf32()
    return programs.run(OP, passes.PREPARED, tensors, options, allows_tf32, OP.function)[0]

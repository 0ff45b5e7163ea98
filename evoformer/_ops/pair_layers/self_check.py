"""The calls with which the doctor checks the three layers on a GPU."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from evoformer._ops.pair_layers import api
from evoformer._ops.pair_layers.layer import Layer
from evoformer._ops.pair_layers.multiplication import MULTIPLICATION
from evoformer._ops.pair_layers.self_attention import SELF_ATTENTION
from evoformer._ops.pair_layers.transition import TRANSITION
from evoformer._ops.pair_layers.units import FUSED_CHANNELS, FUSED_TF32_CHANNELS
from evoformer._torch import precision
from evoformer._torch.trial import Trial

# The side needs padding, and the channels fill only part of a norm's threads.
_SIDE = 21
_SIZES = {"C": 72, "hidden": 40, "2·hidden": 80, "H": 2, "H·D": 64, "width": 144}


def trials(dtype: torch.dtype, is_brief: bool) -> Iterator[Trial]:
    yield from _each_layer(dtype, False, _SIZES)
    if is_brief:
        return
    if dtype is not torch.float32:
        # Under autocast, 16-bit products around a float32 x have kernels of their own.
        yield from _each_layer(dtype, True, _SIZES)
        for channels in FUSED_CHANNELS:
            yield from _each_layer(dtype, True, _fused_sizes(channels))
    elif precision.flags(dtype):
        for channels in FUSED_TF32_CHANNELS:
            yield from map(
                Trial.without_gradients, _each_layer(dtype, False, _fused_sizes(channels))
            )


def _fused_sizes(channels: int) -> dict[str, int]:
    """These take the fused kernels, where a module has them. Each width has a unit of its own."""
    sizes = dict.fromkeys(("C", "hidden", "H·D"), channels)
    return sizes | {"2·hidden": 2 * channels, "H": channels // 64, "width": 4 * channels}


def _each_layer(dtype: torch.dtype, is_mixed: bool, sizes: dict[str, int]) -> Iterator[Trial]:
    trial = partial(_trial, dtype, is_mixed, sizes)
    yield trial(MULTIPLICATION, api.triangle_multiplicative_update, _multiplication)
    yield trial(SELF_ATTENTION, api.triangle_self_attention, _self_attention)
    yield trial(TRANSITION, api.transition, _transition)


def _trial(
    dtype: torch.dtype,
    is_mixed: bool,
    sizes: dict[str, int],
    layer: Layer,
    function: Callable[..., Tensor],
    reference: Callable[..., Tensor],
) -> Trial:
    generator = torch.Generator().manual_seed(0)
    learned = {"x": torch.randn(_SIDE, _SIDE, sizes["C"], generator=generator)}
    for name, axes in layer.axes.items():
        weight = torch.randn([sizes[axis] for axis in axes], generator=generator)
        learned[name] = weight * (weight.shape[1] ** -0.5 if len(axes) == 2 else 0.3)
        if name.startswith("norm") and name.endswith("weight"):
            learned[name] += 1
    learned = {
        name: t.to(dtype).float() if is_mixed else t.to(dtype) for name, t in learned.items()
    }
    mask = torch.rand(_SIDE, _SIDE, generator=generator) > 0.2

    def call(x: Tensor, **arguments: Tensor) -> Tensor:
        if not is_mixed:
            return function(x, **arguments, residual=True)
        with torch.autocast(x.device.type, dtype):
            return function(x, **arguments, residual=True)

    where = f"{layer.name} under autocast" if is_mixed else layer.name
    where += f", with {sizes['C']} channels"
    return Trial(where, call, reference, learned, {"mask": mask} if layer.takes_pairs else {})


def _apply(weights: dict[str, Tensor], name: str, x: Tensor) -> Tensor:
    parameters = weights[f"{name}_weight"], weights.get(f"{name}_bias")
    if name.startswith("norm"):
        return functional.layer_norm(x, x.shape[-1:], *parameters)
    return functional.linear(x, *parameters)


def _multiplication(x: Tensor, mask: Tensor, **weights: Tensor) -> Tensor:
    apply = partial(_apply, weights)
    y = apply("norm_in", x)
    left, right = (apply("p_in", y) * apply("g_in", y).sigmoid() * mask[..., None]).chunk(2, -1)
    product = apply("norm_out", torch.einsum("ikc,jkc->ijc", left, right))
    return x + apply("p_out", product) * apply("g_out", y).sigmoid()


def _self_attention(x: Tensor, mask: Tensor, **weights: Tensor) -> Tensor:
    apply = partial(_apply, weights)
    y = apply("norm", x)
    q, k, v = (apply(name, y).unflatten(-1, (len(weights["bias_weight"]), -1)) for name in "qkv")
    logits = torch.einsum("nqhd,nkhd->nqkh", q, k) * q.shape[-1] ** -0.5 + apply("bias", y)
    shares = logits.masked_fill(~mask[:, None, :, None], -1e9).softmax(2)
    attended = torch.einsum("nqkh,nkhd->nqhd", shares, v).flatten(-2)
    return x + apply("out", attended * apply("gate", y).sigmoid())


def _transition(x: Tensor, **weights: Tensor) -> Tensor:
    apply = partial(_apply, weights)
    y = apply("norm", x)
    return x + apply("down", functional.silu(apply("gate", y)) * apply("up", y))

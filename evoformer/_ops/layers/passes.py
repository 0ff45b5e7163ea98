"""Runs a layer's pass with the stages that suit its tensors. The arguments have been checked."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evoformer._ops.layers import checks
from evoformer._ops.layers.cpu import TorchStages
from evoformer._ops.layers.gpu import KernelStages
from evoformer._ops.layers.layer import Call, Layer, Options, Weights
from evoformer._ops.layers.stages import Stages
from evoformer._torch import placement

# The products' dtype is already chosen, and autocast must not choose again.
_without_autocast = torch._C._DisableAutocast


def forward(
    layer: Layer,
    x: Tensor,
    mask: Tensor | None,
    weights: Weights,
    options: Options,
    is_saving: bool,
) -> tuple[Tensor, Sequence[Tensor]]:
    """The output and, if it is saving, what the backward pass needs beside the inputs."""
    if x.numel() == 0:
        return empty_results(layer, x, weights, options)
    stages = _stages(layer, x, weights, options)
    call = Call(layer, stages, x, mask, weights, options, options.result_dtype(x))
    with _without_autocast():
        saved = layer.forward(call, is_saving)
    assert call.result is not None
    return call.result, saved


def forward_in_place(
    layer: Layer, x: Tensor, mask: Tensor | None, weights: Weights, options: Options
) -> None:
    if x.numel() == 0:
        return
    call = Call(layer, _stages(layer, x, weights, options), x, mask, weights, options, x.dtype)
    if call.x.data_ptr() == x.data_ptr():  # the stream is a view, and not a copy
        call.result = x
    with _without_autocast():
        layer.forward(call, False)
    assert call.result is not None
    if call.result is not x:
        x.copy_(call.result)
    elif not x.is_inference():
        # So that a graph which saved x refuses to use it.
        torch.autograd.graph.increment_version(x)


def backward(
    layer: Layer,
    options: Options,
    is_learning: bool,
    dout: Tensor,
    x: Tensor,
    mask: Tensor | None,
    *rest: Any,
) -> tuple[Tensor, ...]:
    """dx and, if it is learning, the gradient of each weight that is present.

    `rest` holds the weights, and then what the forward pass saved.
    """
    weights, saved = layer.named(rest[: len(layer.axes)]), rest[len(layer.axes) :]
    learned = {name: w for name, w in weights.items() if w is not None and is_learning}
    if x.numel() == 0:
        return tuple(tensor.new_zeros(tensor.shape) for tensor in (x, *learned.values()))
    call = Call(layer, _stages(layer, x, weights, options), x, mask, weights, options, x.dtype)
    with _without_autocast():
        stream = call.read(dout.to(options.result_dtype(x)))
        gradients = layer.backward(call, stream, saved, is_learning)
    assert call.result is not None
    return call.result, *(_own(gradients[name], w.dtype) for name, w in learned.items())


def spread(
    layer: Layer, inputs: Sequence[Tensor | None], gradients: Sequence[Tensor]
) -> list[Tensor | None]:
    """What `backward` returned, with a place for each of x, the mask and the weights."""
    dx, remaining = gradients[0], iter(gradients[1:])
    weights = inputs[2 : 2 + len(layer.axes)]
    return [dx, None, *(None if weight is None else next(remaining, None) for weight in weights)]


def empty_results(
    layer: Layer, x: Tensor, weights: Weights, options: Options
) -> tuple[Tensor, list[Tensor]]:
    saved = layer.saved(x.shape, layer.measure(weights), options.dtype)
    out = x.new_empty(x.shape, dtype=options.result_dtype(x))
    return out, [x.new_empty(shape, dtype=dtype) for shape, dtype in saved]


def _stages(layer: Layer, x: Tensor, weights: Weights, options: Options) -> Stages:
    place = placement.locate(x)
    # The public functions refuse such calls. cuEquivariance's route lets them through, and says so.
    if place is None or checks.past_limits(x, {"C": x.shape[-1], **layer.measure(weights)}):
        return TorchStages(x.device, options.dtype)
    return KernelStages(place, options.dtype)


def _own(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    """Several gradients can be parts of one product, but each needs memory of its own."""
    return gradient.to(dtype, copy=gradient._is_view())

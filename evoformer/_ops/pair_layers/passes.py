"""Runs a layer's pass with the stages that suit its tensors. The arguments have been checked."""

import copy
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from evoformer import _usage
from evoformer._ops.pair_layers import checks
from evoformer._ops.pair_layers.cpu import TorchStages
from evoformer._ops.pair_layers.gpu import KernelStages, Rehearsal
from evoformer._ops.pair_layers.layer import (
    Call,
    FusedPasses,
    Inputs,
    Layer,
    Options,
    Repeat,
    Results,
)
from evoformer._ops.pair_layers.layer_norm import LAYER_NORM
from evoformer._ops.pair_layers.signatures import Signature
from evoformer._torch import placement, plans, precision
from evoformer._torch.placement import Place

# Blocks of a smaller x would save a few megabytes, and take many times as long to launch.
SMALLEST_LEAN_IN_PLACE = 2**24

# The products' dtype is already chosen, and autocast must not choose again.
_without_autocast = torch._C._DisableAutocast


def forward(
    layer: Layer, inputs: Inputs, options: Options, signature: Signature | None, is_saving: bool
) -> Results:
    """Nothing is kept of a call that has no signature."""
    place = placement.locate(inputs.x)
    key, repeat = _find_repeat(place, inputs, options, signature, ("new", is_saving))
    if place and repeat:
        _usage.calls[layer.name] += 1
        return repeat.run(place, inputs, None, is_saving)
    if inputs.x.numel() == 0:
        return empty_results(layer, inputs, options)
    call, passes = _call(layer, place, inputs, options, options.result_dtype(inputs.x), is_saving)
    call.key = key
    _count(layer, call)
    with _without_autocast():
        saved = passes.forward(call, is_saving)
    assert call.result is not None
    return call.result, saved


def forward_in_place(
    layer: Layer, inputs: Inputs, options: Options, signature: Signature | None, must_be_lean: bool
) -> None:
    """A pass may write to x many times. So the first of each kind is rehearsed, to fail early."""
    x = result = inputs.x
    if x.numel() == 0:
        return
    place = placement.locate(x)
    key, repeat = _find_repeat(place, inputs, options, signature, ("in place", must_be_lean))
    if place and repeat:
        _usage.calls[layer.name] += 1
        repeat.run(place, inputs, x, False)
    else:
        call, passes = _call(layer, place, inputs, options, x.dtype, False)
        call.key = key
        _count(layer, call)
        call.is_lean |= must_be_lean and call.elements >= SMALLEST_LEAN_IN_PLACE
        if call.x.data_ptr() == x.data_ptr():  # the stream is a view, and not a copy
            call.result = x
        with _without_autocast():
            if call.result is x and (call.is_lean or passes is layer):
                _rehearse_once(call, passes)
            passes.forward(call, False)
        assert call.result is not None
        result = call.result
    if result is not x:
        x.copy_(result)
    elif not x.is_inference():
        # So that a graph which saved x refuses to use it.
        torch.autograd.graph.increment_version(x)


def backward(
    layer: Layer, options: Options, is_learning: bool, dout: Tensor, *tensors: Any
) -> tuple[Tensor, ...]:
    """dx and, if it is learning, the gradient of each weight that is present.

    `tensors` are the inputs, and then what the forward pass saved.
    """
    inputs, saved = layer.inputs(tensors), tensors[3 + len(layer.axes) :]
    x, learned = inputs.x, learned_weights(inputs, is_learning)
    if x.numel() == 0:
        return tuple(tensor.new_zeros(tensor.shape) for tensor in (x, *learned.values()))
    call, passes = _call(layer, placement.locate(x), inputs, options, x.dtype, True)
    with _without_autocast():
        stream = call.read(dout.to(options.result_dtype(x)))
        gradients = passes.backward(call, stream, saved, is_learning)
    assert call.result is not None
    return call.result, *(_own(gradients[name], w.dtype) for name, w in learned.items())


def learned_weights(inputs: Inputs, is_learning: bool) -> dict[str, Tensor]:
    return {name: w for name, w in inputs.weights.items() if w is not None and is_learning}


def spread(inputs: Inputs, gradients: Sequence[Tensor]) -> list[Tensor | None]:
    """What `backward` returned, with a place for each input."""
    remaining = iter(gradients[1:])
    dweights = [None if w is None else next(remaining, None) for w in inputs.weights.values()]
    return [gradients[0], None, None, *dweights]


def empty_results(layer: Layer, inputs: Inputs, options: Options) -> tuple[Tensor, list[Tensor]]:
    x = inputs.x
    saved = layer.saved(x.shape, layer.measure(inputs.weights), options.dtype)
    out = x.new_empty(x.shape, dtype=options.result_dtype(x))
    return out, [x.new_empty(shape, dtype=dtype) for shape, dtype in saved]


def _rehearse_once(call: Call, passes: Layer | FusedPasses) -> None:
    key, place = (Rehearsal, call.key), call.stages.place
    if place is None or key in plans.cache:
        return
    rehearsal = copy.copy(call)
    rehearsal.stages, rehearsal.key = Rehearsal(place, call.stages.dtype), None
    passes.forward(rehearsal, False)
    if call.key is not None:
        plans.keep(key, True)


def _find_repeat(
    place: Place | None, inputs: Inputs, options: Options, signature: Signature | None, use: object
) -> tuple[Hashable, Repeat | None]:
    """The key of this kind of call, and its Repeat if one can take the inputs as they are."""
    if place is None or signature is None:
        return None, None
    x, _, update_mask, _ = inputs
    misaligned = x.data_ptr() & 15, update_mask is not None and update_mask.data_ptr() & 15
    key = signature, place[0], options, precision.flags(options.dtype), use, misaligned
    repeat = plans.cache.get(key)
    return key, None if repeat is None or repeat.needs_copies else repeat


def _call(
    layer: Layer,
    place: Place | None,
    inputs: Inputs,
    options: Options,
    result_dtype: torch.dtype,
    is_training: bool,
) -> tuple[Call, Layer | FusedPasses]:
    """The call, and what has its `forward` and `backward`."""
    x = inputs.x
    sizes = {"C": x.shape[-1], **layer.measure(inputs.weights)}
    # The public functions refuse a call past the limits. cuEquivariance's route only says so.
    if place is None or checks.past_limits(x, sizes):
        stages = TorchStages(x.device, options.dtype)
        return Call(layer, stages, inputs, options, result_dtype), layer
    kernels = KernelStages(place, options.dtype)
    call, fused = Call(layer, kernels, inputs, options, result_dtype), layer.fused
    if fused is None or layer.shards is not None or not fused.fits(sizes):
        return call, layer
    return call, fused if kernels.has_fused_kernels(sizes["C"], is_training) else layer


def _count(layer: Layer, call: Call) -> None:
    """Here, so that a compiled graph's calls count too. Plain PyTorch on a GPU is not ours."""
    if layer is not LAYER_NORM and (isinstance(call.stages, KernelStages) or not call.x.is_cuda):
        _usage.calls[layer.name] += 1


def _own(gradient: Tensor, dtype: torch.dtype) -> Tensor:
    """Several gradients can be parts of one product, but each needs memory of its own."""
    return gradient.to(dtype, copy=gradient._is_view())

"""The layers on DTensors, split over batch axes and the first token axis.

Every check looks only at what all ranks know, and comes before the first collective.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from evoformer._ops.pair_layers import checks, eager, passes, signatures
from evoformer._ops.pair_layers.layer import Inputs, Layer, Options
from evoformer._ops.pair_layers.multiplication import MULTIPLICATION
from evoformer._ops.pair_layers.shards import Shards
from evoformer._torch import routing
from evoformer.runtime.plan import dense_strides

_ROWS = -3


@torch.compiler.disable  # type: ignore[misc, untyped-decorator, unused-ignore]
def apply(layer: Layer, inputs: Inputs, options: Options, inplace: bool) -> Tensor:
    x = _as_dtensor("x", inputs.x)
    mesh, axes = x.device_mesh, _split_axes(layer, x)
    weights = [_whole_weight(name, weight, x) for name, weight in inputs.weights.items()]
    mask = _local_mask("mask", inputs.mask, x, [axis and axis + 1 for axis in axes], x.shape[:-1])
    update_mask = _local_mask("update_mask", inputs.update_mask, x, axes, x.shape)
    local = x.to_local()
    if inplace:
        checks.check_no_overlap(x)

    groups = [mesh.get_group(dim) for dim, axis in enumerate(axes) if axis]
    if groups and torch.is_grad_enabled():
        learned = iter(_replicated(groups, *(w for w in weights if w is not None)))
        weights = [None if weight is None else next(learned) for weight in weights]
    if layer.takes_pairs and _ROWS in axes and x.numel():
        group = mesh.get_group(axes.index(_ROWS))
        out = _on_rows(layer, options, group, local, mask, update_mask, weights)
    else:
        out = _run(layer, options, local, mask, update_mask, *weights)
    if inplace:
        local.copy_(out)
        return x
    return DTensor.from_local(out, mesh, x.placements, shape=x.shape, stride=dense_strides(x.shape))


def _on_rows(
    layer: Layer,
    options: Options,
    group: Any,
    x: Tensor,
    mask: Tensor | None,
    update_mask: Tensor | None,
    weights: Sequence[Tensor | None],
) -> Tensor:
    """Streams cannot be transposed by strides here, since a rank has only some of their rows."""
    shape, batch = x.shape, math.prod(x.shape[:_ROWS])
    multiplies = layer is MULTIPLICATION
    shards = Shards(group, shape[-2], options.is_transposed and multiplies)
    is_turned = options.is_transposed and not multiplies

    def as_rows(tensor: Tensor) -> Tensor:
        rows = tensor.expand(*shape[:-1], tensor.shape[-1]).reshape(
            batch, *shape[_ROWS:-1], tensor.shape[-1]
        )
        rows = _transposed(shards, rows) if is_turned else rows
        # A rank with no rows still takes part in each exchange, on a row that counts for nothing.
        return (
            rows if shards.count else torch.cat([rows, rows.new_ones(batch, 1, *rows.shape[2:])], 1)
        )

    if mask is not None:
        # As bytes, since gloo has no bool.
        as_sent = mask.to(torch.uint8) if mask.dtype == torch.bool else mask
        mask = as_rows(as_sent.unsqueeze(-1)).squeeze(-1).to(mask.dtype)
    if update_mask is not None:
        update_mask = as_rows(torch.atleast_1d(update_mask).float())
    layer, options = (
        dataclasses.replace(layer, shards=shards),
        options._replace(is_transposed=False),
    )
    out = _run(layer, options, as_rows(x), mask, update_mask, *weights)
    out = out if shards.count else out[:, :0]
    return (_transposed(shards, out) if is_turned else out).view(shape)


def _run(layer: Layer, options: Options, *tensors: Tensor | None) -> Tensor:
    # A call on some of the rows must not repeat a plain one of the same shapes.
    signature = None if layer.shards else signatures.find(layer.name, tensors)
    if routing.choose(layer.name, *tensors) == routing.BARE:
        return passes.forward(layer, layer.inputs(tensors), options, signature, False)[0]
    out: Tensor = eager.apply(layer, options, signature, *tensors)
    return out


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shards: Shards, rows: Tensor) -> Tensor:
        ctx.shards = shards
        return shards.transpose(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _transposed(ctx.shards, gradient)


class _Replicated(torch.autograd.Function):
    """Passes weights on, and sums their gradients over the ranks in one message."""

    @staticmethod
    def forward(ctx: Any, groups: Sequence[Any], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.groups = groups
        views = tuple(weight.view_as(weight) for weight in weights)
        ctx.mark_non_differentiable(
            *(v for v, w in zip(views, weights, strict=True) if not w.requires_grad)
        )
        return views

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        wide = torch.promote_types(gradients[0].dtype, torch.float32)
        flat = torch.cat([gradient.to(wide).flatten() for gradient in gradients])
        for group in ctx.groups:
            dist.all_reduce(flat, group=group)
        parts = flat.split([gradient.numel() for gradient in gradients])
        pairs = zip(parts, gradients, strict=True)
        return None, *(part.view(g.shape).to(g.dtype, copy=True) for part, g in pairs)


_transposed: Callable[..., Tensor] = _Transposed.apply
_replicated: Callable[..., Sequence[Tensor]] = _Replicated.apply


def _split_axes(layer: Layer, x: DTensor) -> list[int | None]:
    """For each axis of the mesh, the axis of x that it splits, counted from the end."""
    last = _ROWS if layer.takes_pairs else -2
    axes: list[int | None] = []
    for placement in x.placements:
        axis = placement.dim - x.dim() if type(placement) is Shard else None
        is_repeated = layer.takes_pairs and axis == _ROWS and _ROWS in axes
        if not (
            placement.is_replicate() or (axis is not None and axis <= last and not is_repeated)
        ):
            allowed = "batch axes, and once over its first token axis"
            raise ValueError(
                f"x, of shape {list(x.shape)}, is placed as {x.placements}. Replicate it, or shard "
                f"it over {allowed if layer.takes_pairs else 'any axes but the last'}."
            )
        axes.append(axis)
    return axes


def _whole_weight(name: str, weight: Tensor | None, x: DTensor) -> Tensor | None:
    """A plain tensor is taken to be the same on every rank, as a module's parameters are."""
    if not isinstance(weight, DTensor):
        return weight
    _check_mesh(name, weight, x)
    if not all(placement.is_replicate() for placement in weight.placements):
        raise ValueError(f"{name} is placed as {weight.placements}. Replicate every weight.")
    return weight.to_local()


def _local_mask(
    name: str, mask: Tensor | None, x: DTensor, axes: Sequence[int | None], shape: Sequence[int]
) -> Tensor | None:
    """`axes` are those of `shape`, to which the mask broadcasts, along which x is split."""
    if mask is None:
        return None
    mask = _as_dtensor(name, mask)
    _check_mesh(name, mask, x)
    wanted: list[Placement] = []
    for axis, given in zip(axes, mask.placements, strict=True):
        is_split = axis and -axis <= mask.dim() and mask.shape[axis] == shape[axis]
        wanted.append(Shard(mask.dim() + axis) if axis and is_split else Replicate())
        if given != wanted[-1] and not given.is_replicate():
            raise ValueError(
                f"{name} is placed as {mask.placements}, and x as {x.placements}. Shard it along "
                "the same axes, or replicate it."
            )
    return mask.redistribute(placements=wanted).to_local()


def _as_dtensor(name: str, tensor: Tensor) -> DTensor:
    if not isinstance(tensor, DTensor):
        raise TypeError(
            f"{name} is a plain tensor among DTensors, so it could be the whole or this rank's "
            "part. Wrap it with DTensor.from_local."
        )
    return tensor


def _check_mesh(name: str, tensor: DTensor, x: DTensor) -> None:
    if tensor.device_mesh != x.device_mesh:
        raise ValueError(f"{name} and x are on different meshes. Put them on one.")

"""Any op on DTensors. Each rank runs it on its own part, and the first input never moves.

Every check looks only at what all ranks know, and comes before the first collective.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Size, Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from evoformer._ops.op import Op
from evoformer._ops.passes import PREDICTING
from evoformer._program.view import dense_strides
from evoformer._torch import arguments, eager, precision, programs, routing, traced
from evoformer._torch.arguments import Tensors
from evoformer._torch.ranks import Ranks

# One of an op's last axes, by name; a batch axis, counted back from those; or none.
Axis = str | int | None
# Where a rank needs a tensor, and where its gradient then lies.
_Placements = tuple[list[Placement], list[Placement]]


def call(op: Op, tensors: Tensors, options: Sequence[Any]) -> list[Tensor]:
    last_axes = op.last_axes(arguments.as_options(op, options))
    if op.exchanged is None and all(name in last_axes for name in op.inputs):
        return _call(op, tensors, options, _run_traced)
    results: list[Tensor] = _call_untraced(op, tensors, options, _run_with_collectives)
    return results


def _call(op: Op, tensors: Tensors, values: Sequence[Any], run: Callable[..., Any]) -> list[Tensor]:
    options, first = arguments.as_options(op, values), op.inputs[0]
    lead, last_axes = _as_dtensor(op, first, tensors[0], tensors[0]), op.last_axes(options)
    split = _split_axes(op, lead, last_axes.get(first))
    sizes = [0 if axis is None else lead.shape[_index(axis, last_axes[first])] for axis in split]

    wanted: list[_Placements | None] = []
    for index, name in enumerate(op.inputs):
        tensor = tensors[index]
        if tensor is None or (name not in last_axes and not isinstance(tensor, DTensor)):
            wanted.append(None)  # a plain weight is the same on every rank, as a module's are
        else:
            tensor = _as_dtensor(op, name, tensor, lead)
            wanted.append(_placements(op, name, tensor, last_axes.get(name), lead, split, sizes))
    parts = [_local(tensors[index], placements) for index, placements in enumerate(wanted)]

    found, whole = (
        run(op, parts, values, lead, split),
        op.results(arguments.describe(op, tensors), options),
    )
    outputs: list[Tensor] = []
    for index, name in enumerate(op.outputs):
        shape, last = whole[name][0], last_axes.get(name, ())
        placements = [
            Replicate() if a is None else Shard(len(shape) + _index(a, last)) for a in split
        ]
        # The shape is given, since the parts need not be equal.
        layout: Any = {"shape": Size(shape), "stride": dense_strides(shape)}
        outputs.append(DTensor.from_local(found[index], lead.device_mesh, placements, **layout))
    return outputs


_call_untraced: Callable[..., Any] = torch.compiler.disable(_call)


def _as_dtensor(op: Op, name: str, tensor: Any, lead: Any) -> DTensor:
    title = op.titles.get(name, name)
    if not isinstance(tensor, DTensor):
        raise TypeError(
            f"{title} is a plain tensor among DTensors, so it could be the whole or this rank's "
            "part. Wrap it with DTensor.from_local or distribute_tensor."
        )
    if tensor.device_mesh != lead.device_mesh:
        raise ValueError(
            f"{title} and {op.inputs[0]} are on different device meshes. Put them on one."
        )
    return tensor


def _index(axis: str | int, last: tuple[str, ...]) -> int:
    """Counted from the end, as axes broadcast."""
    return (last.index(axis) if isinstance(axis, str) else axis) - len(last)


def _split_axes(op: Op, lead: DTensor, last: tuple[str, ...] | None) -> list[Axis]:
    """For each axis of the mesh, the op's axis that it splits."""
    split: list[Axis] = []
    for placement in lead.placements:
        axis: Axis = None
        # Some versions of torch make the interleaved kind a subclass.
        if last and isinstance(placement, Shard) and not isinstance(placement, _StridedShard):
            place = placement.dim % lead.dim() - lead.dim() + len(last)
            axis = place if place < 0 else last[place]
        is_exchanged = axis is not None and axis == op.exchanged and axis not in split
        if not (
            isinstance(axis, int)
            or axis in op.independent
            or is_exchanged
            or placement.is_replicate()
        ):
            others = [f", or its {name}" for name in op.independent]
            others += [f", or once over its {op.exchanged}"] if op.exchanged else []
            raise ValueError(
                f"{op.inputs[0]}, of shape {list(lead.shape)}, is placed as {lead.placements}, and "
                f"{op.function} would have to gather it. Replicate it, or shard it over batch "
                f"axes{''.join(others)}."
            )
        split.append(axis)
    return split


def _placements(
    op: Op,
    name: str,
    tensor: DTensor,
    last: tuple[str, ...] | None,
    lead: DTensor,
    split: list[Axis],
    sizes: list[int],
) -> _Placements:
    """A weight has no `last` axes."""
    wanted: list[Placement] = []
    of_gradient: list[Placement] = []
    for index, axis in enumerate(split):
        own = 0 if axis is None or last is None else _index(axis, last)
        is_split = -tensor.dim() <= own < 0 and tensor.shape[own] == sizes[index]
        wanted.append(Shard(tensor.dim() + own) if is_split else Replicate())
        # Weights' gradients are summed later, in one message.
        of_gradient.append(wanted[-1] if is_split or own == 0 else Partial())

        given = tensor.placements[index]
        if given == wanted[-1] or name in op.gathered or tensor is lead:
            continue
        placed = f"{op.titles.get(name, name)} is placed as {tensor.placements}"
        if last is None:
            raise ValueError(f"{placed}. Replicate every weight.")
        if name in op.placed_alike or not given.is_replicate():
            cure = "" if name in op.placed_alike else ", or replicate it"
            raise ValueError(
                f"{placed}, and {op.inputs[0]} as {lead.placements}. Redistribute them alike{cure}."
            )
    return wanted, of_gradient


def _local(tensor: Any, placements: _Placements | None) -> Any:
    if placements is None:
        return tensor
    wanted, of_gradient = placements
    if tuple(of_gradient) != tensor.placements:  # even if only its gradient has to move
        tensor = tensor.redistribute(placements=wanted)
    return tensor.to_local(grad_placements=of_gradient)


def _run_traced(
    op: Op, parts: Tensors, values: Sequence[Any], lead: DTensor, split: list[Axis]
) -> Any:
    return traced.call(op, parts, values)


def _run_with_collectives(
    op: Op, parts: list[Any], values: Sequence[Any], lead: DTensor, split: list[Axis]
) -> Sequence[Tensor]:
    options, mesh = arguments.as_options(op, values), lead.device_mesh
    last_axes = op.last_axes(options)
    weights = [i for i, n in enumerate(op.inputs) if n not in last_axes and parts[i] is not None]
    groups = [mesh.get_group(dim) for dim, axis in enumerate(split) if axis is not None]
    if groups and weights and torch.is_grad_enabled():
        for index, weight in zip(
            weights, _replicated(groups, *(parts[i] for i in weights)), strict=True
        ):
            parts[index] = weight
    if op.exchanged is None or op.exchanged not in split or lead.numel() == 0:
        return _run(op, parts, options)

    # Each tensor goes as [batch, rows, columns, channels], and it is the rows that are split.
    shape = parts[0].shape
    ranks = Ranks.of(mesh.get_group(split.index(op.exchanged)), lead.shape[-3])
    turn = _transposed if op.is_turned(options) else lambda _, rows: rows
    for index, name in enumerate(op.inputs):
        if (part := parts[index]) is not None and name in last_axes:
            has_channels = len(last_axes[name]) > 2
            part = torch.atleast_1d(part) if has_channels else part.unsqueeze(-1)
            rows = part.expand(*shape[:-1], part.shape[-1])
            rows = rows.reshape(math.prod(shape[:-3]), *rows.shape[-3:])
            # As bytes, since gloo has no bool.
            rows = turn(ranks, rows.to(torch.uint8) if part.dtype == torch.bool else rows)
            # With no rows it still takes part in each exchange, on one that counts for nothing.
            if not ranks.count:
                rows = torch.cat([rows, rows.new_ones(len(rows), 1, *rows.shape[2:])], 1)
            parts[index] = (rows if has_channels else rows.squeeze(-1)).to(part.dtype)
    out = _run(op, parts, options._replace(ranks=ranks))[0]
    return [turn(ranks, out if ranks.count else out[:, :0]).view(*shape[:-1], out.shape[-1])]


def _run(op: Op, parts: Tensors, options: Any) -> Sequence[Tensor]:
    if routing.choose(op.function, *parts) == routing.BARE:
        return programs.run(op, PREDICTING, parts, options, precision.allows_tf32(), op.function)
    outputs: Sequence[Tensor] = eager.APPLY[op]((options, op.function, len(op.outputs)), *parts)
    return outputs


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ranks: Ranks, rows: Tensor) -> Tensor:
        ctx.ranks = ranks
        return ranks.transpose(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor]:
        return None, _transposed(ctx.ranks, gradient)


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

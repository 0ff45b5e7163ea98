"""Attention on DTensors. Batches, rows and heads are independent, so each rank does its own part.

q, k and v never move. A bias or mask is gathered where the ranks share it, and its gradient is
then summed over them.
"""

from collections.abc import Sequence

from torch import Size, Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from evoformer._ops.attention import traced
from evoformer._ops.attention.checks import measure
from evoformer._ops.attention.geometry import Layout, has_transposed_results, result_strides

# In the logits, the bias, the mask and the statistics. Axes count from the end, as they broadcast.
_HEADS = -3
_ROWS = -4


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    layout: Layout,
    exact_maximum: bool,
) -> tuple[Tensor, Tensor]:
    q = _as_dtensor("q", q, q)
    k, v = _as_dtensor("k", k, q), _as_dtensor("v", v, q)
    geometry = measure(q, k, v, bias, mask, layout)
    heads = -2 if layout == "tokens" else _HEADS
    axes = _split_axes("q", q, heads)
    if _split_axes("k", k, heads) != axes or _split_axes("v", v, heads) != axes:
        raise ValueError(
            f"q, k and v are placed as {q.placements}, {k.placements} and {v.placements}. "
            "Redistribute them alike."
        )
    logit_axes = [_HEADS if axis == heads else axis for axis in axes]
    if bias is not None:
        bias = _local_addend(_as_dtensor("the pair bias", bias, q), logit_axes)
    if mask is not None:
        mask = _local_addend(_as_dtensor("the mask", mask, q), logit_axes)
    out, statistics = traced.attend(
        q.to_local(), k.to_local(), v.to_local(), bias, mask, scale, layout, exact_maximum
    )
    transposed = has_transposed_results(q.to_local().stride(), layout)
    return (
        _whole(out, q, axes, geometry.output(layout), transposed),
        _whole(statistics, q, logit_axes, geometry.per_query(2), False),
    )


def _as_dtensor(name: str, tensor: Tensor, q: Tensor) -> DTensor:
    if not isinstance(tensor, DTensor):
        raise TypeError(
            f"{name} is a plain tensor among DTensors, so it could be the whole or this rank's "
            "part. Wrap it with DTensor.from_local or distribute_tensor."
        )
    if isinstance(q, DTensor) and tensor.device_mesh != q.device_mesh:
        raise ValueError(f"{name} and q are on different device meshes. Put them on one.")
    return tensor


def _split_axes(name: str, tensor: DTensor, heads: int) -> list[int | None]:
    """For each axis of the mesh, the tensor's axis that it splits."""
    axes: list[int | None] = []
    for placement in tensor.placements:
        axis = None
        # Some versions of torch make the interleaved kind a subclass.
        if isinstance(placement, Shard) and not isinstance(placement, _StridedShard):
            axis = placement.dim % tensor.dim() - tensor.dim()
        is_independent = axis is not None and (axis <= _ROWS or axis == heads)
        if not (is_independent or placement.is_replicate()):
            raise ValueError(
                f"{name} is placed as {tensor.placements}, and attention would have to gather it. "
                "Redistribute q, k and v over a batch axis, the rows or the heads."
            )
        axes.append(axis)
    return axes


def _local_addend(addend: DTensor, axes: Sequence[int | None]) -> Tensor:
    placements: list[Placement] = []
    of_gradient: list[Placement] = []
    for axis in axes:
        if axis is not None and addend.dim() >= -axis and addend.shape[axis] != 1:
            placements.append(Shard(addend.dim() + axis))
            of_gradient.append(placements[-1])
        else:
            placements.append(Replicate())
            of_gradient.append(Replicate() if axis is None else Partial())
    return addend.redistribute(placements=placements).to_local(grad_placements=of_gradient)


def _whole(
    part: Tensor, q: DTensor, axes: Sequence[int | None], shape: tuple[int, ...], transposed: bool
) -> DTensor:
    """The shape is given, since the parts need not be equal."""
    placements = [Replicate() if axis is None else Shard(len(shape) + axis) for axis in axes]
    strides = result_strides(shape, transposed)
    return DTensor.from_local(part, q.device_mesh, placements, shape=Size(shape), stride=strides)

"""Checks that a call's tensors fit together."""

import torch
from torch import Tensor

from evoformer._ops.attention.geometry import Geometry, Layout, check_broadcast, measure_shapes

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def measure(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None, layout: Layout
) -> Geometry:
    """Raises TypeError or ValueError on bad input. An int32 mask holds each row's length."""
    _check_types(q, k, v, bias, mask)
    geometry = measure_shapes(tuple(q.shape), tuple(k.shape), tuple(v.shape), layout)
    if bias is not None:
        logits = geometry.per_query(geometry.keys)
        check_broadcast("the pair bias", bias.shape, logits, "[*, N, H, Lq, Lk]")
    if mask is not None:
        name, keys = ("kv_lengths", 1) if mask.dtype == torch.int32 else ("the mask", geometry.keys)
        shape = (*geometry.batch, geometry.rows, 1, 1, keys)
        axes = "[*, N, 1, 1, 1]" if keys == 1 else "[*, N, 1, 1, Lk]"
        check_broadcast(name, mask.shape, shape, axes)
    return geometry


def _check_types(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None) -> None:
    if q.dtype not in FLOATS:
        raise TypeError(f"q is {q.dtype}. Cast q, k and v to float16, bfloat16 or float32.")
    if k.dtype != q.dtype or v.dtype != q.dtype:
        raise TypeError(
            f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}. Cast them to one dtype."
        )
    if bias is not None and bias.dtype not in FLOATS:
        raise TypeError(
            f"the pair bias is {bias.dtype}, but it is added to the logits. Cast it to float16, "
            "bfloat16, float32 or float64, or pass a bool tensor as the mask."
        )
    for name, tensor in (("k", k), ("v", v), ("the pair bias", bias), ("the mask", mask)):
        if tensor is not None and tensor.device != q.device:
            raise ValueError(
                f"q is on {q.device} but {name} is on {tensor.device}. Move them to one device."
            )
    if q.device.type not in ("cuda", "cpu", "meta"):
        raise ValueError(f"q is on {q.device}. Move the inputs to an NVIDIA GPU or to the CPU.")

"""Checks that a call's tensors fit together, and names their sizes."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

# The axes of q, k and v, and the memory order of the output and of their gradients.
#   tokens: [*, N, L, H, D], contiguous
#   heads:  [B, N, H, L, D], contiguous; B may be left out of the inputs
#   cuequivariance: as heads, but a transposed q gives transposed results
Layout = Literal["tokens", "heads", "cuequivariance"]

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
MAX_WIDTH = 128


class Geometry(NamedTuple):
    """Traced code calls the methods: before torch 2.11, Dynamo cannot read a tuple's property."""

    batch: tuple[int, ...]
    rows: int
    heads: int
    queries: int
    keys: int
    width: int

    @property
    def logits(self) -> tuple[int, ...]:
        return self.per_query(self.keys)

    @property
    def statistics(self) -> tuple[int, ...]:
        return self.per_query(2)

    def per_query(self, count: int) -> tuple[int, ...]:
        return (*self.batch, self.rows, self.heads, self.queries, count)

    def output(self, layout: Layout) -> tuple[int, ...]:
        if layout == "tokens":
            return (*self.batch, self.rows, self.queries, self.heads, self.width)
        return (*self.batch, self.rows, self.heads, self.queries, self.width)

    def scale(self, given: float | None) -> float:
        return max(self.width, 1) ** -0.5 if given is None else given


def measure(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None, layout: Layout
) -> Geometry:
    """Raises TypeError or ValueError on bad input. An int32 mask holds each row's length."""
    _check_types(q, k, v, bias, mask)
    geometry = _measure_operands(q, k, v, layout)
    if bias is not None:
        logits = geometry.per_query(geometry.keys)
        check_broadcast("the pair bias", bias, logits, "[*, N, H, Lq, Lk]")
    if mask is not None:
        name, keys = ("kv_lengths", 1) if mask.dtype == torch.int32 else ("the mask", geometry.keys)
        shape = (*geometry.batch, geometry.rows, 1, 1, keys)
        check_broadcast(name, mask, shape, "[*, N, 1, 1, 1]" if keys == 1 else "[*, N, 1, 1, Lk]")
    return geometry


def check_broadcast(name: str, tensor: Tensor, shape: tuple[int, ...], axes: str) -> None:
    fits = tensor.dim() <= len(shape)
    for axis in range(-min(tensor.dim(), len(shape)), 0):
        fits = fits and (tensor.shape[axis] == 1 or tensor.shape[axis] == shape[axis])
    if not fits:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}, which does not broadcast to {axes} = "
            f"{list(shape)}. Give it an axis of size 1 wherever it is shared."
        )


def result_strides(shape: tuple[int, ...], transposed: bool) -> tuple[int, ...]:
    """Contiguous strides, or those of a contiguous tensor with its heads and tokens swapped."""
    order = list(range(len(shape)))
    if transposed:
        order[-3], order[-2] = order[-2], order[-3]
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def has_transposed_results(q: Tensor, layout: Layout) -> bool:
    """Callers transpose q on the way in and the output on the way out; this makes both free."""
    return layout == "cuequivariance" and q.dim() >= 4 and q.stride(-3) < q.stride(-2)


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


def _measure_operands(q: Tensor, k: Tensor, v: Tensor, layout: Layout) -> Geometry:
    axes = "[*, N, L, H, D]" if layout == "tokens" else "[B, N, H, L, D]"
    shapes = []
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        shape = tuple(tensor.shape)
        if len(shape) < 4:
            raise ValueError(
                f"{name} has shape {list(shape)}, but must be {axes}. "
                "For a single row, add an N axis of size 1."
            )
        if layout != "tokens":
            batch = shape[:-4] if len(shape) > 4 else (1,)
            shape = (*batch, shape[-4], shape[-2], shape[-3], shape[-1])
        shapes.append(shape)
    of_q, of_k, of_v = shapes
    if of_k != of_v or of_q[:-3] != of_k[:-3] or of_q[-2:] != of_k[-2:]:
        raise ValueError(
            f"q, k and v have shapes {list(q.shape)}, {list(k.shape)} and {list(v.shape)}. "
            f"Each must be {axes} with the same sizes, except that q may have its own L. "
            "Use expand() to share k and v."
        )
    rows, queries, heads, width = of_q[-4:]
    return Geometry(of_q[:-4], rows, heads, queries, of_k[-3], width)


def check_width(geometry: Geometry) -> None:
    """Holds on the CPU too, so that a model tried there also runs on a GPU."""
    if geometry.width > MAX_WIDTH:
        raise ValueError(
            f"the head width (the last axis of q) is {geometry.width}, and the limit is "
            f"{MAX_WIDTH}. Use more and narrower heads, or torch's scaled_dot_product_attention."
        )

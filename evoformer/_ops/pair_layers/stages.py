"""The steps that the layers are written in.

A stream is a caller's tensor as [batch, rows, columns, channels]. A matrix is an intermediate
result in the products' dtype: [tokens, channels], or as planes, [channels, tokens]. Any result may
take the place of an input of its shape.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from evoformer._ops.pair_layers.abi import Activation
from evoformer._ops.pair_layers.plan import Grid
from evoformer._torch.placement import Place


class Norm(NamedTuple):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    shrinkage: Tensor | None = None  # of the edges whose product it is given


class Gated(NamedTuple):
    """(value + bias) * activation(gate + gate_bias) * either mask. ReLU is of the value."""

    value: Tensor | None  # a backward pass needs it only with an activation
    bias: Tensor | None = None
    gate: Tensor | None = None
    gate_bias: Tensor | None = None
    activation: Activation = Activation.NO_ACTIVATION
    is_planar: bool = False
    keep: Tensor | None = None  # [tokens], for planes
    update_mask: Tensor | None = None  # for finishing: a stream, which may have one channel
    means: Tensor | None = None  # [rows, channels], to add to the value; see Stages.centre
    shrinkage: Tensor | None = None  # multiplies the result, but not the gradients


class Stages(Protocol):
    dtype: torch.dtype  # of the matrices
    place: Place | None

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor: ...

    def vector(self, parameter: Tensor) -> Tensor:
        """A norm's weight or any bias, as the other stages take it."""

    def product(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        """a @ b."""

    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        """`total` and `a` may be batches of matrices, which share `b`."""

    def batched_product(self, a: Tensor, b: Tensor, out: Tensor) -> None: ...

    def sum_over_tokens(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        """a.T @ b, in the dtype of sums."""

    def norm(self, x: Tensor, grid: Grid, norm: Norm, y: Tensor | None = None) -> Tensor:
        """A matrix, new unless it is given, which is finite in the grid's padding."""

    def norm_backward(
        self, x: Tensor, grid: Grid, norm: Norm, dy: Tensor, dout: Tensor | None, dx: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Adds dout to dx, and returns the gradients of the weight and the bias."""

    def plane_norm(self, planes: Tensor, norm: Norm, y: Tensor) -> None: ...

    def plane_norm_backward(self, planes: Tensor, norm: Norm, dy: Tensor) -> tuple[Tensor, Tensor]:
        """Turns dy into the planes' gradient over any shrinkage. Gives the weight's and bias's."""

    def centre(self, values: Tensor, grid: Grid, mask: Tensor | None) -> Tensor:
        """Takes each row's mean over its keys out of attention's values, and returns the means.

        Attention's gradients are then as exact as if the values had no part in common.
        """

    def gate(self, gated: Gated, y: Tensor) -> None: ...

    def gate_backward(
        self, gated: Gated, dy: Tensor, dvalue: Tensor, dgate: Tensor | None, y: Tensor | None
    ) -> None:
        """Also gives y again, if it is wanted."""

    def finish(self, gated: Gated, grid: Grid, x: Tensor | None, out: Tensor) -> None:
        """out = x + gated, in streams."""

    def finish_backward(self, gated: Gated, grid: Grid, dout: Tensor, dvalue: Tensor) -> None:
        """The gate becomes its own gradient. Both gradients are zero in the grid's padding."""


def wide(dtype: torch.dtype) -> torch.dtype:
    """What sums and statistics are taken in."""
    return dtype if dtype is torch.float64 else torch.float32


def is_vector_aligned(tensor: Tensor) -> bool:
    """Whether the kernels can move its last axis 16 bytes at a time."""
    if tensor.is_neg() or tensor.data_ptr() % 16:
        return False
    if tensor.is_contiguous():
        return True
    *steps, last = tensor.stride()
    chunk = 16 // tensor.element_size()
    pairs = zip(tensor.shape, steps, strict=False)
    return last == 1 and all(size == 1 or step % chunk == 0 for size, step in pairs)


def aligned(tensor: Tensor) -> Tensor:
    if is_vector_aligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)

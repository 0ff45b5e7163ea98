"""What each of the three layers declares, and the call that its passes are given."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from evoformer._ops.pair_layers.plan import Grid
from evoformer._ops.pair_layers.shards import Shards
from evoformer._ops.pair_layers.stages import Gated, Norm, Stages, aligned, wide
from evoformer._torch.placement import Place

Weights = Mapping[str, Tensor | None]
Gradients = dict[str, Tensor]
Shape = tuple[int, ...]

# The padding's variance is 0, and its statistics must stay finite.
_SMALLEST_EPS = 1e-20


# From here on, blocks are large enough to cost little time: 2,048 tokens of 128 channels.
LEAN_ELEMENTS = 2**29
# What a lean pass may allocate, in matrices of x's size.
LEAN_SHARE = 1.28


class Options(NamedTuple):
    dtype: torch.dtype  # of the matrix products
    eps: float
    is_transposed: bool  # the incoming edges, or the ending node
    is_residual: bool
    is_bias_transposed: bool  # attention takes its pair bias from the other side of the diagonal

    def result_dtype(self, x: Tensor) -> torch.dtype:
        return x.dtype if self.is_residual else self.dtype


class Inputs(NamedTuple):
    x: Tensor
    # It multiplies the edges. To attention it is as to that op: bool, or else added to the logits.
    mask: Tensor | None
    update_mask: Tensor | None
    weights: Weights


# The output, and what the backward pass needs beside the inputs.
Results = tuple[Tensor, Sequence[Tensor]]
# Also takes the output, if that is to be x, and whether to save.
Run = Callable[[Place, Inputs, Tensor | None, bool], Results]


class Repeat(NamedTuple):
    """A forward pass that is planned once for a kind of call, and then needs only addresses."""

    run: Run
    needs_copies: bool  # of some inputs, so each call must still go through a Call


class Call:
    """One pass of a layer. Its streams are transposed if the layer is, so no pass need know."""

    def __init__(
        self,
        layer: "Layer",
        stages: Stages,
        inputs: Inputs,
        options: Options,
        result_dtype: torch.dtype,
    ) -> None:
        x, mask, update_mask, self.given_weights = self.inputs = inputs
        # Under this, if there is one, a pass may keep a Repeat for later calls of the same kind.
        self.key: Hashable = None
        self.stages, self.options, self.eps = stages, options, max(options.eps, _SMALLEST_EPS)
        self._shape, self.result_dtype = x.shape, result_dtype
        self.shards = layer.shards
        rows, columns = x.shape[-3:-1] if layer.takes_pairs else (1, math.prod(x.shape[:-1]))
        self._stream_shape = -1, rows, columns, x.shape[-1]
        self.x = self.read(x)
        self.mask = None
        if mask is not None:
            self.mask = self._oriented(mask.expand(x.shape[:-1]).reshape(-1, rows, columns))
        self.update_mask = None if update_mask is None else self._read_update_mask(update_mask)
        # The output, or dx. It is allocated late, when the largest matrices are gone.
        self.result: Tensor | None = None
        # Of one entry of the batch. Blocks never span entries, so many small ones would be slow.
        self.elements = rows * columns * x.shape[-1]
        # Whether a forward pass that saves nothing should go by blocks, to spare memory. It then
        # allocates all that it needs before it first writes to the result.
        self.is_lean = self.elements >= LEAN_ELEMENTS and self.shards is None

    @cached_property
    def weights(self) -> Weights:
        """With each vector as the stages take it."""
        return {
            name: weight if weight is None or weight.dim() > 1 else self.stages.vector(weight)
            for name, weight in self.given_weights.items()
        }

    def read(self, tensor: Tensor) -> Tensor:
        """A tensor of x's shape as a stream. It is copied only if no view will do."""
        return self._oriented(aligned(tensor.reshape(self._stream_shape)))

    def result_stream(self) -> Tensor:
        if self.result is None:
            self.result = self.stages.empty(*self._shape, dtype=self.result_dtype)
        return self.as_stream(self.result)

    def as_stream(self, result: Tensor) -> Tensor:
        return self._oriented(result.view(self._stream_shape))

    def finish_rows(self, output: Gated, grid: Grid, rows: tuple[slice, slice]) -> None:
        """Ends a lean pass for a slice of the batch and of its rows."""
        mask = None if self.update_mask is None else self.update_mask[rows]
        x, out = self.residual(self.x[rows]), self.result_stream()[rows]
        self.stages.finish(output._replace(update_mask=mask), grid, x, out)

    def residual(self, stream: Tensor) -> Tensor | None:
        return stream if self.options.is_residual else None

    def weight(self, name: str) -> Tensor:
        """A matrix that is known to be present."""
        weight = self.given_weights[name]
        assert weight is not None
        return weight

    def matrix(self, name: str) -> Tensor:
        return self.weight(name).to(self.options.dtype)

    def norm(self, name: str) -> Norm:
        return Norm(self.weights[f"{name}_weight"], self.weights[f"{name}_bias"], self.eps)

    def as_matrix(self, dout: Tensor, grid: Grid, update_mask: Tensor | None) -> Tensor:
        """The gradient of an update that has no gate, on a grid with no padding."""
        if dout.dtype is self.options.dtype and dout.is_contiguous() and update_mask is None:
            return dout.view(-1, dout.shape[-1])
        matrix = self.stages.empty(grid.tokens(), dout.shape[-1])
        self.stages.finish_backward(Gated(None, update_mask=update_mask), grid, dout, matrix)
        return matrix

    def linear_gradients(self, name: str, dresult: Tensor, inputs: Tensor) -> Gradients:
        """Those of NAME_weight and NAME_bias. Both matrices have a line for each token."""
        weight = {f"{name}_weight": self.stages.sum_over_tokens(dresult, inputs)}
        return weight | self.bias_gradient(name, dresult)

    def bias_gradient(self, name: str, dresult: Tensor) -> Gradients:
        if self.given_weights[f"{name}_bias"] is None:
            return {}
        return {f"{name}_bias": dresult.sum(0, dtype=wide(dresult.dtype))}

    def _read_update_mask(self, mask: Tensor) -> Tensor:
        mask = torch.atleast_1d(mask).to(wide(self.options.dtype))
        channels = mask.shape[-1]
        stream = aligned(mask).expand(*self._shape[:-1], channels)
        return self._oriented(stream.reshape(*self._stream_shape[:-1], channels))

    def _oriented(self, tensor: Tensor) -> Tensor:
        return tensor.transpose(1, 2) if self.options.is_transposed else tensor


def front(buffer: Tensor, *shape: int) -> Tensor:
    """The start of a flat buffer, as a matrix."""
    return buffer[: math.prod(shape)].view(shape)


class FusedPasses(NamedTuple):
    """They take the place of a Layer's own, if the GPU has fused kernels and its axes fit."""

    fits: Callable[[dict[str, int]], bool]
    forward: Callable[[Call, bool], Sequence[Tensor]]
    backward: Callable[[Call, Tensor, Sequence[Tensor], bool], Gradients]


@dataclass(frozen=True)
class Layer:
    name: str
    takes_pairs: bool  # x is [*, N, N, C] and has a mask; otherwise it is [*, C]
    # Each weight's axes by name, in the order of the op's schema.
    axes: Mapping[str, tuple[str, ...]]
    # The weights that cannot be None. Each is a matrix.
    required: tuple[str, ...]
    # The length of each axis but C, and a sentence that says where they come from.
    measure: Callable[[Weights], dict[str, int]]
    origin: str
    # Fills the call's result. If asked to, it returns what the backward pass needs.
    forward: Callable[[Call, bool], Sequence[Tensor]]
    # Takes dout and those tensors, and fills the call's result with dx. If asked to, it returns
    # the weights' gradients, in any dtype.
    backward: Callable[[Call, Tensor, Sequence[Tensor], bool], Gradients]
    # The shape and dtype of each saved tensor, from x's shape, the axes and the products' dtype.
    saved: Callable[[Shape, dict[str, int], torch.dtype], list[tuple[Shape, torch.dtype]]]
    saved_count: int
    fused: FusedPasses | None = None
    shards: Shards | None = None  # in a copy, for a call that has only some of the rows

    def inputs(self, tensors: Sequence[Any]) -> Inputs:
        """From x, the two masks and the weights in a row, as autograd and the ops take them."""
        weights = {name: tensors[3 + index] for index, name in enumerate(self.axes)}
        return Inputs(tensors[0], tensors[1], tensors[2], weights)

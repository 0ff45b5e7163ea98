"""One pass of a layer, as it is being recorded."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple, Protocol

from evoformer._ops.tokenwise import steps
from evoformer._ops.tokenwise.steps import Gated, Grid, Norm
from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import View, wide
from evoformer.runtime.abi import Type

Gradients = dict[str, View]

# From here on, blocks are large enough to cost little time: 2,048 tokens of 128 channels.
LEAN_ELEMENTS = 2**29
# Blocks of a smaller x would save a few megabytes, and take many times as long to launch.
SMALLEST_LEAN_IN_PLACE = 2**24
# What a lean pass may allocate, in matrices of x's size.
LEAN_SHARE = 1.28

# The padding's variance is 0, and its statistics must stay finite.
_SMALLEST_EPS = 1e-20


class Ranks(Protocol):
    """Those that each hold some rows of x. The framework runs these steps, on its own tensors."""

    start_gathering: Callable[..., None]  # `rows`, [batch, rows, ...]
    finish_gathering: Callable[..., None]  # into `whole`
    sum_rows: Callable[..., None]  # of `whole`, into this rank's `rows`
    multiply: Callable[..., None]  # planes `a` and `b` into `result`


class Options(NamedTuple):
    dtype: Type  # of the matrix products
    eps: float
    transposed: bool  # the incoming edges, or the ending node
    residual: bool
    bias_transposed: bool  # attention takes its pair bias from the other side of the diagonal
    inplace: bool = False
    must_be_lean: bool = (
        True  # or else a call in place takes the faster way, unless x is very large
    )
    is_unlimited: bool = True  # a call that the kernels cannot take runs plain, and is not refused
    ranks: Ranks | None = None


class Call:
    """Its tensors are [batch, rows, columns, channels], and transposed if the layer is.

    `mask` multiplies the edges. To attention it is bool, or else added to the logits.
    """

    def __init__(
        self, r: Recorder, views: Views, weights: Views, options: Options, takes_pairs: bool
    ) -> None:
        x, mask, update_mask, dout = map(views.get, ("x", "mask", "update_mask", "dout"))
        assert x is not None
        self.r, self.options, self.views, self.given_weights = r, options, views, weights
        self.type, self.eps = options.dtype, max(options.eps, _SMALLEST_EPS)
        self._shape, self.channels = x.shape, x.shape[-1]
        rows, columns = x.shape[-3:-1] if takes_pairs else (1, math.prod(x.shape[:-1]))
        self.grid = Grid(x.size // (rows * columns * self.channels), rows, columns)
        self.x = self.read(x)
        self.mask = mask and self._oriented(r.reshape(mask.expand(*x.shape[:-1]), *self.grid))
        self.update_mask = update_mask and self._read_update_mask(update_mask)

        # The output, or dx: first in x's shape, and then as the kernels take it.
        self.is_in_place = options.inplace and self.x.buffer is x.buffer
        self.output_type = x.type if options.residual else self.type
        self.whole = (
            x if self.is_in_place else r.empty(x.type if dout else self.output_type, *x.shape)
        )
        self.result = self.read(self.whole)

        # Of one entry of the batch. Blocks never span entries, so many small ones would be slow.
        self.elements = rows * columns * self.channels
        is_asked = options.inplace and options.must_be_lean
        smallest = min(SMALLEST_LEAN_IN_PLACE, LEAN_ELEMENTS) if is_asked else LEAN_ELEMENTS
        # Whether a forward pass that saves nothing should go by blocks, to spare memory.
        self.is_lean = self.elements >= smallest and options.ranks is None

    @cached_property
    def weights(self) -> Views:
        """With each vector as the tokenwise kernels take it."""
        return {
            name: self.r.aligned(w, wide(self.type)) if w and w.rank == 1 else w
            for name, w in self.given_weights.items()
        }

    def readable_weights(self, *names: str) -> dict[str, View | None]:
        """Those named, or all, for a kernel that reads any of three types wherever it starts."""
        found = {name: self.given_weights[name] for name in names or self.given_weights}
        for name, weight in found.items():
            if weight and weight.type is Type.F64:
                found[name] = self.r.clone(weight, Type.F32)
            elif weight and not weight.is_contiguous:
                found[name] = self.r.clone(weight)
        return found

    def read(self, view: View) -> View:
        """One of x's shape as a tensor. It is copied only if no view will do."""
        return self._oriented(self.r.aligned(self.r.reshape(view, *self.grid, self.channels)))

    def saved(self, name: str) -> View:
        view = self.views[name]
        assert view is not None
        return self.r.contiguous(view)

    def empty(self, *shape: int) -> View:
        return self.r.empty(self.type, *shape)

    def residual(self, tensor: View) -> View | None:
        return tensor if self.options.residual else None

    def weight(self, name: str) -> View:
        """A matrix that is known to be present."""
        weight = self.given_weights[name]
        assert weight is not None
        return weight

    def matrix(self, name: str) -> View:
        return self.r.cast(self.weight(name), self.type)

    def norm(self, name: str) -> Norm:
        return Norm(self.weights[f"{name}_weight"], self.weights[f"{name}_bias"], self.eps)

    def normalised(
        self, name: str, grid: Grid, x: View | None = None, y: View | None = None
    ) -> View:
        y = y or self.empty(grid.tokens, self.channels)
        return steps.norm(self.r, x or self.x, grid, self.norm(name), y)

    def finish(self, output: Gated, grid: Grid, part: tuple[slice, ...] = ()) -> None:
        """Ends a forward pass, for all of x or some of it."""
        output = output._replace(update_mask=self.update_mask and self.update_mask[part])
        steps.finish(self.r, output, grid, self.residual(self.x[part]), self.result[part])

    def finish_backward(
        self, name: str, grid: Grid, dy: View, dout: View, part: tuple[slice, ...] = ()
    ) -> Gradients:
        """Ends a backward pass with the norm of x, whose gradients it returns."""
        x, dx, passed_on = self.x[part], self.result[part], self.residual(dout[part])
        sums = steps.norm_backward(self.r, x, grid, self.norm(name), dy, dout=passed_on, dx=dx)
        return dict(zip((f"{name}_weight", f"{name}_bias"), sums, strict=True))

    def as_matrix(self, dout: View, update_mask: View | None) -> View | None:
        """dout itself, if it is the gradient of an update that has no gate."""
        is_same = dout.type is self.type and dout.is_contiguous and update_mask is None
        return dout.view(-1, self.channels) if is_same else None

    def dupdate(self, dout: View, grid: Grid, part: tuple[slice, ...] = ()) -> View:
        """The gradient of an update that has no gate, on a grid with no padding."""
        gated = Gated(None, update_mask=self.update_mask and self.update_mask[part])
        return self.as_matrix(dout[part], gated.update_mask) or steps.finish_backward(
            self.r, gated, grid, dout[part], self.empty(grid.tokens, self.channels)
        )

    def sum_over_tokens(self, a: View, b: View) -> View:
        """a.T @ b, in the type of sums."""
        return self.r.product(a.T, b, self.r.empty(wide(self.type), a.shape[1], b.shape[1]))

    def linear_gradients(self, name: str, dresult: View, inputs: View) -> Gradients:
        """Those of NAME_weight and NAME_bias. Both matrices have a line for each token."""
        weight = {f"{name}_weight": self.sum_over_tokens(dresult, inputs)}
        return weight | self.bias_gradient(name, dresult)

    def bias_gradient(self, name: str, dresult: View) -> Gradients:
        is_present = self.given_weights[f"{name}_bias"] is not None
        return {f"{name}_bias": self.r.sum(dresult, 0)} if is_present else {}

    def _read_update_mask(self, mask: View) -> View:
        mask = self.r.aligned(mask if mask.rank else mask[None], wide(self.type))
        channels = mask.shape[-1]
        whole = mask.expand(*self._shape[:-1], channels)
        return self._oriented(self.r.reshape(whole, *self.grid, channels))

    def _oriented(self, tensor: View) -> View:
        """A rank has only some rows, so strides cannot transpose its tensors."""
        is_transposed = self.options.transposed and self.options.ranks is None
        return tensor.transpose(1, 2) if is_transposed else tensor


def front(buffer: View, *shape: int) -> View:
    """The start of a buffer, as a matrix."""
    return buffer.view(-1)[: math.prod(shape)].view(*shape)

"""Checks that a call's shapes fit together, and names their sizes."""

from typing import Literal, NamedTuple

from evoformer.runtime.plan import dense_strides

# The axes of q, k and v, and the memory order of the output and of their gradients.
#   tokens: [*, N, L, H, D], contiguous
#   heads:  [B, N, H, L, D], contiguous; B may be left out of the inputs
#   cuequivariance: as heads, but a transposed q gives transposed results
Layout = Literal["tokens", "heads", "cuequivariance"]

Shape = tuple[int, ...]

MAX_WIDTH = 128


class Geometry(NamedTuple):
    """Traced code calls the methods: before torch 2.11, Dynamo cannot read a tuple's property."""

    batch: Shape
    rows: int
    heads: int
    queries: int
    keys: int
    width: int

    @property
    def logits(self) -> Shape:
        return self.per_query(self.keys)

    @property
    def statistics(self) -> Shape:
        return self.per_query(2)

    def per_query(self, count: int) -> Shape:
        return (*self.batch, self.rows, self.heads, self.queries, count)

    def output(self, layout: Layout) -> Shape:
        if layout == "tokens":
            return (*self.batch, self.rows, self.queries, self.heads, self.width)
        return (*self.batch, self.rows, self.heads, self.queries, self.width)

    def scale(self, given: float | None) -> float:
        return max(self.width, 1) ** -0.5 if given is None else given


def check_broadcast(name: str, given: Shape, shape: Shape, axes: str) -> None:
    fits = len(given) <= len(shape)
    for axis in range(-min(len(given), len(shape)), 0):
        fits = fits and (given[axis] == 1 or given[axis] == shape[axis])
    if not fits:
        raise ValueError(
            f"{name} has shape {list(given)}, which does not broadcast to {axes} = "
            f"{list(shape)}. Give it an axis of size 1 wherever it is shared."
        )


def result_strides(shape: Shape, transposed: bool) -> Shape:
    """Contiguous strides, or those of a contiguous tensor with its heads and tokens swapped."""
    order = list(range(len(shape)))
    if transposed:
        order[-3], order[-2] = order[-2], order[-3]
    return dense_strides(shape, order)


def has_transposed_results(q_strides: Shape, layout: Layout) -> bool:
    """Callers transpose q on the way in and the output on the way out; this makes both free."""
    return layout == "cuequivariance" and len(q_strides) >= 4 and q_strides[-3] < q_strides[-2]


def measure_shapes(q: Shape, k: Shape, v: Shape, layout: Layout) -> Geometry:
    axes = "[*, N, L, H, D]" if layout == "tokens" else "[B, N, H, L, D]"
    shapes = []
    for name, shape in (("q", q), ("k", k), ("v", v)):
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
            f"q, k and v have shapes {list(q)}, {list(k)} and {list(v)}. "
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

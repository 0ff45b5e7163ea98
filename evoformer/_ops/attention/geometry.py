"""A call's options, and the names of its sizes."""

import numbers
from typing import NamedTuple, cast

from evoformer._program.view import Shape

MAX_WIDTH = 128
MASKED_LOGIT = -1e9
_LARGEST_SCALE = 1e38


class Options(NamedTuple):
    scale: float | None = None
    # q, k, v and the output are [B, N, H, L, D], and not [*, N, L, H, D]. Inputs may leave B out.
    heads_first: bool = False
    exact_maximum: bool = False  # the statistics are an output, and the first is the true maximum
    follows_q: bool = False  # a transposed q gives transposed results


class Geometry(NamedTuple):
    """Traced code calls the methods: before torch 2.11, Dynamo cannot read a tuple's property."""

    batch: Shape
    rows: int
    heads: int
    queries: int
    keys: int
    width: int

    def per_query(self, count: int) -> Shape:
        return (*self.batch, self.rows, self.heads, self.queries, count)

    def output(self, heads_first: bool) -> Shape:
        middle = (self.heads, self.queries) if heads_first else (self.queries, self.heads)
        return (*self.batch, self.rows, *middle, self.width)


def check_width(width: int) -> None:
    """This holds on the CPU too, so that a model tried there also runs on a GPU."""
    if width > MAX_WIDTH:
        raise ValueError(
            f"the head width (the last axis of q) is {width}, and the limit is {MAX_WIDTH}. "
            "Use more and narrower heads, or the framework's own attention."
        )


def as_scale(scale: object, symbols: tuple[type, ...] = ()) -> float:
    """`symbols` are the framework's own stand-ins for a number."""
    if not isinstance(scale, (float, *symbols, numbers.Real)):
        raise TypeError(
            f"scale is a {type(scale).__name__}. Pass a Python number; to learn a scale, "
            "multiply q by it and pass scale=1."
        )
    value = float(cast(float, scale))
    if not -_LARGEST_SCALE < value < _LARGEST_SCALE:
        raise ValueError(f"scale is {value}. Pass a number that is finite in float32.")
    return value


def is_per_key(shape: Shape) -> bool:
    """Whether a mask is the same for all heads and queries."""
    rank = len(shape)
    return (rank < 2 or shape[-2] == 1) and (rank < 3 or shape[-3] == 1)


def has_transposed_results(q_strides: Shape) -> bool:
    """Callers transpose q on the way in and the output on the way out; this makes both free."""
    return len(q_strides) >= 4 and q_strides[-3] < q_strides[-2]


def measure_shapes(q: Shape, k: Shape, v: Shape, heads_first: bool) -> Geometry:
    axes = "[B, N, H, L, D]" if heads_first else "[*, N, L, H, D]"
    shapes = []
    for name, shape in (("q", q), ("k", k), ("v", v)):
        if len(shape) < 4:
            raise ValueError(
                f"{name} has shape {list(shape)}, but must be {axes}. "
                "For a single row, add an N axis of size 1."
            )
        if heads_first:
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

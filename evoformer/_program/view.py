"""Tensors without their memory. A view's methods are those of NumPy and torch, and never copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType

from evoformer.runtime.abi import Type

Shape = tuple[int, ...]
Index = int | slice | EllipsisType | None

VECTOR_BYTES = 16


@dataclass(eq=False, slots=True)
class Buffer:
    """Memory that is known by its identity: an input's, or some that a pass asked for."""

    bytes: int
    misalignment: int = 0  # its address, modulo VECTOR_BYTES


@dataclass(frozen=True, slots=True)
class View:
    buffer: Buffer
    offset: int  # in elements, as the strides are
    shape: Shape
    strides: Shape
    type: Type

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """The elements from its first to its last."""
        reach = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        return reach + 1 if self.size else 0

    @property
    def is_contiguous(self) -> bool:
        triples = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return not self.size or all(size == 1 or step == dense for size, step, dense in triples)

    def starts_at_multiple(self, count: int = VECTOR_BYTES) -> bool:
        """Of so many bytes."""
        return (self.buffer.misalignment + self.offset * self.type.bytes) % count == 0

    @property
    def is_aligned(self) -> bool:
        """Whether kernels can move its last axis 16 bytes at a time, if its length allows."""
        pairs = zip(self.shape[:-1], self.strides, strict=False)
        return self.starts_at_multiple() and (
            self.is_contiguous
            or (
                self.strides[-1] == 1
                and all(
                    size == 1 or step * self.type.bytes % VECTOR_BYTES == 0 for size, step in pairs
                )
            )
        )

    def may_overlap(self, other: "View") -> bool:
        is_apart = (
            self.offset + self.span <= other.offset or other.offset + other.span <= self.offset
        )
        return self.buffer is other.buffer and not is_apart

    def as_strided(self, shape: Sequence[int], strides: Sequence[int], skip: int = 0) -> "View":
        return View(self.buffer, self.offset + skip, tuple(shape), tuple(strides), self.type)

    def __getitem__(self, index: Index | tuple[Index, ...]) -> "View":
        indices = index if isinstance(index, tuple) else (index,)
        rest = self.rank - sum(i is not None and i is not ... for i in indices)
        axes = zip(self.shape, self.strides, strict=True)
        kept, skip = [], 0
        for item in indices:
            if item is None:
                kept.append((1, 0))
            elif item is ...:
                kept += [next(axes) for _ in range(rest)]
            else:
                size, step = next(axes)
                chosen = range(size)[item]
                skip += step * (chosen if isinstance(chosen, int) else chosen.start)
                if isinstance(chosen, range):
                    kept.append((len(chosen), step * chosen.step))
        kept += axes
        return self.as_strided([size for size, _ in kept], [step for _, step in kept], skip)

    def permute(self, *order: int) -> "View":
        return self.as_strided([self.shape[i] for i in order], [self.strides[i] for i in order])

    def transpose(self, first: int, second: int) -> "View":
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self.permute(*order)

    @property
    def T(self) -> "View":
        """With its last two axes exchanged."""
        return self.transpose(-2, -1)

    def expand(self, *shape: int) -> "View":
        own = self[(None,) * (len(shape) - self.rank)]
        assert all(size in (1, new) for size, new in zip(own.shape, shape, strict=True))
        triples = zip(own.shape, own.strides, shape, strict=True)
        return self.as_strided(shape, [step * (size == new) for size, step, new in triples])

    def split(self, sizes: int | Sequence[int], axis: int = 0) -> list["View"]:
        """Into parts of one size, but for the last, or of the sizes listed."""
        if isinstance(sizes, int):
            sizes = [sizes] * -(-self.shape[axis] // sizes)
        parts, start = [], 0
        for size in sizes:
            parts.append(self[(*[slice(None)] * axis, slice(start, start + size))])
            start += size
        return parts

    def chunk(self, count: int, axis: int = 0) -> list["View"]:
        return self.split(-(-self.shape[axis] // count), axis)

    def view(self, *shape: int) -> "View":
        found = self.try_view(*shape)
        assert found is not None, (self, shape)
        return found

    def try_view(self, *shape: int) -> "View | None":
        """The same elements in another shape, if strides can give that. One size may be -1."""
        shape = tuple(self.size // -math.prod(shape) if size == -1 else size for size in shape)
        assert math.prod(shape) == self.size, (self, shape)
        if self.is_contiguous:
            return self.as_strided(shape, dense_strides(shape))
        runs = merged_axes(self.shape, self.strides)[::-1]
        strides, (left, step) = [], runs.pop()
        for size in reversed(shape):
            if left == 1 and size > 1:
                left, step = runs.pop()
            if left % size:
                return None
            strides.append(step)
            left, step = left // size, step * size
        return self.as_strided(shape, strides[::-1])


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """Those of a tensor with no gaps. `order` lists its axes from the outermost in memory."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def merged_axes(shape: Shape, *strides: Shape) -> list[Shape]:
    """The fewest axes that give the same elements, innermost first: a size, and its strides."""
    axes: list[Shape] = []
    for size, *steps in reversed(list(zip(shape, *strides, strict=True))):
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
            axes[-1] = axes[-1][0] * size, *axes[-1][1:]
        elif size != 1:
            axes.append((size, *steps))
    return axes or [(1,) * (1 + len(strides))]


def wide(element: Type) -> Type:
    """What sums and statistics are taken in."""
    return element if element is Type.F64 else Type.F32

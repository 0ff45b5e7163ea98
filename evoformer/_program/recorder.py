"""What a pass is written against. It notes each step, and runs none."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from evoformer._program.abi import (
    MAX_AXES,
    MAX_COPIES,
    Copies,
    Product,
    ProductFlag,
    Reduction,
    ReductionFlag,
)
from evoformer._program.long_sums import safe_parts
from evoformer._program.view import Buffer, View, dense_strides, merged_axes, wide
from evoformer.archs.families import Family, Feature
from evoformer.archs.gpus import Version
from evoformer.runtime.abi import Flag, StepProblem, Type
from evoformer.runtime.devices import Device

Views = Mapping[str, View | None]

_AMPERE = Version(8, 0)
_WIDENED_PARTS = 16
_VECTOR, _LONG_ROW = 8, 1024
_LARGEST_SMALL_COPY = 2**20


class Gpu(NamedTuple):
    """All that a pass may know of the GPU that it is for."""

    family: Family
    is_ampere_or_later: bool  # whatever its module's family
    workspace_bytes: Callable[[StepProblem], int]

    @classmethod
    def of(cls, device: Device) -> "Gpu":
        return cls(device.family(), device.capability >= _AMPERE, device.workspace_bytes)


class Step(NamedTuple):
    # A problem for the launcher, or a function for the framework to call with the views as tensors.
    work: StepProblem | Callable[..., None]
    reads: Mapping[str, View]
    writes: Mapping[str, View]  # which it may read too

    @property
    def views(self) -> dict[str, View]:
        return {**self.reads, **self.writes}


class Recorder:
    """With no GPU the program is plain: the framework runs each step in its own operations."""

    def __init__(self, gpu: Gpu | None, allows_tf32: bool, is_deterministic: bool) -> None:
        self._gpu, self._allows_tf32 = gpu, allows_tf32
        self.is_plain, self.is_deterministic = gpu is None, is_deterministic
        self.steps: list[Step] = []

    def has(self, features: Feature) -> bool:
        return self._gpu is not None and self._gpu.family.has(features)

    def precision_flags(self, element: Type) -> int:
        """A problem's flags for products in this type."""
        return Flag.ALLOW_TF32 if self._allows_tf32 and element is Type.F32 else 0

    def empty(self, element: Type, *shape: int, order: Sequence[int] | None = None) -> View:
        """Its memory is held only from the first step that uses it to the last."""
        buffer = Buffer(math.prod(shape) * element.bytes)
        return View(buffer, 0, shape, dense_strides(shape, order), element)

    def launch(
        self, problem: StepProblem, reads: Views, writes: Views, workspace: View | None = None
    ) -> View | None:
        """The views go by the problem's operands. Returns its workspace, if it needs one."""
        assert {*reads, *writes} <= {*problem.operands}
        if workspace is None and self._gpu and (size := self._gpu.workspace_bytes(problem)):
            workspace = self.empty(Type.BOOL, size)
        self._add(problem, reads, {**writes, "workspace": workspace})
        return workspace

    def hand_over(self, function: Callable[..., None], reads: Views, writes: Views) -> None:
        """For what only the framework can do, such as a collective.

        The function's first argument is a dictionary that the steps of one run share.
        """
        self._add(function, reads, writes)

    def _add(self, work: StepProblem | Callable[..., None], reads: Views, writes: Views) -> None:
        present = ({n: v for n, v in views.items() if v is not None} for views in (reads, writes))
        self.steps.append(Step(work, *present))

    # ---- Copies

    def copy(self, source: View, result: View, *, adds: bool = False) -> View:
        """Casts and broadcasts on the way."""
        source = source.expand(*result.shape)
        if not adds and source.is_contiguous and self._is_small(result):
            return self._copy_with_others(source, result)
        return self._reduce(source[..., None], result, -0.0, adds)

    def fill(self, result: View, value: float) -> View:
        if value == 0 and self._is_small(result):
            return self._copy_with_others(None, result)
        return self._reduce(None, result, value, adds=False)

    def clone(self, source: View, element: Type | None = None) -> View:
        return self.copy(source, self.empty(element or source.type, *source.shape))

    # These copy only where they must.

    def cast(self, source: View, element: Type) -> View:
        return source if source.type is element else self.clone(source, element)

    def aligned(self, source: View, element: Type | None = None) -> View:
        is_fit = source.is_aligned and element in (None, source.type)
        return source if is_fit else self.clone(source, element)

    def contiguous(self, source: View, element: Type | None = None) -> View:
        """And aligned."""
        return (
            self.aligned(source, element) if source.is_contiguous else self.clone(source, element)
        )

    def reshape(self, source: View, *shape: int) -> View:
        return source.try_view(*shape) or self.clone(source).view(*shape)

    def concatenate(self, parts: Sequence[View], element: Type, lines: int = 0) -> View:
        """Along the first axis, with zeros after them up to so many lines."""
        sizes = [len(part) for part in parts]
        result = self.empty(element, max(lines, sum(sizes)), *parts[0].shape[1:])
        for part, place in zip(parts, result.split(sizes), strict=True):
            self.copy(part, place)
        self.fill(result[sum(sizes) :], 0)
        return result

    def _is_small(self, result: View) -> bool:
        return not self.is_plain and result.is_contiguous and 0 < result.size <= _LARGEST_SMALL_COPY

    def _copy_with_others(self, source: View | None, result: View) -> View:
        """Small copies in a row share a launch, unless one touches what another writes."""
        last = self.steps[-1] if self.steps else None
        if not (
            last
            and isinstance(last.work, Copies)
            and len(last.writes) < MAX_COPIES
            and not any(result.may_overlap(view) for view in last.views.values())
            and not (source and any(source.may_overlap(view) for view in last.writes.values()))
        ):
            self._add(Copies(), {}, {})
        problem, reads, writes = self.steps.pop()
        assert isinstance(problem, Copies)
        index = len(writes)
        problem.counts[index], problem.result_types[index] = result.size, result.type
        problem.source_types[index] = source.type if source else Type.ABSENT
        self._add(
            problem, {**reads, f"source{index}": source}, {**writes, f"result{index}": result}
        )
        return result

    # ---- Sums and products

    def sum(self, source: View, axis: int, result: View | None = None) -> View:
        """In a fixed order, and in the type of sums unless the result is given."""
        axis %= source.rank
        source = source.permute(*(i for i in range(source.rank) if i != axis), axis)
        *kept, terms = source.shape
        if source.strides[-1] == 1 and terms >= _LONG_ROW and terms % _VECTOR == 0:
            source = self.sum(source.view(*kept, -1, _VECTOR), -2)  # which moves whole vectors
        return self._reduce(source, result or self.empty(wide(source.type), *kept), 0.0, False)

    def sum_to(self, source: View, *shape: int) -> View:
        """The gradient of broadcasting from this shape."""
        target = (1,) * (source.rank - len(shape)) + shape
        for axis in reversed(range(source.rank)):
            if source.shape[axis] != target[axis]:
                source = self.sum(source, axis)
        return source.view(*shape)

    def product(
        self, a: View, b: View, result: View | None = None, *, adds: bool = False, halvings: int = 0
    ) -> View:
        """a @ b, for matrices or batches of them. A result that is given may be float32.

        The sums are halved so many times before they are rounded, or added to the result.
        """
        result = result or self.empty(a.type, *a.shape[:-1], b.shape[-1])
        if result.rank == 3:
            a, b = (side.expand(len(result), *side.shape[-2:]) for side in (a, b))
            if len(result) == 1:
                return self.product(a[0], b[0], result[0], adds=adds, halvings=halvings)[None]
        if not result.size:
            return result
        if self._gpu is None:
            problem = Product(flags=ProductFlag.ADDS * adds, halvings=halvings)
            self.launch(problem, {"a": a, "b": b}, {"result": result})
            return result
        # Before Ampere, cuBLAS takes bfloat16 only in single products with a bfloat16 result.
        is_narrow = a.type is Type.BF16 and not self._gpu.is_ampere_or_later
        if is_narrow and result.rank == 3:
            self._multiply_widened(a, b, result, adds, halvings)
        elif not (_pitch(result) or _pitch(result.T)) or (is_narrow and result.type is not a.type):
            self.copy(self.product(a, b, halvings=halvings), result, adds=adds)
        elif not a.size:
            adds or self.fill(result, 0)
        elif result.rank == 3:
            self._multiply(a, b, result, adds, halvings)
        else:
            for part in safe_parts(len(b), result.size):
                self._multiply(
                    a[None, :, part], b[None, part], result[None], adds or part.start > 0, halvings
                )
        return result

    def _multiply_widened(self, a: View, b: View, result: View, adds: bool, halvings: int) -> None:
        """A few at a time keep the float32 copies small."""
        chunks = [whole.chunk(_WIDENED_PARTS) for whole in (a, b, result)]
        rooms = [self.empty(Type.F32, *parts[0].shape) for parts in chunks]
        # In the order that each lies in, so that no copy transposes.
        rooms = [
            room if _pitch(whole) else room.view(*room.T.shape).T
            for room, whole in zip(rooms, (a, b, result), strict=True)
        ]
        for left, right, part in zip(*chunks, strict=True):
            wide_left, wide_right, total = (room[: len(part)] for room in rooms)
            sides = self.copy(left, wide_left), self.copy(right, wide_right)
            self._multiply(*sides, total, False, halvings)
            self.copy(total, part, adds=adds)

    def _multiply(self, a: View, b: View, result: View, adds: bool, halvings: int) -> None:
        if not _pitch(result):
            a, b, result = b.T, a.T, result.T
        a, b = (side if _pitch(side) or _pitch(side.T) else self.clone(side) for side in (a, b))
        assert a.type is b.type
        flags = self.precision_flags(a.type) | ProductFlag.ADDS * adds
        flags |= ProductFlag.A_BY_COLUMNS * (not _pitch(a)) | ProductFlag.B_BY_COLUMNS * (
            not _pitch(b)
        )
        pitches = [_pitch(side) or _pitch(side.T) for side in (a, b, result)]
        steps = [side.strides[0] for side in (a, b, result)]
        sizes = *result.shape, a.shape[-1]
        problem = Product(*sizes, *pitches, *steps, a.type, result.type, flags, halvings)
        self.launch(problem, {"a": a, "b": b}, {"result": result})

    def _reduce(self, source: View | None, result: View, initial: float, adds: bool) -> View:
        """`source` has the result's axes, and then one of terms."""
        if not result.size:
            return result
        source = source if source and source.size else None
        order = sorted(range(result.rank), key=lambda axis: -result.strides[axis])
        to = result.permute(*order)
        of = source and source.permute(*order, -1)
        axes = merged_axes(to.shape, of.strides[:-1] if of else (0,) * to.rank, to.strides)
        if len(axes) > MAX_AXES:
            for index in range(len(to)):
                self._reduce(of and of[index], to[index], initial, adds)
            return result
        problem = Reduction(*zip(*axes, strict=True), rank=len(axes), initial=initial)
        problem.result_type = result.type
        if of:
            problem.source_type, problem.terms = of.type, of.shape[-1]
            problem.term_stride = of.strides[-1] * (of.shape[-1] > 1)
        is_aligned = to.starts_at_multiple() and (of is None or of.starts_at_multiple())
        problem.flags = Flag.ALIGNED * is_aligned | ReductionFlag.ADDS * adds
        self.launch(problem, {"source": source}, {"result": result})
        return result


def _pitch(matrix: View) -> int:
    """From one row to the next, or 0 unless cuBLAS can take it by rows."""
    (rows, columns), (pitch, step) = matrix.shape[-2:], matrix.strides[-2:]
    pitch = pitch if rows > 1 else columns
    return pitch if (step == 1 or columns == 1) and pitch >= columns else 0

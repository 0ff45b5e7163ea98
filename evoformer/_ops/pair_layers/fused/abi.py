"""The ctypes mirror of csrc/ops/pair_layers/host/fused_problem.h, which documents each field."""

import ctypes
import enum
from collections.abc import Sequence

from evoformer.runtime.abi import Extent, Flag, OpProblem, Type

MAX_HEADS, MAX_FACTOR, MAX_WEIGHTS, SLAB_LINES = 8, 4, 12, 64
ONES = 16
SHARES, ADDER_CHANNELS = 144, 128


class Stage(enum.IntEnum):
    EDGES = 0
    PRODUCT = 1
    QKV = 2
    ATTENDED = 3
    TRANSITION = 4


class FusedFlag(enum.IntFlag):
    RESIDUAL = 16
    GATED = 32
    WEIGHT_GRADIENTS = 64
    PACKED_ONCE = 128


class _Size(enum.IntEnum):
    """Of csrc/ops/pair_layers/fused/params.h, so that the launcher checks them."""

    MAX_HEADS = MAX_HEADS
    MAX_FACTOR = MAX_FACTOR
    SLAB_LINES = SLAB_LINES
    SHARES = SHARES
    ONES = ONES
    ADDER_CHANNELS = ADDER_CHANNELS


STREAMS = ("x", "dout", "result", "update_mask", "mask", "dbias", "means")
MATRICES = (
    *("planes", "dplanes", "projections", "dprojections"),
    *("attended", "hidden", "dhidden", "standardised", "dupdate"),
)
WEIGHTS = tuple(f"w{index}" for index in range(MAX_WEIGHTS))
GRADIENTS = tuple(f"d{name}" for name in WEIGHTS)
_ABSENT = (0,) * (len(WEIGHTS) + len(GRADIENTS))


def forward_operands(
    weights: Sequence[int],
    x: int,
    *,
    result: int = 0,
    update_mask: int = 0,
    mask: int = 0,
    means: int = 0,
    planes: int = 0,
    projections: int = 0,
    attended: int = 0,
    shrinkage: int = 0,
    packed: int = 0,
) -> tuple[int, ...]:
    """The addresses in the order of Problem.operands."""
    return (
        x, 0, result, update_mask, mask, 0, means,
        planes, 0, projections, 0, attended, 0, 0, 0, 0,
        shrinkage, packed, 0, *weights, *_ABSENT[len(weights) :],
    )  # fmt: skip


class Strides(ctypes.Structure):
    _fields_ = tuple((n, ctypes.c_int64) for n in ("batch", "row", "column", "channel", "type"))


class Problem(OpProblem):
    op = "fused_layers"
    operands = (*STREAMS, *MATRICES, "shrinkage", "packed", "sums", *WEIGHTS, *GRADIENTS)
    enums = (Stage, FusedFlag, _Size)

    _fields_ = (
        *(
            (n, ctypes.c_int64)
            for n in ("batch", "rows", "columns", "stream_rows", "stream_columns")
        ),
        *((n, ctypes.c_int32) for n in ("channels", "heads", "first_line", "lines")),
        *((n, ctypes.c_int32) for n in ("stage", "flags", "type")),
        ("eps", ctypes.c_float),
        ("weight_types", ctypes.c_int32 * MAX_WEIGHTS),
        *((name, Strides) for name in STREAMS),
        *((name, ctypes.c_int64) for name in MATRICES),
    )

    def extent(self, operand: str) -> Extent:
        if operand in STREAMS:
            steps = getattr(self, operand)
            width = {"mask": 1, "dbias": self.heads}.get(operand, self.channels)
            sizes = self.batch, self.stream_rows, self.stream_columns, width
            strides = steps.batch, steps.row, steps.column, steps.channel
            span = 1 + sum((size - 1) * step for size, step in zip(sizes, strides, strict=True))
            return Extent(span * Type(steps.type).bytes, operand == "result", False)
        if operand in MATRICES:
            tokens, width = self.batch * self.rows * self.columns, self._width(operand)
            lines, length = (
                (width, -tokens % 16 + tokens) if "planes" in operand else (tokens, width)
            )
            span = (lines - 1) * getattr(self, operand) + length
            return Extent(span * Type(self.type).bytes, self._writes(operand), False)
        if operand == "packed":  # the vectors, and two square weights
            values = (MAX_HEADS + 2 * self.channels) * Type(self.type).bytes
            return Extent((9 * Type.F32.bytes + values) * self.channels, False, False)
        if operand in ("shrinkage", "sums"):
            lines = (6 * self.channels, 4 * self.channels + MAX_HEADS, self._width("dprojections"))
            count = 1 if operand == "shrinkage" else lines[self.stage // 2] * (self.channels + ONES)
            return Extent(count * Type.F32.bytes, False)
        index = int(operand.partition("w")[2])
        size = self._weight_sizes()[index] * Type(self.weight_types[index]).bytes
        return Extent(size, operand in GRADIENTS)

    def _width(self, matrix: str) -> int:
        c, stage = self.channels, self.stage
        if matrix == "dprojections":
            both = self.lines * (2 if self.flags & FusedFlag.GATED else 1)
            return int((5 * c, 4 * c, both)[stage // 2])
        if matrix == "standardised":
            return int(c + ONES)
        exceptions = {
            (Stage.EDGES, "planes"): c + ONES if self.flags & Flag.BACKWARD else self.lines,
            (Stage.PRODUCT, "hidden"): c + ONES,
            (Stage.EDGES, "dplanes"): 2 * c,
            (Stage.QKV, "planes"): self.heads,
            (Stage.QKV, "projections"): self.lines,
            (Stage.QKV, "dhidden"): MAX_HEADS,
            (Stage.TRANSITION, "hidden"): self.lines,
        }
        return int(exceptions.get((stage, matrix), c))

    def _writes(self, matrix: str) -> bool:
        if not self.flags & Flag.BACKWARD:
            return self.stage in (Stage.EDGES, Stage.QKV)
        read = {Stage.EDGES: "dplanes", Stage.PRODUCT: "planes", Stage.QKV: "dprojections"}
        return matrix not in (read.get(self.stage), "attended")

    def _weight_sizes(self) -> list[int]:
        c, width = self.channels, self.lines
        if self.stage == Stage.TRANSITION:
            return [c, c, *[width * c, width] * 2, c * width, c]
        if self.stage >= Stage.QKV:
            return [c, c, *[c * c] * 3, self.heads * c, *[c * c, c] * 2]
        return [c, c, *[2 * c * c, 2 * c] * 2, c, c, *[c * c, c] * 2]

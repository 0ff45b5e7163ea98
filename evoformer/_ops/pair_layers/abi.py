"""The ctypes mirror of csrc/ops/pair_layers/host/problem.h, which documents each field."""

import ctypes
import enum

from evoformer.runtime.abi import Extent, OpProblem, Type

VECTOR = 8
MAX_CHANNELS = 512


class Stage(enum.IntEnum):
    NORM = 0
    PLANE_NORM = 1
    GATE = 2
    FINISH = 3
    CENTRE = 4


class Activation(enum.IntEnum):
    NO_ACTIVATION = 0
    RELU = 1
    SIGMOID = 2
    SILU = 3


class LayersFlag(enum.IntFlag):
    PLANAR = 16
    MASKS_CHANNELS = 32
    BOOL_MASK = 64


STREAMS = ("x", "dout", "result", "update_mask", "mask")
MATRICES = ("value", "gate", "y", "dy", "dvalue", "dgate")
_VECTORS = ("weight", "bias", "gate_bias", "dweight", "dbias")
_RESULTS = ("result", "y", "dvalue", "dgate", "dweight", "dbias")


class Strides(ctypes.Structure):
    _fields_ = tuple((axis, ctypes.c_int64) for axis in ("batch", "row", "column"))


class Problem(OpProblem):
    op = "pair_layers"
    operands = (*STREAMS, *MATRICES, "keep", *_VECTORS, "means", "shrinkage")
    enums = (Stage, Activation, LayersFlag)

    _fields_ = (
        *(
            (size, ctypes.c_int64)
            for size in ("batch", "rows", "columns", "stream_rows", "stream_columns", "channels")
        ),
        *(
            (name, ctypes.c_int32)
            for name in ("stage", "activation", "flags", "type", "stream_type")
        ),
        ("eps", ctypes.c_float),
        *((name, Strides) for name in STREAMS),
        *((name, ctypes.c_int64) for name in MATRICES),
    )

    def extent(self, operand: str) -> Extent:
        tokens = self.batch * self.rows * self.columns
        element = Type(self.type)
        if operand in STREAMS:
            element, steps = Type(self.stream_type), getattr(self, operand)
            channels = self.channels
            if operand == "update_mask":
                element = Type.F32
                channels = channels if self.flags & LayersFlag.MASKS_CHANNELS else 1
            elif operand == "mask":
                element, channels = Type.BOOL if self.flags & LayersFlag.BOOL_MASK else Type.F32, 1
            count = self.batch * self.stream_rows * self.stream_columns * channels
            span = (
                (self.batch - 1) * steps.batch
                + (self.stream_rows - 1) * steps.row
                + (self.stream_columns - 1) * steps.column
                + channels
            )
        elif operand in MATRICES:
            count = tokens * self.channels
            lines = self.channels if self.flags & LayersFlag.PLANAR else tokens
            span = (lines - 1) * getattr(self, operand) + count // lines
        elif operand == "keep":
            span = count = tokens
        elif operand == "means":
            span = count = self.batch * self.rows * self.channels
        else:
            element = Type.F32
            span = count = self.channels if operand in _VECTORS else 1
        if self.stage == Stage.CENTRE:  # which reads what it writes over
            return Extent(span * element.bytes, operand != "mask", operand == "means")
        return Extent(span * element.bytes, operand in _RESULTS, span == count)

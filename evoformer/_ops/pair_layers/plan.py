"""Turns one stage's shapes and strides into the launcher's problem."""

from typing import NamedTuple

from evoformer._ops.pair_layers.abi import (
    MATRICES,
    STREAMS,
    Activation,
    LayersFlag,
    Problem,
    Stage,
    Strides,
)
from evoformer.runtime.abi import Flag, Type
from evoformer.runtime.devices import Device
from evoformer.runtime.plan import Buffer, Plan


class Grid(NamedTuple):
    """The tokens that a matrix lists, in order. A stream may have fewer rows and columns."""

    batch: int
    rows: int
    columns: int

    def tokens(self) -> int:
        return self.batch * self.rows * self.columns


class Step(NamedTuple):
    """All of a stage but its operands."""

    stage: Stage
    is_backward: bool
    grid: Grid | None = None  # only a stage with streams needs one
    is_planar: bool = False
    activation: Activation = Activation.NO_ACTIVATION
    eps: float = 0.0


def plan_step(gpu: Device, step: Step, operands: dict[str, Buffer]) -> Plan:
    """The caller allocates the results, since they often take an input's place."""
    matrices = {name: operands[name] for name in MATRICES if name in operands}
    matrix = next(iter(matrices.values()))
    tokens, channels = matrix.shape[::-1] if step.is_planar else matrix.shape
    grid = step.grid or Grid(1, 1, tokens)
    assert grid.tokens() == tokens

    problem = Problem(*grid, grid.rows, grid.columns, channels, step.stage, step.activation)
    problem.flags = Flag.BACKWARD * step.is_backward | LayersFlag.PLANAR * step.is_planar
    problem.type = problem.stream_type = matrix.type
    problem.eps = step.eps
    for name, buffer in matrices.items():
        assert (buffer.shape, buffer.type, buffer.strides[1]) == (matrix.shape, matrix.type, 1)
        setattr(problem, name, buffer.strides[0])
    for name in operands.keys() & STREAMS:
        shape, strides, element = operands[name]
        problem.stream_rows, problem.stream_columns = shape[1:3]
        setattr(problem, name, Strides(*strides[:3]))
        if name == "mask":
            assert element in (Type.BOOL, Type.F32)
            problem.flags |= LayersFlag.BOOL_MASK * (element == Type.BOOL)
        elif name != "update_mask":
            problem.stream_type = element
        elif shape[3] > 1:
            problem.flags |= LayersFlag.MASKS_CHANNELS

    prepared = gpu.prepare(problem)
    return Plan(prepared.run, prepared.workspace_bytes, ())

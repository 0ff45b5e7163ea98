"""Turns one fused stage's shapes and strides into the launcher's problem."""

from typing import NamedTuple

from evoformer._ops.pair_layers.fused.abi import MATRICES, STREAMS, WEIGHTS, Problem, Stage, Strides
from evoformer._ops.pair_layers.plan import Grid
from evoformer.runtime.abi import Type
from evoformer.runtime.devices import Device
from evoformer.runtime.plan import Buffer, Plan


class Step(NamedTuple):
    """All of a stage but its operands."""

    stage: Stage
    flags: int
    grid: Grid
    type: Type
    channels: int
    heads: int
    first_line: int
    lines: int
    eps: float


def plan_step(gpu: Device, step: Step, operands: dict[str, Buffer]) -> Plan:
    fields = step._asdict()
    problem = Problem(*fields.pop("grid"), **fields)
    for name, (shape, strides, element) in operands.items():
        if name in STREAMS:
            _, problem.stream_rows, problem.stream_columns, *channels = shape
            step_to_channel = strides[3] if channels and channels[0] > 1 else 0
            setattr(problem, name, Strides(*strides[:3], step_to_channel, element))
        elif name in MATRICES:
            assert (element, strides[1]) == (step.type, 1)
            setattr(problem, name, strides[0])
        elif name in WEIGHTS:
            problem.weight_types[WEIGHTS.index(name)] = element
    prepared = gpu.prepare(problem)
    return Plan(prepared.run, prepared.workspace_bytes, ())

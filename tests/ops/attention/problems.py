"""Calls of the launcher for tests in which no kernel runs, so that no address is ever read."""

from evoformer._ops.attention.abi import Problem, Strides
from evoformer.runtime.abi import Flag, Type
from evoformer.runtime.steps import Steps

STREAM = 0x5000


def problem(rows=3, heads=2, tokens=40, width=32, **changes):
    """Contiguous bf16 tensors in DeepSpeed's layout, with both biases."""
    made = Problem(1, rows, heads, tokens, tokens, width, Type.BF16, Type.BOOL, Type.F32)
    made.flags, made.scale = Flag.ALIGNED, 1.0
    for name in ("q", "k", "v", "out", "dout", "dq", "dk", "dv"):
        setattr(made, name, Strides(0, tokens * heads * width, width, heads * width, 1))
    made.mask = Strides(0, tokens, 0, 0, 1)
    made.bias = made.dbias = Strides(0, 0, tokens * tokens, tokens, 1)
    for name, value in changes.items():
        assert hasattr(made, name), name
        setattr(made, name, value)
    return made


def backward_problem(**changes):
    return problem(**{"flags": Flag.ALIGNED | Flag.BACKWARD, "dbias_type": Type.F32} | changes)


def run(plan, stream=STREAM, **changes):
    """As a single step, with an address for its workspace and for each operand."""
    names = "workspace", *Problem.operands
    steps = Steps([(plan, [(index, 0) for index in range(len(names))])], len(names))
    steps.run(stream, 0, 0, [changes.get(name, (i + 1) << 32) for i, name in enumerate(names)])

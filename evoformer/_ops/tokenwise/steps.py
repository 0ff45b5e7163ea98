"""Records the tokenwise kernels.

A tensor is a caller's, as [batch, rows, columns, channels]. A matrix is an intermediate result in
the products' type: [tokens, channels], or as planes, [channels, tokens]. Any result may take the
place of an input of its shape.
"""

from typing import NamedTuple

from evoformer._ops.tokenwise.abi import (
    MATRICES,
    TENSORS,
    Activation,
    Kernel,
    Problem,
    Strides,
    TokenwiseFlag,
)
from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import View, wide
from evoformer.runtime.abi import Flag, Type

_PLANAR = TokenwiseFlag.PLANAR


class Grid(NamedTuple):
    """The tokens that a matrix lists, in order. A tensor may have fewer rows and columns."""

    batch: int
    rows: int
    columns: int

    @property
    def tokens(self) -> int:
        return self.batch * self.rows * self.columns


class Norm(NamedTuple):
    weight: View | None
    bias: View | None
    eps: float
    shrinkage: View | None = None  # of the edges whose product it is given


class Gated(NamedTuple):
    """(value + bias) * activation(gate + gate_bias) * either mask. ReLU is of the value."""

    value: View | None  # a backward pass needs it only with an activation
    bias: View | None = None
    gate: View | None = None
    gate_bias: View | None = None
    activation: Activation = Activation.NO_ACTIVATION
    is_planar: bool = False
    keep: View | None = None  # [tokens], for planes
    update_mask: View | None = None  # for finishing: a tensor, which may have one channel
    means: View | None = None  # [rows, channels], to add to the value; see centre
    shrinkage: View | None = None  # multiplies the result, but not the gradients


def norm(r: Recorder, x: View, grid: Grid, by: Norm, y: View) -> View:
    """y is finite in the grid's padding."""
    reads = {"x": x, "weight": by.weight, "bias": by.bias}
    _launch(r, Problem(kernel=Kernel.NORM, eps=by.eps), grid, reads, {"y": y})
    return y


def norm_backward(
    r: Recorder, x: View, grid: Grid, by: Norm, dy: View, *, dout: View | None, dx: View
) -> tuple[View, View]:
    """Adds dout to dx, and returns the gradients of the weight and the bias."""
    dweight, dbias = (r.empty(wide(dy.type), x.shape[-1]) for _ in range(2))
    problem = Problem(kernel=Kernel.NORM, flags=Flag.BACKWARD, eps=by.eps)
    reads = {"x": x, "weight": by.weight, "dy": dy, "dout": dout}
    _launch(r, problem, grid, reads, {"result": dx, "dweight": dweight, "dbias": dbias})
    return dweight, dbias


def plane_norm(r: Recorder, planes: View, by: Norm, y: View) -> View:
    reads = {"value": planes, "weight": by.weight, "bias": by.bias, "shrinkage": by.shrinkage}
    _launch(r, Problem(kernel=Kernel.PLANE_NORM, flags=_PLANAR, eps=by.eps), None, reads, {"y": y})
    return y


def plane_norm_backward(r: Recorder, planes: View, by: Norm, dy: View) -> tuple[View, View]:
    """Turns dy into the planes' gradient over any shrinkage. Returns the weight's and bias's."""
    dweight, dbias = (r.empty(wide(dy.type), len(planes)) for _ in range(2))
    problem = Problem(kernel=Kernel.PLANE_NORM, flags=Flag.BACKWARD | int(_PLANAR), eps=by.eps)
    reads = {"value": planes, "weight": by.weight, "shrinkage": by.shrinkage, "dy": dy}
    _launch(r, problem, None, reads, {"dvalue": dy, "dweight": dweight, "dbias": dbias})
    return dweight, dbias


def centre(r: Recorder, values: View, grid: Grid, mask: View | None) -> View:
    """Takes each row's mean over its keys out of attention's values, and returns the means.

    Attention's gradients are then as exact as if the values had no part in common.
    """
    means = r.empty(values.type, grid.batch * grid.rows, values.shape[1])
    _launch(r, Problem(kernel=Kernel.CENTRE), grid, {"mask": mask}, {"y": values, "means": means})
    return means


def gate(r: Recorder, gated: Gated, y: View) -> View:
    _launch_gated(r, Problem(kernel=Kernel.GATE), None, gated, {}, {"y": y})
    return y


def gate_backward(
    r: Recorder, gated: Gated, dy: View, *, dvalue: View, dgate: View | None, y: View | None
) -> None:
    """Also gives y again, if it is wanted."""
    problem = Problem(kernel=Kernel.GATE, flags=Flag.BACKWARD)
    _launch_gated(r, problem, None, gated, {"dy": dy}, {"dvalue": dvalue, "dgate": dgate, "y": y})


def finish(r: Recorder, gated: Gated, grid: Grid, x: View | None, result: View) -> None:
    """result = x + gated, in tensors."""
    _launch_gated(r, Problem(kernel=Kernel.FINISH), grid, gated, {"x": x}, {"result": result})


def finish_backward(r: Recorder, gated: Gated, grid: Grid, dout: View, dvalue: View) -> View:
    """The gate becomes its own gradient. Both gradients are zero in the grid's padding."""
    problem = Problem(kernel=Kernel.FINISH, flags=Flag.BACKWARD)
    _launch_gated(r, problem, grid, gated, {"dout": dout}, {"dvalue": dvalue, "dgate": gated.gate})
    return dvalue


def _launch_gated(
    r: Recorder, problem: Problem, grid: Grid | None, gated: Gated, reads: Views, writes: Views
) -> None:
    if gated.means and gated.value:
        grid = Grid(1, len(gated.means), len(gated.value) // len(gated.means))
    problem.activation = gated.activation
    problem.flags |= _PLANAR * gated.is_planar
    own = {name: view for name, view in gated._asdict().items() if isinstance(view, View)}
    _launch(r, problem, grid, {**own, **reads}, writes)


def _launch(r: Recorder, problem: Problem, grid: Grid | None, reads: Views, writes: Views) -> None:
    """Only a kernel with tensors needs a grid."""
    views = {name: view for name, view in {**reads, **writes}.items() if view}
    matrix = next(views[name] for name in MATRICES if name in views)
    tokens, problem.channels = matrix.shape[::-1] if problem.flags & _PLANAR else matrix.shape
    problem.batch, problem.rows, problem.columns = grid = grid or Grid(1, 1, tokens)
    problem.real_rows, problem.real_columns = grid[1:]
    problem.type = problem.tensor_type = matrix.type
    assert grid.tokens == tokens
    for name, view in views.items():
        if name in MATRICES:
            assert (view.shape, view.type, view.strides[1]) == (matrix.shape, matrix.type, 1)
            setattr(problem, name, view.strides[0])
        elif name in TENSORS:
            problem.real_rows, problem.real_columns = view.shape[1:3]
            setattr(problem, name, Strides(*view.strides[:3]))
            if name == "mask":
                assert view.type in (Type.BOOL, Type.F32)
                problem.flags |= TokenwiseFlag.BOOL_MASK * (view.type is Type.BOOL)
            elif name == "update_mask":
                problem.flags |= TokenwiseFlag.MASKS_CHANNELS * (view.shape[3] > 1)
            else:
                problem.tensor_type = view.type
    r.launch(problem, reads, writes)

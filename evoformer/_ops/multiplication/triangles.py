"""The weights, the mask and the steps that the multiplication's passes share."""

from functools import partial

from evoformer._ops.layer.call import Call
from evoformer._ops.multiplication.abi import Shrinkage
from evoformer._ops.tokenwise import steps
from evoformer._ops.tokenwise.abi import Activation
from evoformer._ops.tokenwise.steps import Gated, Grid
from evoformer._program.view import View
from evoformer.runtime.abi import Type

# cuBLAS is several times slower on planes whose side is not a multiple of 8, and best from 16.
SIDE_STEP = 16


def padded_side(side: int) -> int:
    return (side + SIDE_STEP - 1) // SIDE_STEP * SIDE_STEP


def padded_grid(call: Call) -> Grid:
    return Grid(call.grid.batch, padded_side(call.grid.rows), padded_side(call.grid.columns))


def shrinkage(call: Call) -> View | None:
    """In float16, the power of two, at most 1, at which the edges' product cannot overflow."""
    if call.type is not Type.F16:
        return None
    weights = call.readable_weights(*Shrinkage.operands[:-1])
    types = tuple(weight.type if weight else Type.ABSENT for weight in weights.values())
    hidden, result = call.weight("p_out_weight").shape[1], call.r.empty(Type.F32, 1)
    problem = Shrinkage(call.grid.columns, call.channels, hidden, types)
    call.r.launch(problem, weights, {"result": result})
    return result


class Triangles:
    """What both general passes start with."""

    def __init__(self, call: Call) -> None:
        self.call, self.r, self.grid = call, call.r, padded_grid(call)
        self.hidden = call.weight("p_out_weight").shape[1]
        self.left, self.right = (1, 0) if call.options.transposed else (0, 1)

        # For each side, the value's weights and then the gate's.
        halves = [call.weight(f"{n}_in_weight").chunk(2)[side] for side in (0, 1) for n in "pg"]
        self.side_weights = self.r.concatenate(halves, call.type).view(2, -1, call.channels)
        self.out_weight, self.gate_weight = call.matrix("p_out_weight"), call.matrix("g_out_weight")
        self.keep, self.shrinkage = self._keep(), shrinkage(call)
        self.norm_out = call.norm("norm_out")._replace(shrinkage=self.shrinkage)

    def planes(self) -> View:
        return self.call.empty(self.hidden, self.grid.tokens)

    def project(self, side: int, y: View, room: View | None = None) -> tuple[Gated, View]:
        """One side's edges before their gate, and the matrix that holds the value and the gate."""
        both = self.r.product(self.side_weights[side], y.T, room)
        value, gate = both.chunk(2)
        biases = (self.call.weights[f"{name}_in_bias"] for name in "pg")
        bias, gate_bias = (whole and whole.chunk(2)[side] for whole in biases)
        gated = Gated(value, bias, gate, gate_bias, Activation.SIGMOID, is_planar=True)
        return gated._replace(keep=self.keep, shrinkage=self.shrinkage), both

    def edges(self, side: int, y: View) -> tuple[View, View]:
        """One side's edges, and spare planes that share their buffer."""
        gated, both = self.project(side, y)
        edges, spare = both.chunk(2)
        return steps.gate(self.r, gated, edges), spare

    def multiply(self, form: str, a: View, b: View, result: View) -> View:
        """Channel by channel. `form` is "ab", with "T" after a side that is transposed."""
        options = self.call.options
        if options.ranks is None:
            a, b, squares = (planes.view(-1, *self.grid[1:]) for planes in (a, b, result))
            self.r.product(a.T if form[1] == "T" else a, b.T if form[-1] == "T" else b, squares)
        else:
            a, b, rows = (planes.view(-1, *self.grid) for planes in (a, b, result))
            multiply = partial(options.ranks.multiply, form=form, is_incoming=options.transposed)
            self.r.hand_over(multiply, {"a": a, "b": b}, {"result": rows})
        return result

    def output(self, value: View, y: View, room: View | None = None) -> Gated:
        weights, gate = self.call.weights, self.r.product(y, self.gate_weight.T, room)
        gated = Gated(value, weights["p_out_bias"], gate, weights["g_out_bias"], Activation.SIGMOID)
        return gated._replace(update_mask=self.call.update_mask)

    def _keep(self) -> View | None:
        """The mask on the grid, which also keeps the padding out of the product."""
        mask, is_padded = self.call.mask, self.call.grid != self.grid
        if mask is None and not is_padded:
            return None
        keep = self.call.empty(*self.grid)
        if is_padded:
            self.r.fill(keep, 0)
        real = keep[:, : self.call.grid.rows, : self.call.grid.columns]
        self.r.copy(mask, real) if mask else self.r.fill(real, 1)
        return keep.view(-1)

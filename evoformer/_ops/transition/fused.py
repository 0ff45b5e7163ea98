"""The transition as one kernel. Its backward pass stores the hidden units, so it goes by chunks."""

from evoformer._ops.fused.abi import FusedFlag
from evoformer._ops.fused.steps import Fused
from evoformer._ops.layer.call import Call, Gradients
from evoformer._ops.tokenwise.steps import Grid
from evoformer._ops.transition.abi import Kernel, Problem
from evoformer._ops.transition.chunks import Chunk, add_up, chunks
from evoformer._program.view import View

# Of a chunk's projections. Smaller chunks would leave many SMs idle at each one's end.
CHUNK_ELEMENTS = 3 * 2**27


class _Perceptron(Fused):
    def __init__(self, call: Call) -> None:
        super().__init__(call, Problem)
        self.width, is_gated = len(call.weight("up_weight")), bool(self.weights["gate_weight"])
        self.lines = self.width * (1 + is_gated)
        self.flags |= FusedFlag.GATED * is_gated


def forward(call: Call) -> None:
    p, reads = _Perceptron(call), {"x": call.x, "update_mask": call.update_mask}
    p.launch(Kernel.TRANSITION, call.grid, reads, {"result": call.result}, lines=p.width)


def backward(call: Call, dout: View, is_learning: bool) -> Gradients:
    p = _Perceptron(call)

    def differentiate(chunk: Chunk, grid: Grid) -> Gradients:
        update_mask = call.update_mask and call.update_mask[chunk]
        reads = {"x": call.x[chunk], "dout": dout[chunk], "update_mask": update_mask}
        dprojections = call.empty(grid.tokens, p.lines)
        writes: dict[str, View | None] = {
            "result": call.result[chunk],
            "dprojections": dprojections,
        }
        standardised, hidden = p.standardised(grid.tokens), call.empty(grid.tokens, p.width)
        dupdate, unwritten = p.dupdate(dout[chunk], update_mask)
        if is_learning:
            writes |= {"hidden": hidden, "standardised_x": standardised, "dupdate": unwritten}
        p.launch(Kernel.TRANSITION_BACKWARD, grid, reads, writes, lines=p.width)
        if not is_learning:
            return {}
        sums = call.sum_over_tokens(dprojections, standardised)
        return call.linear_gradients("down", dupdate, hidden) | {"sums": sums}

    count = -(-call.grid.tokens * p.lines // CHUNK_ELEMENTS)
    totals = add_up(call, (differentiate(*chunk) for chunk in chunks(call, count)))
    if not is_learning:
        return {}
    sums = totals.pop("sums")
    return totals | p.weight_gradients(Kernel.TRANSITION_BACKWARD, sums, p.width, but="down")

"""The transition as tokenwise kernels between matrix products. Its backward pass projects again."""

import math
from collections.abc import Iterator

from evoformer._ops.layer.call import LEAN_SHARE, Call, Gradients
from evoformer._ops.tokenwise import steps
from evoformer._ops.tokenwise.abi import Activation
from evoformer._ops.tokenwise.steps import Gated, Grid
from evoformer._ops.transition.chunks import Chunk, add_up, chunks
from evoformer._program.view import View

# Of a chunk's projections. A chunk then takes far longer on the GPU than its launches on the host.
CHUNK_ELEMENTS = 2**27


class _Perceptron:
    def __init__(self, call: Call) -> None:
        self.call, self.down_weight = call, call.matrix("down_weight")
        if call.weights["gate_weight"] is None:
            self.names, self.weight = ["up"], call.matrix("up_weight")
        else:
            parts = call.weight("up_weight"), call.weight("gate_weight")
            self.names, self.weight = ["up", "gate"], call.r.concatenate(parts, call.type)

    def chunks(self) -> Iterator[tuple[Chunk, Grid]]:
        call, lines = self.call, len(self.weight)
        count = -(-call.grid.tokens * lines // CHUNK_ELEMENTS)
        if call.is_lean:
            count = max(count, math.ceil((1 + lines / call.channels) / LEAN_SHARE))
        return chunks(call, count)

    def project(self, y: View) -> tuple[Gated, View, View]:
        """The hidden units before their activation, their value, and the value with the gate."""
        weights, both = self.call.weights, self.call.r.product(y, self.weight.T)
        if len(self.names) == 1:
            return Gated(both, weights["up_bias"], activation=Activation.RELU), both, both
        up, gate = both.chunk(2, 1)
        return Gated(up, weights["up_bias"], gate, weights["gate_bias"], Activation.SILU), up, both


def forward(call: Call) -> None:
    r, perceptron = call.r, _Perceptron(call)
    for chunk, grid in perceptron.chunks():
        y = call.normalised("norm", grid, call.x[chunk])
        gated, hidden, _ = perceptron.project(y)
        update = r.product(steps.gate(r, gated, hidden), perceptron.down_weight.T, y)
        call.finish(Gated(update, call.weights["down_bias"]), grid, chunk)


def backward(call: Call, dout: View, is_learning: bool) -> Gradients:
    r, perceptron = call.r, _Perceptron(call)

    def differentiate(chunk: Chunk, grid: Grid) -> Gradients:
        y = call.normalised("norm", grid, call.x[chunk])
        gated, up, both = perceptron.project(y)
        dupdate = call.dupdate(dout, grid, chunk)
        hidden = r.product(dupdate, perceptron.down_weight)
        # The projections become their gradients, and the hidden units take their gradient's place.
        again = hidden if is_learning else None
        steps.gate_backward(r, gated, hidden, dvalue=up, dgate=gated.gate, y=again)

        gradients: Gradients = {}
        if is_learning:
            gradients |= call.linear_gradients("down", dupdate, hidden)
            count = len(perceptron.names)
            parts = call.sum_over_tokens(both, y).chunk(count), both.chunk(count, 1)
            for name, dweight, dprojection in zip(perceptron.names, *parts, strict=True):
                gradients |= {f"{name}_weight": dweight} | call.bias_gradient(name, dprojection)
        dy = r.product(both, perceptron.weight, y)
        return gradients | call.finish_backward("norm", grid, dy, dout, chunk)

    return add_up(call, (differentiate(*chunk) for chunk in perceptron.chunks()))

"""The transition: a norm and a two-layer perceptron, with SwiGLU or ReLU.

The hidden units are several times as large as x, so the tokens go through in chunks, and the
backward pass computes them again.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from evoformer._ops.pair_layers.abi import Activation
from evoformer._ops.pair_layers.fused import transition as fused
from evoformer._ops.pair_layers.layer import LEAN_SHARE, Call, Gradients, Layer, Weights
from evoformer._ops.pair_layers.plan import Grid
from evoformer._ops.pair_layers.stages import Gated

# Of a chunk's projections. A chunk then takes far longer on the GPU than its launches on the host.
CHUNK_ELEMENTS = 2**27


class _Perceptron:
    def __init__(self, call: Call) -> None:
        self.call, self.stages = call, call.stages
        self.names = ["up"] if call.weights["gate_weight"] is None else ["up", "gate"]
        parts = [call.weight(f"{name}_weight") for name in self.names]
        self.weight = (torch.cat(parts) if len(parts) > 1 else parts[0]).to(self.stages.dtype)
        self.down_weight = call.matrix("down_weight")

    def chunks(self) -> Iterator[tuple[slice, Grid]]:
        _, _, tokens, channels = self.call.x.shape
        count = -(-tokens * len(self.weight) // CHUNK_ELEMENTS)
        if self.call.is_lean:
            count = max(count, math.ceil((1 + len(self.weight) / channels) / LEAN_SHARE))
        # Even chunks of whole tiles, since cuBLAS is slower on ragged ones.
        step = -(-tokens // (count * 128)) * 128
        for first in range(0, tokens, step):
            yield slice(first, first + step), Grid(1, 1, min(step, tokens - first))

    def project(self, y: Tensor, out: Tensor | None = None) -> tuple[Gated, Tensor, Tensor]:
        """The hidden units before their activation, their value, and the value with the gate."""
        weights, both = self.call.weights, self.stages.product(y, self.weight.T, out)
        if len(self.names) == 1:
            return Gated(both, weights["up_bias"], activation=Activation.RELU), both, both
        up, gate = both.chunk(2, 1)
        return Gated(up, weights["up_bias"], gate, weights["gate_bias"], Activation.SILU), up, both

    def forward(self) -> None:
        call, stages, chunks = self.call, self.stages, list(self.chunks())
        most = chunks[0][1].tokens()
        lines, projections = (
            stages.empty(most, call.x.shape[-1]),
            stages.empty(most, len(self.weight)),
        )
        for chunk, grid in chunks:
            x, y = call.x[:, :, chunk], lines[: grid.tokens()]
            stages.norm(x, grid, call.norm("norm"), y)
            gated, hidden, _ = self.project(y, projections[: len(y)])
            stages.gate(gated, hidden)
            update = stages.product(hidden, self.down_weight.T, y)
            output = Gated(update, call.weights["down_bias"], update_mask=self._update_mask(chunk))
            stages.finish(output, grid, call.residual(x), call.result_stream()[:, :, chunk])

    def backward(self, chunk: slice, grid: Grid, dout: Tensor, is_learning: bool) -> Gradients:
        call, stages = self.call, self.stages
        x, dout, dx = (stream[:, :, chunk] for stream in (call.x, dout, call.result_stream()))
        y = stages.norm(x, grid, call.norm("norm"))
        gated, up, both = self.project(y)
        dupdate = call.as_matrix(dout, grid, self._update_mask(chunk))
        hidden = stages.product(dupdate, self.down_weight)
        # The projections become their gradients, and the hidden units take their gradient's place.
        stages.gate_backward(gated, hidden, up, gated.gate, hidden if is_learning else None)

        gradients: Gradients = {}
        if is_learning:
            gradients |= call.linear_gradients("down", dupdate, hidden)
            count = len(self.names)
            parts = stages.sum_over_tokens(both, y).chunk(count), both.chunk(count, 1)
            for name, dweight, dprojection in zip(self.names, *parts, strict=True):
                gradients |= {f"{name}_weight": dweight} | call.bias_gradient(name, dprojection)
        dy = stages.product(both, self.weight, out=y)
        gradients["norm_weight"], gradients["norm_bias"] = stages.norm_backward(
            x, grid, call.norm("norm"), dy, call.residual(dout), dx
        )
        return gradients

    def _update_mask(self, chunk: slice) -> Tensor | None:
        return None if self.call.update_mask is None else self.call.update_mask[:, :, chunk]


def _forward(call: Call, is_saving: bool) -> Sequence[Tensor]:
    _Perceptron(call).forward()
    return []


def _backward(call: Call, dout: Tensor, saved: Sequence[Tensor], is_learning: bool) -> Gradients:
    perceptron = _Perceptron(call)
    totals: Gradients = {}
    for chunk, grid in perceptron.chunks():
        for name, part in perceptron.backward(chunk, grid, dout, is_learning).items():
            totals[name] = totals[name].add_(part) if name in totals else part
    return totals


def _measure(weights: Weights) -> dict[str, int]:
    assert weights["up_weight"] is not None
    return {"width": weights["up_weight"].shape[0]}


TRANSITION = Layer(
    name="transition",
    takes_pairs=False,
    axes={
        "norm_weight": ("C",),
        "norm_bias": ("C",),
        "up_weight": ("width", "C"),
        "up_bias": ("width",),
        "gate_weight": ("width", "C"),
        "gate_bias": ("width",),
        "down_weight": ("C", "width"),
        "down_bias": ("C",),
    },
    required=("up_weight", "down_weight"),
    measure=_measure,
    origin="C is the last axis of x, and width the first of up_weight",
    forward=_forward,
    backward=_backward,
    saved=lambda x, sizes, dtype: [],
    saved_count=0,
    fused=fused.PASSES,
)

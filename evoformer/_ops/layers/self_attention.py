"""The triangle attention layer: AlphaFold 2's algorithms 13 and 14.

One product gives q, k, v and the gate side by side, and attention reads them there by strides.
Their gradients are written side by side too, with the pair bias's, so one product gives dy.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from evoformer._ops.attention import passes as attention
from evoformer._ops.layers.abi import Activation
from evoformer._ops.layers.layer import Call, Gradients, Layer, Shape, Weights
from evoformer._ops.layers.plan import Grid
from evoformer._ops.layers.stages import Gated, aligned
from evoformer._torch import precision

_PROJECTED = ("q", "k", "v", "gate")
# The pair bias takes a multiple of this many columns, so that every line starts a 32-byte sector.
_BIAS_STEP = 16


class _Operands(NamedTuple):
    """In the order of attention's arguments."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor
    mask: Tensor | None


class _Projections:
    def __init__(self, call: Call) -> None:
        self.call, self.stages = call, call.stages
        self.grid = Grid(*call.x.shape[:3])
        self.heads, channels = call.weight("bias_weight").shape
        self.hidden = len(call.weight("q_weight"))
        parts = [call.weight(f"{name}_weight") for name in (*_PROJECTED, "bias")]
        parts.append(parts[0].new_zeros(-self.heads % _BIAS_STEP, channels))
        self.weight = torch.cat(parts).to(self.stages.dtype)
        self.flags = precision.flags(self.weight)

    def project(self, y: Tensor) -> tuple[_Operands, Tensor]:
        """Attention's operands, and the gate."""
        first_of_bias = 4 * self.hidden
        *qkv, gate = self.stages.product(y, self.weight[:first_of_bias].T).chunk(4, 1)
        bias = self.stages.product(y, self.weight[first_of_bias:].T)
        mask = None if self.call.mask is None else self.call.mask[:, :, None, None]
        q, k, v = map(self.by_head, qkv)
        return _Operands(q, k, v, self.as_pair_bias(bias), mask), gate

    def by_head(self, matrix: Tensor) -> Tensor:
        return matrix.view(*self.grid, self.heads, -1)

    def as_pair_bias(self, matrix: Tensor) -> Tensor:
        bias = matrix.view(*self.grid, 1, -1)[..., : self.heads].permute(0, 3, 4, 1, 2)
        return bias.mT if self.call.options.is_bias_transposed else bias

    def gated(self, attended: Tensor, gate: Tensor) -> Gated:
        return Gated(attended, None, gate, self.call.weights["gate_bias"], Activation.SIGMOID)


def _forward(call: Call, is_saving: bool) -> Sequence[Tensor]:
    stages, p = call.stages, _Projections(call)
    operands, gate = p.project(stages.norm(call.x, p.grid, call.norm("norm")))
    attended, statistics = attention.forward(*operands, None, "tokens", p.flags, is_saving)
    saved = [] if statistics is None else [attended, statistics]

    attended = attended.view(-1, p.hidden)
    gated = stages.empty(*attended.shape) if is_saving else attended
    stages.gate(p.gated(attended, gate), gated)
    del operands, gate
    update = stages.product(gated, call.matrix("out_weight").T)
    output = Gated(update, call.weights["out_bias"], update_mask=call.update_mask)
    stages.finish(output, p.grid, call.residual(call.x), call.result_stream())
    return saved


def _backward(call: Call, dout: Tensor, saved: Sequence[Tensor], is_learning: bool) -> Gradients:
    stages, p = call.stages, _Projections(call)
    attended, statistics = aligned(saved[0].contiguous()), saved[1]
    gradients: Gradients = {}
    y = stages.norm(call.x, p.grid, call.norm("norm"))
    operands, gate = p.project(y)
    dprojections = stages.empty(len(y), len(p.weight))
    widths = [p.hidden] * 4 + [len(p.weight) - 4 * p.hidden]
    dq, dk, dv, dgate, dbias = dprojections.split(widths, 1)

    # The output's projection and gate. The gated values take the gate's place.
    dupdate = call.as_matrix(dout, p.grid, call.update_mask)
    dattended = stages.product(dupdate, call.matrix("out_weight"))
    gated = p.gated(attended.view(-1, p.hidden), gate)
    stages.gate_backward(gated, dattended, dattended, dgate, gate if is_learning else None)
    if is_learning:
        gradients |= call.linear_gradients("out", dupdate, gate) | call.bias_gradient("gate", dgate)
    del dupdate, gated, gate

    into = p.by_head(dq), p.by_head(dk), p.by_head(dv)
    dpair_bias = attention.backward(
        p.by_head(dattended), *operands, attended, statistics,
        None, "tokens", p.flags, True, False, into,
    )[3]  # fmt: skip
    assert dpair_bias is not None
    p.as_pair_bias(dbias.zero_()).copy_(dpair_bias)
    del operands, dattended, dpair_bias

    if is_learning:
        *dweights, dbias_weight = stages.product(dprojections.T, y).split(widths)
        gradients |= {f"{n}_weight": d for n, d in zip(_PROJECTED, dweights, strict=True)}
        gradients["bias_weight"] = dbias_weight[: p.heads]
    dy = stages.product(dprojections, p.weight, out=y)
    gradients["norm_weight"], gradients["norm_bias"] = stages.norm_backward(
        call.x, p.grid, call.norm("norm"), dy, call.residual(dout), call.result_stream()
    )
    return gradients


def _measure(weights: Weights) -> dict[str, int]:
    assert weights["q_weight"] is not None and weights["bias_weight"] is not None
    return {"H": weights["bias_weight"].shape[0], "H·D": weights["q_weight"].shape[0]}


def _saved(x: Shape, sizes: dict[str, int], dtype: torch.dtype) -> list[tuple[Shape, torch.dtype]]:
    batch, side, heads = math.prod(x[:-3]), x[-2], sizes["H"]
    attended = batch, side, side, heads, sizes["H·D"] // heads
    return [(attended, dtype), ((batch, side, heads, side, 2), torch.float32)]


SELF_ATTENTION = Layer(
    name="triangle_self_attention",
    takes_pairs=True,
    axes={
        "norm_weight": ("C",),
        "norm_bias": ("C",),
        "q_weight": ("H·D", "C"),
        "k_weight": ("H·D", "C"),
        "v_weight": ("H·D", "C"),
        "bias_weight": ("H", "C"),
        "gate_weight": ("H·D", "C"),
        "gate_bias": ("H·D",),
        "out_weight": ("C", "H·D"),
        "out_bias": ("C",),
    },
    required=("q_weight", "k_weight", "v_weight", "bias_weight", "gate_weight", "out_weight"),
    measure=_measure,
    origin="C is the last axis of x, H the first of bias_weight, and H·D the first of q_weight",
    forward=_forward,
    backward=_backward,
    saved=_saved,
    saved_count=2,
)

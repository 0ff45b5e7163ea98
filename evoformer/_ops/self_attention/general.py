"""The attention layer as tokenwise kernels and matrix products around attention.

One product gives q, k, v and the gate side by side, and attention reads them there by strides.
Their gradients are written side by side too, with the pair bias's, so one product gives dy.
"""

from evoformer._ops.attention import passes as attention
from evoformer._ops.attention.passes import Inputs
from evoformer._ops.layer.call import Call, Gradients
from evoformer._ops.self_attention.rows import blocks, key_mask, over_heads
from evoformer._ops.tokenwise import steps
from evoformer._ops.tokenwise.abi import Activation
from evoformer._ops.tokenwise.steps import Gated, Grid
from evoformer._program.recorder import Views
from evoformer._program.view import View
from evoformer.runtime.abi import Type

_PROJECTED = ("q", "k", "v", "gate")
# The pair bias takes a multiple of this many columns, so that every line starts a 32-byte sector.
_BIAS_STEP = 16
# Below this the update stays in the cache, and rows are too short for a batched product.
SMALLEST_ADDED_STRAIGHT = 2**24


class _Projections:
    def __init__(self, call: Call) -> None:
        self.call, self.r, self.grid, self.mask = call, call.r, call.grid, key_mask(call)
        self.heads, self.hidden = len(call.weight("bias_weight")), len(call.weight("q_weight"))
        parts = [call.weight(f"{name}_weight") for name in (*_PROJECTED, "bias")]
        widths = 4 * self.hidden, -(-self.heads // _BIAS_STEP) * _BIAS_STEP
        self.weight = self.r.concatenate(parts, call.type, lines=sum(widths))
        self.main_weight, self.bias_weight = self.weight.split(widths)
        # Softmax ignores what a row's keys share, but it magnifies the rounding of the logits'
        # gradient. Only float32 rounds so little else that this would show.
        self.centres_keys = call.type is Type.F32

    def project(self, y: View, is_training: bool) -> tuple[Inputs, View, View | None]:
        """Attention's inputs, the gate and, in training, the means that v has lost."""
        r, ranks = self.r, self.call.options.ranks
        bias = self.by_pair(r.product(y, self.bias_weight.T), self.grid)
        if ranks:
            r.hand_over(ranks.start_gathering, {"rows": bias}, {})
        *qkv, gate = r.product(y, self.main_weight.T).chunk(4, 1)
        means = steps.centre(r, qkv[2], self.grid, self.mask) if is_training else None
        if is_training and self.centres_keys:
            steps.centre(r, qkv[1], self.grid, self.mask)
        if ranks:
            bias = self.call.empty(self.grid.batch, self.grid.columns, *bias.shape[2:])
            r.hand_over(ranks.finish_gathering, {}, {"whole": bias})
        q, k, v = (self.by_head(matrix, self.grid) for matrix in qkv)
        return Inputs(q, k, v, self.as_pair_bias(bias), over_heads(self.mask)), gate, means

    def by_head(self, matrix: View, grid: Grid) -> View:
        return matrix.view(*grid, self.heads, -1)

    def by_pair(self, matrix: View, grid: Grid) -> View:
        """The pair bias, or its gradient, as [batch, rows, columns, heads]."""
        return matrix.view(*grid, -1)[..., : self.heads]

    def as_pair_bias(self, by_pair: View) -> View:
        bias = by_pair.permute(0, 3, 1, 2)[:, None]
        return bias.T if self.call.options.bias_transposed else bias

    def gated(self, attended: View, gate: View, means: View | None = None) -> Gated:
        value, gate_bias = attended.view(*gate.shape), self.call.weights["gate_bias"]
        return Gated(value, None, gate, gate_bias, Activation.SIGMOID, means=means)


def forward(call: Call, is_saving: bool) -> Views:
    r, p = call.r, _Projections(call)
    if call.is_lean and not is_saving:
        _forward_by_rows(call, p)
        return {}
    inputs, gate, means = p.project(call.normalised("norm", p.grid), is_saving)
    attended, statistics = attention.forward(r, inputs, has_statistics=is_saving)
    gated = call.empty(*gate.shape) if is_saving else attended.view(*gate.shape)
    steps.gate(r, p.gated(attended, gate, means), gated)
    out_weight = call.matrix("out_weight").T
    if _adds_straight_into_x(call):
        r.product(gated.view(*p.grid[1:], -1), out_weight, call.x[0], adds=True)
    else:
        call.finish(Gated(r.product(gated, out_weight), call.weights["out_bias"]), p.grid)
    return {"attended": attended, "statistics": statistics}


def _adds_straight_into_x(call: Call) -> bool:
    """Whether the last product can end a call in place, so that the update is never stored."""
    is_bare = call.update_mask is None and call.weights["out_bias"] is None
    is_one_large_pair = len(call.x) == 1 and call.elements >= SMALLEST_ADDED_STRAIGHT
    return is_bare and is_one_large_pair and call.is_in_place and call.x.type is call.type


def _forward_by_rows(call: Call, p: _Projections) -> None:
    r, out_weight, bias = call.r, call.matrix("out_weight"), call.empty(*p.grid, p.heads)
    parts = [
        (rows, Grid(*call.x[rows].shape[:3]))
        for rows in blocks(call, p.heads, call.channels + 5 * p.hidden)
    ]
    for rows, grid in parts:
        y = call.normalised("norm", grid, call.x[rows])
        r.copy(p.by_pair(r.product(y, p.bias_weight.T), grid), bias[rows])
    for rows, grid in parts:
        y = call.normalised("norm", grid, call.x[rows])
        *qkv, gate = r.product(y, p.main_weight.T).chunk(4, 1)
        q, k, v = (p.by_head(matrix, grid) for matrix in qkv)
        inputs = Inputs(q, k, v, p.as_pair_bias(bias[rows[0]]), over_heads(p.mask, rows))
        gated = steps.gate(r, p.gated(attention.forward(r, inputs)[0], gate), gate)
        call.finish(Gated(r.product(gated, out_weight.T, y), call.weights["out_bias"]), grid, rows)


def backward(call: Call, dout: View, is_learning: bool) -> Gradients:
    r, p, attended = call.r, _Projections(call), call.saved("attended")
    gradients: Gradients = {}
    y = call.normalised("norm", p.grid)
    inputs, gate, means = p.project(y, is_training=True)
    dprojections = call.empty(len(y), len(p.weight))
    widths = [p.hidden] * 4 + [len(p.bias_weight)]
    *dqkv, dgate, dbias = dprojections.split(widths, 1)

    # The output's projection and gate. The gated values take the gate's place.
    dupdate = call.dupdate(dout, p.grid)
    dattended = r.product(dupdate, call.matrix("out_weight"))
    gated, again = p.gated(attended, gate, means), gate if is_learning else None
    steps.gate_backward(r, gated, dattended, dvalue=dattended, dgate=dgate, y=again)
    if is_learning:
        gradients |= call.linear_gradients("out", dupdate, gate) | call.bias_gradient("gate", dgate)

    dq, dk, dv = (p.by_head(matrix, p.grid) for matrix in dqkv)
    saved = attended, call.saved("statistics")
    dpair_bias = attention.backward(
        r, inputs, *saved, p.by_head(dattended, p.grid), {"bias"}, into=(dq, dk, dv)
    ).bias
    assert dpair_bias is not None
    by_pair = p.by_pair(r.fill(dbias, 0), p.grid)
    if ranks := call.options.ranks:
        whole = dpair_bias[:, 0].permute(0, 2, 3, 1)
        r.hand_over(ranks.sum_rows, {"whole": whole}, {"rows": by_pair})
    else:
        r.copy(dpair_bias, p.as_pair_bias(by_pair))

    if is_learning:
        *dweights, dbias_weight = call.sum_over_tokens(dprojections, y).split(widths)
        gradients |= {f"{n}_weight": d for n, d in zip(_PROJECTED, dweights, strict=True)}
        if p.centres_keys:  # these gradients sum to zero along each row
            steps.centre(r, y, p.grid, p.mask)
            gradients["k_weight"] = call.sum_over_tokens(dqkv[1], y)
            if not call.options.bias_transposed:
                dbias_weight = call.sum_over_tokens(dbias, y)
        gradients["bias_weight"] = dbias_weight[: p.heads]
    dy = r.product(dprojections, p.weight, y)
    return gradients | call.finish_backward("norm", p.grid, dy, dout)

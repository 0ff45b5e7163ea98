"""The attention layer as two kernels around attention itself."""

from evoformer._ops.attention import passes as attention
from evoformer._ops.attention.passes import Inputs
from evoformer._ops.fused.abi import MAX_HEADS, FusedFlag
from evoformer._ops.fused.steps import Fused
from evoformer._ops.layer.call import Call, Gradients
from evoformer._ops.self_attention.abi import Kernel, Problem
from evoformer._ops.self_attention.rows import blocks, key_mask, over_heads
from evoformer._ops.tokenwise import steps
from evoformer._ops.tokenwise.steps import Grid
from evoformer._program.recorder import Views
from evoformer._program.view import View

_STRIP = 16  # planes hold a multiple of this many tokens


class _Projections(Fused):
    def __init__(self, call: Call) -> None:
        super().__init__(call, Problem, heads=len(call.weight("bias_weight")))
        self.grid, self.mask = call.grid, key_mask(call)

    def bias_planes(self) -> View:
        return self.call.empty(self.heads, -(-self.grid.tokens // _STRIP) * _STRIP)

    def project(self, x: View, bias: View | None, flags: int = 0) -> tuple[View, View | None]:
        """q, k and v side by side, and the packed weights."""
        grid, lines = Grid(*x.shape[:3]), 3 * self.channels
        qkv = self.call.empty(grid.tokens, lines)
        writes = {"qkv": qkv, "bias": bias}
        return qkv, self.launch(Kernel.QKV, grid, {"x": x}, writes, lines=lines, flags=flags)

    def centre(self, qkv: View) -> View:
        return steps.centre(self.r, qkv[:, 2 * self.channels :], self.grid, self.mask)

    def by_token(self, means: View) -> View:
        return means.view(*self.grid[:2], 1, -1).expand(*self.grid, self.channels)

    def by_head(self, matrix: View, grid: Grid) -> list[View]:
        """Each of the tensors that lie side by side, as attention takes it."""
        return [part.view(*grid, self.heads, -1) for part in matrix.split(self.channels, 1)]

    def inputs(self, qkv: View, planes: View, rows: tuple[slice, ...] = ()) -> Inputs:
        batch, side, _ = self.grid
        strides = side * side, 0, planes.strides[0], side, 1
        bias = planes.as_strided((batch, 1, self.heads, side, side), strides)[rows[:1]]
        q, k, v = self.by_head(qkv, Grid(*self.call.x[rows].shape[:3]))
        bias = bias.T if self.call.options.bias_transposed else bias
        return Inputs(q, k, v, bias, over_heads(self.mask, rows))

    def finish(self, attended: View, rows: tuple[slice, ...] = (), **reads: View | None) -> None:
        x, update_mask = self.call.x[rows], self.call.update_mask
        reads |= {"x": x, "update_mask": update_mask and update_mask[rows]}
        reads["attended"] = attended.view(-1, self.channels)
        self.launch(Kernel.ATTENDED, Grid(*x.shape[:3]), reads, {"result": self.call.result[rows]})


def forward(call: Call, is_saving: bool) -> Views:
    r, p = call.r, _Projections(call)
    bias = p.bias_planes()
    if call.is_lean and not is_saving:
        p.launch(Kernel.QKV, p.grid, {"x": call.x}, {"bias": bias})
        for rows in blocks(call, p.heads, 4.1 * p.channels):
            qkv, _ = p.project(call.x[rows], None)
            p.finish(attention.forward(r, p.inputs(qkv, bias, rows))[0], rows)
        return {}
    qkv, packed = p.project(call.x, bias, FusedFlag.PACKS_AHEAD)
    means = p.centre(qkv) if is_saving else None
    attended, statistics = attention.forward(r, p.inputs(qkv, bias), has_statistics=is_saving)
    p.finish(attended, means=means and p.by_token(means), packed=packed)
    return {
        "attended": attended,
        "statistics": statistics,
        "qkv": qkv,
        "bias": bias,
        "means": means,
    }


def backward(call: Call, dout: View, is_learning: bool) -> Gradients:
    r, p, attended = call.r, _Projections(call), call.saved("attended")
    tokens, channels = p.grid.tokens, p.channels
    dprojections, dattended = call.empty(tokens, 4 * channels), call.empty(tokens, channels)
    standardised = p.standardised(tokens) if is_learning else None
    if call.views["qkv"]:
        qkv, bias, means = map(call.saved, ("qkv", "bias", "means"))
    else:
        qkv, _ = p.project(call.x, bias := p.bias_planes())
        means = p.centre(qkv)
    gradients = _through_the_gate(
        p,
        dout,
        {"attended": attended.view(tokens, channels), "means": p.by_token(means)},
        {"dattended": dattended, "dprojections": dprojections, "standardised_x": standardised},
    )

    _, dq, dv, dk = p.by_head(dprojections, p.grid)
    saved = attended, call.saved("statistics")
    dbias = attention.backward(
        r, p.inputs(qkv, bias), *saved, dattended.view(*attended.shape), {"bias"}, into=(dq, dk, dv)
    ).bias
    assert dbias is not None
    dbias = (dbias.T if call.options.bias_transposed else dbias)[:, 0].permute(0, 2, 3, 1)
    shares = p.shares(MAX_HEADS) if is_learning else None
    dbias_lines = call.empty(tokens, MAX_HEADS) if is_learning and not shares else None
    p.launch(
        Kernel.GRADIENT_OF_X,
        p.grid,
        {"x": call.x, "dout": dout, "dprojections": dprojections, "dbias": dbias},
        {"result": call.result, "dbias_lines": dbias_lines, "sums": shares},
    )
    if standardised is None:
        return {}
    sums = p.sums(4 * channels + MAX_HEADS)
    if shares:
        r.sum(shares, 0, sums[3 * channels :])
        r.product(dprojections[:, : 3 * channels].T, standardised, sums[: 3 * channels])
    elif dbias_lines:
        r.product(dprojections.T, standardised, sums[:-MAX_HEADS])
        r.product(dbias_lines.T, standardised, sums[-MAX_HEADS:])
    return gradients | p.weight_gradients(Kernel.GRADIENT_OF_X, sums, but="out")


def _through_the_gate(p: _Projections, dout: View, reads: Views, writes: Views) -> Gradients:
    """Gives the output projection's gradients, if it is learning."""
    call = p.call
    reads = {"x": call.x, "dout": dout, "update_mask": call.update_mask, **reads}
    if writes["standardised_x"] is None:
        p.launch(Kernel.ATTENDED_BACKWARD, p.grid, reads, writes)
        return {}
    if shares := p.shares():
        p.launch(Kernel.ATTENDED_BACKWARD, p.grid, reads, {**writes, "sums": shares})
        by_name = {"out_weight": shares[..., : p.channels], "out_bias": shares[..., p.channels]}
        return {name: p.r.sum(part, 0) for name, part in by_name.items() if p.weights[name]}
    gated = call.empty(p.grid.tokens, p.channels)
    dupdate, unwritten = p.dupdate(dout, call.update_mask)
    p.launch(
        Kernel.ATTENDED_BACKWARD, p.grid, reads, {**writes, "gated": gated, "dupdate": unwritten}
    )
    return call.linear_gradients("out", dupdate, gated)

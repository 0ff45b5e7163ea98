"""The attention layer as two kernels around attention itself."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from evoformer._ops.attention import passes as attention
from evoformer._ops.pair_layers import abi as general
from evoformer._ops.pair_layers.fused.abi import MAX_HEADS, Stage, forward_operands
from evoformer._ops.pair_layers.fused.stages import (
    FusedStages,
    address,
    addresses,
    outline,
)
from evoformer._ops.pair_layers.gpu import operand_addresses
from evoformer._ops.pair_layers.layer import (
    LEAN_SHARE,
    Call,
    FusedPasses,
    Gradients,
    Inputs,
    Results,
    Run,
)
from evoformer._ops.pair_layers.plan import Grid, Step
from evoformer._ops.pair_layers.stages import aligned
from evoformer._torch.placement import Place
from evoformer.runtime.abi import Flag

_STRIP = 16  # planes hold a multiple of this many tokens


def key_mask(call: Call) -> Tensor | None:
    """[batch, rows, keys], as Stages.centre takes it."""
    if call.mask is None:
        return None
    return (call.mask if call.mask.dtype is torch.bool else call.mask.float()).resolve_neg()


def over_heads(mask: Tensor | None) -> Tensor | None:
    """A key mask as attention takes it."""
    return None if mask is None else mask[:, :, None, None]


def _fits(sizes: dict[str, int]) -> bool:
    return sizes["H·D"] == sizes["C"] and sizes["H"] <= MAX_HEADS


class _Projections(FusedStages):
    def __init__(self, call: Call, is_backward: bool = False) -> None:
        self.heads = len(call.weight("bias_weight"))
        super().__init__(call, is_backward, self.heads, key_mask(call))
        self.grid = Grid(*call.x.shape[:3])
        self.planes_shape = self.heads, -(-self.grid.tokens() // _STRIP) * _STRIP

    def project(self) -> tuple[Tensor, Tensor, Tensor]:
        """For training: q, k and v side by side, the pair bias's planes, and the means v lost."""
        lines, planes = 3 * self.channels, self.empty(*self.planes_shape)
        qkv = self.empty(self.grid.tokens(), lines)
        self.launch(Stage.QKV, self.grid, 0, lines, x=self.call.x, projections=qkv, planes=planes)
        return qkv, planes, self.stages.centre(self.values(qkv), self.grid, self.mask)

    def values(self, qkv: Tensor) -> Tensor:
        return qkv[:, 2 * self.channels :]

    def by_token(self, means: Tensor) -> Tensor:
        """As a stream."""
        return means.view(*self.grid[:2], 1, -1).expand(*self.grid, -1)

    def by_head(self, matrix: Tensor, grid: Grid) -> Sequence[Tensor]:
        """Each of the tensors that lie side by side, as attention takes it."""
        return matrix.view(*grid, -1, self.heads, self.channels // self.heads).unbind(3)

    def pair_bias(self, planes: Tensor) -> Tensor:
        batch, side, _ = self.grid
        steps = (1, side) if self.call.options.is_bias_transposed else (side, 1)
        strides = side * side, 0, planes.stride(0), *steps
        return planes.as_strided((batch, 1, self.heads, side, side), strides)


def _forward(call: Call, is_saving: bool) -> Sequence[Tensor]:
    p = _Projections(call)
    if call.is_lean and not is_saving:
        _forward_by_rows(call, p)
        return []
    return p.repeat(functools.partial(_plan_forward, is_saving=is_saving), is_saving)


def _plan_forward(p: _Projections, is_saving: bool) -> Run:
    lines = 3 * p.channels
    for_qkv, for_planes = p.allocation(p.grid.tokens(), lines), p.allocation(*p.planes_shape)
    qkv, planes = outline(*for_qkv), outline(*for_planes)
    first = p.plan(Stage.QKV, p.grid, lines, x=p.call.x, projections=qkv, planes=planes)

    q, k, v = p.by_head(qkv, p.grid)
    mask = None if p.mask is None else outline(p.mask.shape, p.mask.stride(), p.mask.dtype)
    bias, flags = p.pair_bias(planes), p.precision_flags | int(Flag.ALIGNED)
    core = attention.forward_plan(p.ordinal, q, k, v, bias, over_heads(mask), None, "tokens", flags)
    (for_attended, for_statistics), step = core.results, p.channels * qkv.element_size()
    matrix = outline(*for_attended).view(-1, p.channels)
    for_means = p.allocation(p.grid.batch * p.grid.rows, p.channels)
    centre = means = None
    if is_saving:
        centring, means = Step(general.Stage.CENTRE, False, p.grid), p.by_token(outline(*for_means))
        centre = p.stages.plan(centring, y=p.values(qkv), mask=mask)
    last, for_result = p.plan_last(Stage.ATTENDED, p.grid, attended=matrix, means=means)

    def run(place: Place, inputs: Inputs, result: Tensor | None, is_saving: bool) -> Results:
        (_, stream, allocate), (x, mask, update_mask, weights) = place, inputs
        qkv, planes = allocate(*for_qkv), allocate(*for_planes)
        at_x, at_q, at_planes = x.data_ptr(), qkv.data_ptr(), planes.data_ptr()
        at_weights = addresses(weights)
        operands = forward_operands(at_weights, at_x, projections=at_q, planes=at_planes)
        _workspace, packed = first.launch_and_keep(stream, allocate, operands)

        attended, statistics, means = allocate(*for_attended), None, None
        if centre is not None:
            statistics, means = allocate(*for_statistics), allocate(*for_means)
            at = operand_addresses(y=at_q + 2 * step, mask=address(mask), means=means.data_ptr())
            centre.launch(stream, allocate, at)
        operands = (
            at_q, at_q + step, at_q + 2 * step, address(mask), at_planes,
            attended.data_ptr(), address(statistics),
            0, 0, 0, 0, 0, 0,  # the gradients
        )  # fmt: skip
        core.launch(stream, allocate, operands)
        saved = (
            ()
            if statistics is None or means is None
            else (attended, statistics, qkv, planes, means)
        )
        del qkv

        result = allocate(*for_result) if result is None else result
        operands = forward_operands(
            at_weights, at_x, attended=attended.data_ptr(), means=address(means), packed=packed,
            result=result.data_ptr(), update_mask=address(update_mask),
        )  # fmt: skip
        last.launch(stream, allocate, operands)
        return result, saved

    return run


def _forward_by_rows(call: Call, p: _Projections) -> None:
    """The lean pass. Once the pair bias is known, each row needs only itself."""
    batch, side, _, channels = call.x.shape
    # The bias is held whole, and attention stages a float32 copy.
    room = LEAN_SHARE * call.x.numel() - (batch + 2.5) * p.heads * side**2
    count = min(max(int(room // (4.1 * channels * side)), 1), side)
    count = math.ceil(side / math.ceil(side / count))
    grid = Grid(1, count, side)
    qkv, planes = p.empty(grid.tokens(), 3 * channels), p.empty(*p.planes_shape)
    p.launch(Stage.QKV, p.grid, x=call.x, planes=planes)
    (q, k, v), bias = p.by_head(qkv, grid), p.pair_bias(planes)

    # Every block has one shape, so attention's own memory serves them all. The last repeats rows.
    for entry, start in itertools.product(range(batch), range(0, side, count)):
        entries, first = slice(entry, entry + 1), min(start, side - count)
        rows, fresh = (entries, slice(first, first + count)), (entries, slice(start, first + count))
        p.launch(Stage.QKV, grid, 0, 3 * channels, x=call.x[rows], projections=qkv)
        mask = None if p.mask is None else over_heads(p.mask[rows])
        attended, _statistics = attention.forward(
            q, k, v, bias[entries], mask, None, "tokens", p.precision_flags, False, p.reusing
        )
        p.launch(
            Stage.ATTENDED, Grid(1, first + count - start, side), x=call.x[fresh],
            attended=attended.view(-1, channels)[(start - first) * side :],
            update_mask=None if call.update_mask is None else call.update_mask[fresh],
            result=call.result_stream()[fresh],
        )  # fmt: skip


def _backward(call: Call, dout: Tensor, saved: Sequence[Tensor], is_learning: bool) -> Gradients:
    p = _Projections(call, is_backward=True)
    tokens, channels = p.grid.tokens(), p.channels
    attended, statistics = aligned(saved[0].contiguous()), saved[1]
    dprojections, dattended = p.empty(tokens, 4 * channels), p.empty(tokens, channels)
    standardised = p.standardised(tokens) if is_learning else None
    qkv, planes, means = [aligned(t.contiguous()) for t in saved[2:]] or _Projections(
        call
    ).project()
    gradients = _through_the_gate(p, dout, attended, means, dattended, dprojections, standardised)

    (q, k, v), (_, dq, dv, dk) = p.by_head(qkv, p.grid), p.by_head(dprojections, p.grid)
    dbias = attention.backward(
        dattended.view(attended.shape), q, k, v, p.pair_bias(planes), over_heads(p.mask), attended,
        statistics, None, "tokens", 0, True, False, (dq, dk, dv),
    )[3]  # fmt: skip
    assert dbias is not None
    del q, k, v, qkv, dattended
    dbias = (dbias.mT if call.options.is_bias_transposed else dbias)[:, 0].permute(0, 2, 3, 1)
    shares = p.shares(MAX_HEADS) if is_learning else None
    dbias_matrix = p.empty(tokens, MAX_HEADS) if is_learning and shares is None else None
    p.launch(
        Stage.QKV, p.grid, x=call.x, dout=dout, dprojections=dprojections, dbias=dbias,
        dhidden=dbias_matrix, sums=shares, result=call.result_stream(),
    )  # fmt: skip
    if standardised is None:
        return {}
    sums, sum_over_tokens = p.sums(4 * channels + MAX_HEADS), call.stages.sum_over_tokens
    if shares is not None:
        torch.sum(shares, 0, out=sums[3 * channels :])
        sum_over_tokens(dprojections[:, : 3 * channels], standardised, sums[: 3 * channels])
    elif dbias_matrix is not None:
        sum_over_tokens(dprojections, standardised, sums[:-MAX_HEADS])
        sum_over_tokens(dbias_matrix, standardised, sums[-MAX_HEADS:])
    return gradients | p.weight_gradients(Stage.QKV, sums, but="out")


def _through_the_gate(
    p: _Projections,
    dout: Tensor,
    attended: Tensor,
    means: Tensor,
    dattended: Tensor,
    dprojections: Tensor,
    standardised: Tensor | None,
) -> Gradients:
    """Fills the last three, and gives the output projection's gradients if it is learning."""
    call = p.call
    launch = functools.partial(
        p.launch, Stage.ATTENDED, p.grid, x=call.x, dout=dout, update_mask=call.update_mask,
        attended=attended.view(dattended.shape), dhidden=dattended, dprojections=dprojections,
        standardised=standardised, means=p.by_token(means),
    )  # fmt: skip
    if standardised is None:
        launch()
        return {}
    if (shares := p.shares()) is None:
        gated, (dupdate, unwritten) = p.empty(*dattended.shape), p.dupdate(dout, call.update_mask)
        launch(hidden=gated, dupdate=unwritten)
        return call.linear_gradients("out", dupdate, gated)
    launch(sums=shares)
    gradients = {"out_weight": shares[..., : p.channels].sum(0)}
    if call.given_weights["out_bias"] is not None:
        gradients["out_bias"] = shares[..., p.channels].sum(0)
    return gradients


PASSES = FusedPasses(_fits, _forward, _backward)

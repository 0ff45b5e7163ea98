"""Runs a pass on the GPU.

Small crops are bound by host time, so a call whose shapes have been seen before does only this:
one look-up, one allocation for each result, and one call of the launcher. A core that has slept
between passes has cold caches, so each further function on that path costs a microsecond or two.
"""

import math

import torch
from torch import Tensor

from evoformer._ops.attention.abi import AttentionFlag
from evoformer._ops.attention.checks import measure
from evoformer._ops.attention.geometry import Layout
from evoformer._ops.attention.plan import plan_backward, plan_forward
from evoformer._torch import plans
from evoformer._torch.placement import Place
from evoformer.runtime import devices
from evoformer.runtime.abi import Flag

# Plain ints: arithmetic on an enum.IntFlag takes microseconds.
EXACT_MAXIMUM = int(AttentionFlag.EXACT_MAXIMUM)
_ALIGNED = int(Flag.ALIGNED)
_DETERMINISTIC = int(Flag.DETERMINISTIC)

_is_deterministic = torch._C._get_deterministic_algorithms


def forward(
    place: Place,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    layout: Layout,
    flags: int,
    want_statistics: bool,
) -> tuple[Tensor, Tensor | None]:
    ordinal, stream, allocate = place
    q, k, v, bias, mask = _as_stored(q, k, v, bias, mask)
    at_q, at_k, at_v = q.data_ptr(), k.data_ptr(), v.data_ptr()
    if not (at_q | at_k | at_v) & 15:
        flags |= _ALIGNED
    key = plan_forward, _signature(ordinal, q, k, v, bias, mask, scale, layout, flags)
    plan = plans.cache.get(key)
    if plan is None:
        gpu, geometry = devices.device(ordinal), measure(q, k, v, bias, mask, layout)
        inputs = plans.describe(q=q, k=k, v=v, bias=bias, mask=mask)
        plan = plans.remember(key, plan_forward(gpu, geometry, inputs, scale, layout, flags))

    for_out, for_statistics = plan.results
    out = allocate(*for_out)
    statistics = allocate(*for_statistics) if want_statistics else None
    if plan.is_empty:
        if statistics is not None:
            statistics[..., 0], statistics[..., 1] = 0, math.inf
        return out.zero_(), statistics
    operands = (
        at_q, at_k, at_v,
        0 if mask is None else mask.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        out.data_ptr(),
        0 if statistics is None else statistics.data_ptr(),
        0, 0, 0, 0, 0, 0,  # the gradients
    )  # fmt: skip
    plan.launch(stream, allocate, operands)
    return out, statistics


def backward(
    place: Place,
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    out: Tensor,
    statistics: Tensor,
    scale: float | None,
    layout: Layout,
    flags: int,
    want_dbias: bool,
    want_dmask: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """Reads every stride again, since a saved-tensor hook may have changed them."""
    ordinal, stream, allocate = place
    q, k, v, bias, mask = _as_stored(q, k, v, bias, mask)
    at_q, at_k, at_v = q.data_ptr(), k.data_ptr(), v.data_ptr()
    at_out, at_dout, at_statistics = out.data_ptr(), dout.data_ptr(), statistics.data_ptr()
    of_out, of_dout = out.stride(), dout.stride()
    # That of a sum, for one, is broadcast. Copying it costs far less than reading it in place.
    if dout.is_neg() or ((at_dout & 15 or of_dout != of_out) and not _is_read_at_speed(dout)):
        dout = torch.empty_like(out).copy_(dout)
        at_dout, of_dout = dout.data_ptr(), dout.stride()
    if at_statistics & 7 or not statistics.is_contiguous():  # they are read in pairs
        statistics = statistics.clone(memory_format=torch.contiguous_format)
        at_statistics = statistics.data_ptr()
    if not (at_q | at_k | at_v | at_out | at_dout) & 15:
        flags |= _ALIGNED
    if _is_deterministic():
        flags |= _DETERMINISTIC
    signature = _signature(ordinal, q, k, v, bias, mask, scale, layout, flags)
    key = plan_backward, signature, of_out, of_dout, want_dbias, want_dmask
    plan = plans.cache.get(key)
    if plan is None:
        gpu, geometry = devices.device(ordinal), measure(q, k, v, bias, mask, layout)
        inputs = plans.describe(q=q, k=k, v=v, bias=bias, mask=mask, out=out, dout=dout)
        made = plan_backward(gpu, geometry, inputs, scale, layout, flags, want_dbias, want_dmask)
        plan = plans.remember(key, made)

    results = plan.results
    dq, dk, dv = allocate(*results[0]), allocate(*results[1]), allocate(*results[2])
    dbias = allocate(*results[3]) if want_dbias else None
    dmask = allocate(*results[-1]) if want_dmask else None
    if plan.is_empty:
        for gradient in (dq, dk, dv, dbias, dmask):
            if gradient is not None:
                gradient.zero_()
    else:
        operands = (
            at_q, at_k, at_v,
            0 if mask is None else mask.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            at_out, at_statistics, at_dout,
            dq.data_ptr(), dk.data_ptr(), dv.data_ptr(),
            0 if dbias is None else dbias.data_ptr(),
            0 if dmask is None else dmask.data_ptr(),
        )  # fmt: skip
        plan.launch(stream, allocate, operands)
    if plan.needs_sums:
        return dq, dk, dv, _sum_to(dbias, bias), _sum_to(dmask, mask)
    return dq, dk, dv, dbias, dmask


def _as_stored(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """Copies each lazily negated view, whose memory holds the wrong sign."""
    return (
        q.resolve_neg() if q.is_neg() else q,
        k.resolve_neg() if k.is_neg() else k,
        v.resolve_neg() if v.is_neg() else v,
        bias.resolve_neg() if bias is not None and bias.is_neg() else bias,
        mask.resolve_neg() if mask is not None and mask.is_neg() else mask,
    )


def _is_read_at_speed(tensor: Tensor) -> bool:
    """Whether its layout allows both vector loads and TMA."""
    *steps, last = tensor.stride()
    chunk = 16 // tensor.element_size()
    pairs = zip(tensor.shape, steps, strict=False)
    is_aligned = all(size == 1 or (step > 0 and step % chunk == 0) for size, step in pairs)
    return is_aligned and last == 1 and tensor.data_ptr() % 16 == 0


def _signature(
    ordinal: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    layout: Layout,
    flags: int,
) -> tuple[object, ...]:
    return (
        ordinal, scale, layout, flags,
        q.shape, q.stride(), q.dtype, q.device,
        k.shape, k.stride(), k.dtype, k.device,
        v.shape, v.stride(), v.dtype, v.device,
        None if bias is None else (bias.shape, bias.stride(), bias.dtype, bias.device),
        None if mask is None else (mask.shape, mask.stride(), mask.dtype, mask.device),
    )  # fmt: skip


def _sum_to(gradient: Tensor | None, operand: Tensor | None) -> Tensor | None:
    if gradient is None or operand is None:
        return None
    if gradient.shape != operand.shape:
        gradient = gradient.sum_to_size(operand.shape)
    return gradient if gradient.dtype is operand.dtype else gradient.to(operand.dtype)

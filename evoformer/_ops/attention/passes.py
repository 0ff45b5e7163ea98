"""Runs a pass on the GPU, or hands it to the CPU path. Only the tensors' device decides which.

Small crops are bound by host time, so a call whose shapes have been seen before does only this:
one look-up, one allocation for each result, and one call of the launcher. A core that has slept
between passes has cold caches, so each further function on that path costs a microsecond or two.
"""

import math
from typing import Any

import torch
from torch import Tensor

from evoformer._ops.attention import cpu
from evoformer._ops.attention.abi import AttentionFlag
from evoformer._ops.attention.checks import measure
from evoformer._ops.attention.geometry import Layout
from evoformer._ops.attention.plan import plan_backward, plan_forward
from evoformer._torch import placement, plans
from evoformer.runtime import devices
from evoformer.runtime.abi import Flag

# Plain ints: arithmetic on an enum.IntFlag takes microseconds.
EXACT_MAXIMUM = int(AttentionFlag.EXACT_MAXIMUM)
_ALIGNED = int(Flag.ALIGNED)
_DETERMINISTIC = int(Flag.DETERMINISTIC)

_is_deterministic = torch._C._get_deterministic_algorithms


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    layout: Layout,
    flags: int,
    want_statistics: bool,
    place: placement.Place | None = None,
) -> tuple[Tensor, Tensor | None]:
    if (place := place or placement.locate(q)) is None:
        return cpu.forward(q, k, v, bias, mask, scale, layout, want_statistics)
    ordinal, stream, allocate = place
    if (
        q.is_neg() or k.is_neg() or v.is_neg()
        or (bias is not None and bias.is_neg())
        or (mask is not None and mask.is_neg())
    ):  # fmt: skip
        q, k, v, bias, mask = _resolve_negation(q, k, v, bias, mask)
    at_q, at_k, at_v = q.data_ptr(), k.data_ptr(), v.data_ptr()
    if not (at_q | at_k | at_v) & 15:
        flags |= _ALIGNED
    key = plan_forward, _signature(ordinal, q, k, v, bias, mask, scale, layout, flags)
    plan = plans.cache.get(key)
    if plan is None:
        plan = plans.keep(key, forward_plan(ordinal, q, k, v, bias, mask, scale, layout, flags))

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


def forward_plan(
    ordinal: int,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    layout: Layout,
    flags: int,
) -> plans.CachedPlan:
    """Only the tensors' layouts count."""
    gpu, geometry = devices.device(ordinal), measure(q, k, v, bias, mask, layout)
    inputs = plans.describe(q=q, k=k, v=v, bias=bias, mask=mask)
    return plans.CachedPlan(plan_forward(gpu, geometry, inputs, scale, layout, flags))


def backward(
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
    into: tuple[Tensor, Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """Reads every stride again, since a saved-tensor hook may have changed them.

    `into` can give the memory for dq, dk and dv, each starting at a multiple of 16 bytes.
    """
    if (place := placement.locate(q)) is None:
        found = cpu.backward(dout, q, k, v, bias, mask, scale, layout, want_dbias, want_dmask)
        for destination, source in zip(into or (), found[:3], strict=False):
            destination.copy_(source)
        return found
    ordinal, stream, allocate = place
    if (
        q.is_neg() or k.is_neg() or v.is_neg()
        or (bias is not None and bias.is_neg())
        or (mask is not None and mask.is_neg())
    ):  # fmt: skip
        q, k, v, bias, mask = _resolve_negation(q, k, v, bias, mask)
    at_q, at_k, at_v = q.data_ptr(), k.data_ptr(), v.data_ptr()
    at_out, at_dout, at_statistics = out.data_ptr(), dout.data_ptr(), statistics.data_ptr()
    of_out, of_dout = out.is_contiguous() or out.stride(), dout.is_contiguous() or dout.stride()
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
    of_gradients = into and tuple(map(Tensor.stride, into))
    key = plan_backward, signature, of_out, of_dout, of_gradients, want_dbias, want_dmask
    plan = plans.cache.get(key)
    if plan is None:
        gpu, geometry = devices.device(ordinal), measure(q, k, v, bias, mask, layout)
        inputs = plans.describe(q=q, k=k, v=v, bias=bias, mask=mask, out=out, dout=dout)
        if into:
            inputs |= plans.describe(dq=into[0], dk=into[1], dv=into[2])
        made = plan_backward(gpu, geometry, inputs, scale, layout, flags, want_dbias, want_dmask)
        plan = plans.remember(key, made)

    results = plan.results
    dq, dk, dv = into or (allocate(*results[0]), allocate(*results[1]), allocate(*results[2]))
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


def _resolve_negation(*tensors: Any) -> list[Any]:
    """Copies each lazily negated view, whose memory holds the wrong sign."""
    return [None if tensor is None else tensor.resolve_neg() for tensor in tensors]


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
    """A contiguous tensor's strides follow from its shape, and take four times as long to read."""
    return (
        ordinal, scale, layout, flags,
        q.shape, q.is_contiguous() or q.stride(), q.dtype,
        k.shape, k.is_contiguous() or k.stride(), k.dtype, k.device,
        v.shape, v.is_contiguous() or v.stride(), v.dtype, v.device,
        None if bias is None
        else (bias.shape, bias.is_contiguous() or bias.stride(), bias.dtype, bias.device),
        None if mask is None
        else (mask.shape, mask.is_contiguous() or mask.stride(), mask.dtype, mask.device),
    )  # fmt: skip


def _sum_to(gradient: Tensor | None, operand: Tensor | None) -> Tensor | None:
    if gradient is None or operand is None:
        return None
    if gradient.shape != operand.shape:
        gradient = gradient.sum_to_size(operand.shape)
    return gradient if gradient.dtype is operand.dtype else gradient.to(operand.dtype)

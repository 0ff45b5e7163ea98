"""Runs a pass on the GPU.

Small crops are bound by host time, so a call whose shapes have been seen before does only this:
one look-up, one allocation for each result, and one call of the launcher. A core that has slept
between passes has cold caches, so each further function on that path costs a microsecond or two.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evoformer._ops.geometry import Layout
from evoformer._ops.plans import WORKSPACE_ALIGNMENT, Plan, plan_backward, plan_forward
from evoformer.runtime import devices
from evoformer.runtime.abi import Flag

MAX_PLANS = 1024

# Plain ints: arithmetic on an enum.IntFlag takes microseconds.
ALLOW_TF32 = int(Flag.ALLOW_TF32)
EXACT_MAXIMUM = int(Flag.EXACT_MAXIMUM)
_ALIGNED = int(Flag.ALIGNED)
_DETERMINISTIC = int(Flag.DETERMINISTIC)
_ROUND_UP = WORKSPACE_ALIGNMENT - 1

Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]
# A GPU's ordinal, a stream on it, and what allocates on that stream.
Place = tuple[int, int, Allocator]

# Keyed on all that a plan depends on, which includes alignment but no address.
_plans: dict[tuple[object, ...], Plan] = {}

# torch.cuda.current_stream builds an object, at twenty times the cost. CPU builds lack this one.
_current_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)
_current_ordinal: Any = getattr(torch._C, "_cuda_getDevice", None)
# What compiled graphs allocate with, since torch 2.3: it skips the argument parser and dispatcher.
_allocate_on_current_gpu: Any = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
_is_deterministic = torch._C._get_deterministic_algorithms
# Since torch 2.9. Once a program has set it, reading the older allow_tf32 can raise.
_HAS_FP32_PRECISION = hasattr(torch._C, "_get_fp32_precision_getter")


def locate(tensor: Tensor) -> Place | None:
    """Where the kernels run for this tensor, or None if it takes the PyTorch path."""
    if not tensor.is_cuda:
        return None
    ordinal = tensor.get_device()
    if _allocate_on_current_gpu and ordinal == _current_ordinal():
        return ordinal, _current_stream(ordinal), _allocate_on_current_gpu
    return ordinal, _current_stream(ordinal), allocator(tensor.device)


def allocator(device: torch.device) -> Allocator:
    return lambda shape, steps, dtype: torch.empty_strided(shape, steps, dtype=dtype, device=device)


def precision_flags(q: Tensor) -> int:
    if q.dtype is not torch.float32:
        return 0
    matmul = torch.backends.cuda.matmul
    allowed = matmul.fp32_precision == "tf32" if _HAS_FP32_PRECISION else matmul.allow_tf32
    return ALLOW_TF32 if allowed else 0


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
    key = _signature(ordinal, q, k, v, bias, mask, scale, layout, flags)
    plan = _plans.get(key)
    if plan is None:
        inputs = {"q": q, "k": k, "v": v, "bias": bias, "mask": mask}
        plan = _remember(key, plan_forward(devices.device(ordinal), inputs, scale, layout, flags))

    run, (for_out, for_statistics) = plan.run, plan.results
    out = allocate(*for_out)
    statistics = allocate(*for_statistics) if want_statistics else None
    if run is None:
        if statistics is not None:
            statistics[..., 0], statistics[..., 1] = 0, math.inf
        return out.zero_(), statistics
    # Freed on return, which is safe: torch reuses memory only in the stream's order.
    workspace = allocate(*plan.workspace)
    run(
        stream,
        (workspace.data_ptr() + _ROUND_UP) & ~_ROUND_UP,
        at_q,
        at_k,
        at_v,
        0 if mask is None else mask.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        out.data_ptr(),
        0 if statistics is None else statistics.data_ptr(),
    )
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
    key = (signature, of_out, of_dout, want_dbias, want_dmask)
    plan = _plans.get(key)
    if plan is None:
        gpu = devices.device(ordinal)
        inputs = {"q": q, "k": k, "v": v, "bias": bias, "mask": mask, "out": out, "dout": dout}
        plan = plan_backward(gpu, inputs, scale, layout, flags, want_dbias, want_dmask)
        _remember(key, plan)

    run, results = plan.run, plan.results
    dq, dk, dv = allocate(*results[0]), allocate(*results[1]), allocate(*results[2])
    dbias = allocate(*results[3]) if want_dbias else None
    dmask = allocate(*results[-1]) if want_dmask else None
    if run is None:
        for gradient in (dq, dk, dv, dbias, dmask):
            if gradient is not None:
                gradient.zero_()
    else:
        workspace = allocate(*plan.workspace)
        run(
            stream,
            (workspace.data_ptr() + _ROUND_UP) & ~_ROUND_UP,
            at_q,
            at_k,
            at_v,
            0 if mask is None else mask.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            at_out,
            at_statistics,
            at_dout,
            dq.data_ptr(),
            dk.data_ptr(),
            dv.data_ptr(),
            0 if dbias is None else dbias.data_ptr(),
            0 if dmask is None else dmask.data_ptr(),
        )
        del workspace  # before the sums allocate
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


def _remember(key: tuple[object, ...], plan: Plan) -> Plan:
    # Starting afresh needs no lock and no bookkeeping on a hit, and a plan is cheap to remake.
    if len(_plans) >= MAX_PLANS:
        _plans.clear()
    _plans[key] = plan
    return plan


def _sum_to(gradient: Tensor | None, operand: Tensor | None) -> Tensor | None:
    if gradient is None or operand is None:
        return None
    if gradient.shape != operand.shape:
        gradient = gradient.sum_to_size(operand.shape)
    return gradient if gradient.dtype is operand.dtype else gradient.to(operand.dtype)

"""Attention in plain PyTorch for CPU tensors, one bounded block of logits at a time."""

import contextlib
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from evoformer._ops.attention.checks import measure
from evoformer._ops.attention.geometry import (
    Geometry,
    Layout,
    check_width,
    has_transposed_results,
    result_strides,
)

BLOCK_LOGITS = 2**21
MASKED_LOGIT = -1e9

# Slices of [*, N, H, Lq].
_Block = tuple[slice, ...]


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    layout: Layout,
    want_statistics: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output, and the statistics in the kernels' format."""
    call = _Call(q, k, v, bias, mask, scale, layout)
    out = call.zeros(call.geometry.output(layout), q.dtype)
    statistics = None
    if want_statistics:
        statistics = q.new_zeros(call.geometry.statistics, dtype=torch.float32)
        statistics[..., 1] = math.inf
    with _without_autocast():
        for block in call.blocks():
            weights, maximum, total = call.softmax(block)
            call.by_head(out)[block] = weights @ call.v[block[:-1]].to(call.dtype)
            if statistics is not None:
                pair = torch.cat([maximum * math.log2(math.e), total.log2()], -1)
                statistics[block] = pair
    return out, statistics


def backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    layout: Layout,
    want_dbias: bool,
    want_dmask: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
    """The gradients of q, k, v, the bias and the mask. The weights are computed again."""
    call = _Call(q, k, v, bias, mask, scale, layout)
    dq, dk, dv = (call.zeros(tuple(t.shape), call.dtype) for t in (q, k, v))
    dbias, dmask = (
        t.new_zeros(t.shape, dtype=call.dtype) if wanted and t is not None else None
        for t, wanted in ((bias, want_dbias), (mask, want_dmask))
    )
    with _without_autocast():
        for block in call.blocks():
            heads = block[:-1]
            weights, _, _ = call.softmax(block)
            upstream = call.by_head(dout)[block].to(call.dtype)
            call.by_head(dv)[heads].add_(weights.mT @ upstream)
            dlogits = upstream @ call.v[heads].to(call.dtype).mT
            dlogits.sub_((weights * dlogits).sum(-1, keepdim=True)).mul_(weights)
            if (dropped := call.dropped(block)) is not None:
                dlogits.masked_fill_(dropped, 0)
            for gradient in (dbias, dmask):
                if gradient is not None:
                    part = call.part(gradient, block)
                    part.add_(dlogits.sum_to_size(part.shape))
            dlogits.mul_(call.scale)
            call.by_head(dq)[block] = dlogits @ call.k[heads].to(call.dtype)
            call.by_head(dk)[heads].add_(dlogits.mT @ call.q[block].to(call.dtype))
    return (
        dq.to(q.dtype),
        dk.to(q.dtype),
        dv.to(q.dtype),
        None if dbias is None or bias is None else dbias.to(bias.dtype),
        None if dmask is None or mask is None else dmask.to(mask.dtype),
    )


class _Call:
    """A call's inputs, with q, k and v seen as [*, N, H, L, D]."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        scale: float | None,
        layout: Layout,
    ) -> None:
        self.geometry: Geometry = measure(q, k, v, bias, mask, layout)
        check_width(self.geometry)
        self.layout = layout
        self.transposed = has_transposed_results(q.stride(), layout)
        self.scale = self.geometry.scale(scale)
        self.dtype = torch.promote_types(q.dtype, torch.float32)
        self.q, self.k, self.v = map(self.by_head, (q, k, v))
        self.bias, self.mask = bias, mask

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        strides = result_strides(shape, self.transposed)
        return self.q.new_empty_strided(shape, strides, dtype=dtype).zero_()

    def by_head(self, tensor: Tensor) -> Tensor:
        return self._with_all_axes(tensor.transpose(-3, -2) if self.layout == "tokens" else tensor)

    def part(self, tensor: Tensor, block: _Block) -> Tensor:
        """What a block sees of a tensor that broadcasts to the logits."""
        tensor = self._with_all_axes(tensor)
        pairs = zip(tensor.shape[:-1], block, strict=True)
        return tensor[tuple(slice(None) if size == 1 else span for size, span in pairs)]

    def blocks(self) -> Iterator[_Block]:
        *sizes, keys = self.geometry.logits
        if 0 in self.geometry.logits or self.q.is_meta:
            return iter(())
        room = max(BLOCK_LOGITS // keys, 1)
        spans: list[list[slice]] = []
        for size in reversed(sizes):
            step = min(size, room)
            spans.insert(0, [slice(start, start + step) for start in range(0, size, step)])
            room //= step
        return itertools.product(*spans)

    def dropped(self, block: _Block) -> Tensor | None:
        """Where a bool mask or a row's length replaces the logit."""
        if self.mask is None or self.mask.is_floating_point():
            return None
        mask = self.part(self.mask, block)
        if mask.dtype == torch.bool:
            return ~mask
        return torch.arange(self.geometry.keys, device=mask.device) >= mask

    def softmax(self, block: _Block) -> tuple[Tensor, Tensor, Tensor]:
        """The weights, and the maximum and the sum that made them."""
        logits = self.q[block].to(self.dtype) @ self.k[block[:-1]].to(self.dtype).mT
        logits.mul_(self.scale)
        for addend in (self.mask, self.bias):
            if addend is not None and addend.is_floating_point():
                logits.add_(_narrow(self.part(addend, block), self.dtype))
        if (dropped := self.dropped(block)) is not None:
            logits.masked_fill_(dropped, MASKED_LOGIT)
        if self.mask is not None and self.mask.dtype == torch.int32:
            logits.masked_fill_(self.part(self.mask, block) <= 0, -math.inf)
        maximum = logits.amax(-1, keepdim=True)
        # A query with no key to attend to gets weights of 0, not NaN.
        is_empty = maximum == -math.inf
        weights = logits.sub_(maximum.masked_fill_(is_empty, 0)).exp_()
        total = weights.sum(-1, keepdim=True).masked_fill_(is_empty, math.inf)
        return weights.div_(total), maximum, total

    def _with_all_axes(self, tensor: Tensor) -> Tensor:
        return tensor[(None,) * (len(self.geometry.logits) - tensor.dim())]


def _narrow(addend: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts as the kernels do: a finite float64 stays finite."""
    if addend.dtype == torch.float64:
        limit = torch.finfo(dtype).max
        addend = addend.where(addend.isinf(), addend.clamp(-limit, limit))
    return addend.to(dtype)


def _without_autocast() -> contextlib.AbstractContextManager[object]:
    return torch.autocast("cpu", enabled=False)

"""Attention's passes, one bounded block of logits at a time."""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from evoformer._ops.attention.abi import Problem
from evoformer._ops.attention.geometry import MASKED_LOGIT
from evoformer._torch.precision import wide
from evoformer.runtime.abi import Flag

BLOCK_LOGITS = 2**21

# Slices of [*, N, H, Lq].
_Block = tuple[slice, ...]


def run(problem: Problem, **operands: Tensor) -> None:
    """Each operand is [*, N, H, L, ...], or broadcasts to that."""
    (backward if problem.flags & Flag.BACKWARD else forward)(
        _Call(problem.scale, operands), operands
    )


def forward(call: "_Call", at: dict[str, Tensor]) -> None:
    for block in call.blocks():
        weights, maximum, total = call.softmax(block)
        at["out"][block] = weights @ call.v[block[:-1]].to(call.dtype)
        if "statistics" in at:
            at["statistics"][block] = torch.cat([maximum * math.log2(math.e), total.log2()], -1)


def backward(call: "_Call", at: dict[str, Tensor]) -> None:
    """The weights are computed again."""
    sums = {
        name: at[name].zero_()
        if at[name].dtype is call.dtype
        else torch.zeros_like(at[name], dtype=call.dtype)
        for name in ("dk", "dv", "dbias", "dmask")
        if name in at
    }
    for block in call.blocks():
        heads = block[:-1]
        weights, _, _ = call.softmax(block)
        upstream = at["dout"][block].to(call.dtype)
        sums["dv"][heads].add_(weights.mT @ upstream)
        dlogits = upstream @ call.v[heads].to(call.dtype).mT
        dlogits.sub_((weights * dlogits).sum(-1, keepdim=True)).mul_(weights)
        if (dropped := call.dropped(block)) is not None:
            dlogits.masked_fill_(dropped, 0)
        for name in sums.keys() & {"dbias", "dmask"}:
            part = call.part(sums[name], block)
            part.add_(dlogits.sum_to_size(part.shape))
        dlogits.mul_(call.scale)
        at["dq"][block] = dlogits @ call.k[heads].to(call.dtype)
        sums["dk"][heads].add_(dlogits.mT @ call.q[block].to(call.dtype))
    for name, total in sums.items():
        at[name].copy_(total)


class _Call:
    def __init__(self, scale: float, at: dict[str, Tensor]) -> None:
        self.q, self.k, self.v = at["q"], at["k"], at["v"]
        self.bias, self.mask = at.get("bias"), at.get("mask")
        self.scale, self.keys, self.dtype = scale, self.k.shape[-2], wide(self.q.dtype)

    def part(self, tensor: Tensor, block: _Block) -> Tensor:
        """What a block sees of a tensor that broadcasts to the logits."""
        pairs = zip(tensor.shape[:-1], block, strict=True)
        return tensor[tuple(slice(None) if size == 1 else span for size, span in pairs)]

    def blocks(self) -> Iterator[_Block]:
        room = max(BLOCK_LOGITS // self.keys, 1)
        spans: list[list[slice]] = []
        for size in reversed(self.q.shape[:-1]):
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
        return torch.arange(self.keys, device=mask.device) >= mask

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


def _narrow(addend: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts as the kernels do: a finite float64 stays finite."""
    if addend.dtype == torch.float64:
        limit = torch.finfo(dtype).max
        addend = addend.where(addend.isinf(), addend.clamp(-limit, limit))
    return addend.to(dtype)

"""DeepSpeed's autograd class, and the raw entry points that its builder loads.

The raw ones write into the caller's tensors. bias1 is the mask and bias2 the pair bias, and an
empty tensor stands for one that is absent.
"""

import math

import torch
from torch import Tensor

from evoformer._ops.attention import OP
from evoformer._ops.passes import PREDICTING, SAVING
from evoformer._torch import precision, programs
from evoformer._torch.functions.attention import DS4Sci_EvoformerAttention, measure


class EvoformerFusedAttention:
    """Callers use only `apply`, and our op brings its own gradient."""

    @staticmethod
    def apply(
        q: Tensor, k: Tensor, v: Tensor, bias1: Tensor | None = None, bias2: Tensor | None = None
    ) -> Tensor:
        return DS4Sci_EvoformerAttention(q, k, v, [_given(bias1), _given(bias2)])


@torch.no_grad()
def attention(
    q: Tensor, k: Tensor, v: Tensor, bias1: Tensor, bias2: Tensor, o: Tensor, lse: Tensor
) -> None:
    """Fills o and, unless it is empty, lse: float32 [B * N, H, L rounded up to 32]."""
    mask, bias = _addends(bias1, bias2)
    batch, rows, heads, queries, _, _ = measure(q, k, v, bias, mask)
    _check_shape("o", o, q.shape)
    wants_lse = lse.numel() > 0
    if wants_lse:
        _check_shape("lse", lse, (math.prod(batch) * rows, heads, -(-queries // 32) * 32))
    out, statistics = programs.run(
        OP, SAVING if wants_lse else PREDICTING, (q, k, v, bias, mask), (), precision.allows_tf32(),
        "DS4Sci_EvoformerAttention",
    )  # fmt: skip
    o.copy_(out)
    if statistics is not None:
        # As in DeepSpeed, +inf marks a query that has no weights.
        lse[..., queries:] = math.inf
        lse[..., :queries] = statistics.sum(-1).view(-1, heads, queries) * math.log(2)


@torch.no_grad()
def attention_bwd(
    go: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    o: Tensor,
    lse: Tensor,
    delta: Tensor,
    bias1: Tensor,
    bias2: Tensor,
    gq: Tensor,
    gk: Tensor,
    gv: Tensor,
    gb1: Tensor,
    gb2: Tensor,
) -> None:
    """Fills gq, gk and gv, and adds to those of gb1 and gb2 that are not empty.

    Floats near -1e9 are 64 apart, so a padded row's lse has lost its log(L) and would give each
    key a weight of 1. The forward pass is run again for statistics that hold both terms. That
    leaves o, lse and the scratch tensor delta unused.
    """
    mask, bias = _addends(bias1, bias2)
    for name, tensor, like in (("go", go, q), ("gq", gq, q), ("gk", gk, k), ("gv", gv, v)):
        _check_shape(name, tensor, like.shape)
    mask, bias = _widen_for("gb1", gb1, mask), _widen_for("gb2", gb2, bias)
    inputs, tf32 = (q, k, v, bias, mask), precision.allows_tf32()
    saved = programs.run(OP, SAVING, inputs, (), tf32)
    wanted = True, True, True, gb2.numel() > 0, gb1.numel() > 0
    dq, dk, dv, dbias, dmask = programs.run(OP, wanted, (go.to(q), *inputs, *saved), (), tf32)
    for result, gradient in ((gq, dq), (gk, dk), (gv, dv)):
        result.copy_(gradient)
    for total, term in ((gb1, dmask), (gb2, dbias)):
        if term is not None:
            total.add_(term)


def _given(addend: Tensor | None) -> Tensor | None:
    return None if isinstance(addend, Tensor) and addend.numel() == 0 else addend


def _addends(bias1: Tensor, bias2: Tensor) -> tuple[Tensor | None, Tensor | None]:
    mask = _given(bias1)
    if mask is not None and not mask.is_floating_point():
        raise TypeError(f"bias1 is {mask.dtype}, but it is added to the logits. Cast it to float.")
    return mask, _given(bias2)


def _widen_for(name: str, total: Tensor, addend: Tensor | None) -> Tensor | None:
    """A gradient takes its input's dtype, and should not be rounded on its way to float32."""
    if total.numel() == 0:
        return addend
    if addend is None:
        raise ValueError(f"{name} asks for the gradient of an absent bias. Pass an empty tensor.")
    _check_shape(name, total, addend.shape)
    return addend.to(torch.promote_types(addend.dtype, total.dtype))


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}. Allocate it as {list(shape)}.")

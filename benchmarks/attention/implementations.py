"""Each implementation, given the same values in the layout that it prefers.

The leaves are q, k, v and the pair bias, and `restore` gives [1, N, L, H, D].
"""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from benchmarks.attention.cases import Inputs
from benchmarks.op import Contender

_FLEX_TOKENS, _FLEX_NARROWEST = 128, 16


def _peer(module: str, name: str) -> Callable[..., Tensor]:
    op: Callable[..., Tensor] = getattr(importlib.import_module(module), name)
    return op


def _operands(x: Inputs, arrange: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
    """q, k, v and dout."""
    q, k, v = (_leaf(arrange(t).contiguous()) for t in (x.q, x.k, x.v))
    dout = arrange(x.dout)
    return q, k, v, dout.contiguous() if any(dout.stride()) else dout


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _swap(tensor: Tensor) -> Tensor:
    return tensor.transpose(-3, -2)


def _evoformer(x: Inputs) -> Contender:
    from evoformer import attention

    q, k, v, dout = _operands(x, _same)
    bias, mask = _leaf(x.bias), x.keep if x.prefers_bool else x.additive
    return Contender(lambda: attention(q, k, v, bias, mask), (q, k, v, bias), dout, _same)


def _deepspeed(x: Inputs) -> Contender:
    op = _peer("deepspeed.ops.deepspeed4science", "DS4Sci_EvoformerAttention")
    q, k, v, dout = _operands(x, _same)
    bias = _leaf(x.bias)
    return Contender(lambda: op(q, k, v, [x.additive, bias]), (q, k, v, bias), dout, _same)


def _cuequivariance(x: Inputs) -> Contender:
    op = _peer("cuequivariance_torch", "triangle_attention")
    q, k, v, dout = _operands(x, _swap)
    bias = _leaf(x.bias.float())
    return Contender(lambda: op(q, k, v, bias, x.keep), (q, k, v, bias), dout, _swap)


def _trifast(x: Inputs) -> Contender:
    op = _peer("trifast", "triangle_attention")
    if x.q.shape[1] != x.q.shape[2]:
        raise ValueError("trifast takes only N = L")
    q, k, v, dout = _operands(x, lambda t: t.movedim(3, 1))
    bias, is_masked = _leaf(x.bias.squeeze(1)), ~x.keep.flatten(2)
    return Contender(
        lambda: op(q, k, v, bias, is_masked), (q, k, v, bias), dout, lambda t: t.movedim(1, 3)
    )


def _sdpa(x: Inputs) -> Contender:
    q, k, v, dout = _operands(x, lambda t: _swap(t[0]))
    bias, mask = _leaf(x.bias[0]), x.additive[0]

    def forward() -> Tensor:
        # It takes one bias, so the sum is part of its cost.
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask + bias)

    return Contender(forward, (q, k, v, bias), dout, lambda t: _swap(t)[None])


def _flex(x: Inputs) -> Contender:
    """At its defaults it is slow on ragged lengths, and fails on narrow and on wide heads."""
    from torch.nn.attention.flex_attention import flex_attention

    length, width = x.q.shape[2], x.q.shape[4]
    extra_tokens, extra_channels = -length % _FLEX_TOKENS, max(_FLEX_NARROWEST - width, 0)
    q, k, v, dout = _operands(x, lambda t: pad(_swap(t[0]), (0, extra_channels, 0, extra_tokens)))
    bias = _leaf(pad(x.bias[0, 0], (0, extra_tokens) * 2))
    mask = pad(x.additive[0].flatten(1), (0, extra_tokens), value=-torch.inf)
    # The tiles of the bias need shared memory too.
    options = {"fwd_BLOCK_M": 128, "fwd_BLOCK_N": 64} if width * q.element_size() >= 128 else None

    def score(logit: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return logit + bias[head, query, key] + mask[row, key]

    # Past its limit of recompilations, torch would run it unfused.
    torch.compiler.reset()
    fused = torch.compile(flex_attention, dynamic=False)
    return Contender(
        lambda: fused(q, k, v, score_mod=score, scale=width**-0.5, kernel_options=options),
        (q, k, v, bias),
        dout,
        lambda t: _swap(t[..., :length, :width])[None],
    )


# The module that each one needs, and how to set it up.
IMPLEMENTATIONS: dict[str, tuple[str, Callable[[Inputs], Contender]]] = {
    "evoformer": ("evoformer", _evoformer),
    "flex": ("torch.nn.attention.flex_attention", _flex),
    "sdpa": ("torch", _sdpa),
    "cuequivariance": ("cuequivariance_torch", _cuequivariance),
    "trifast": ("trifast", _trifast),
    "deepspeed": ("deepspeed", _deepspeed),
}

"""The custom ops that torch.compile, torch.export and other tracers record. Needs torch 2.4.

Their results are always contiguous, so fake and real strides agree whatever a compiler does to
the inputs.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from evoformer import _usage
from evoformer._ops.attention import passes
from evoformer._ops.attention.checks import measure
from evoformer._ops.attention.geometry import Layout, has_transposed_results
from evoformer._torch import autograd, precision

# Spelt out: saved programs depend on them, and torch before 2.7 cannot infer `list[Tensor]`.
_FORWARD_SCHEMA = (
    "(Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask, float? scale, bool heads_first, "
    "bool exact_maximum) -> (Tensor, Tensor)"
)
_BACKWARD_SCHEMA = (
    "(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask, Tensor out, "
    "Tensor statistics, float? scale, bool heads_first, bool want_dbias, bool want_dmask) "
    "-> Tensor[]"
)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    layout: Layout,
    exact_maximum: bool,
) -> tuple[Tensor, Tensor]:
    """The output, with the strides that it has in eager mode, and the statistics."""
    # Checked here, so that an error describes the caller's tensors and not views of them.
    measure(q, k, v, bias, mask, layout)
    transposed = has_transposed_results(q.stride(), layout)
    if transposed:
        q, k, v = [(t if t.dim() > 4 else t[None]).transpose(-3, -2) for t in (q, k, v)]
    heads_first = layout != "tokens" and not transposed
    out, statistics = torch.ops.evoformer.attention(
        q, k, v, bias, mask, scale, heads_first, exact_maximum
    )
    return out.transpose(-3, -2) if transposed else out, statistics


def _layout(heads_first: bool) -> Layout:
    return "heads" if heads_first else "tokens"


@torch.library.custom_op("evoformer::attention", mutates_args=(), schema=_FORWARD_SCHEMA)
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    heads_first: bool,
    exact_maximum: bool,
) -> tuple[Tensor, Tensor]:
    _usage.calls["attention"] += 1  # a graph does not record which function was called
    flags = precision.flags(q.dtype) | (passes.EXACT_MAXIMUM if exact_maximum else 0)
    out, statistics = passes.forward(q, k, v, bias, mask, scale, _layout(heads_first), flags, True)
    assert statistics is not None
    return out, statistics


@_attention.register_fake
def _fake_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    heads_first: bool,
    exact_maximum: bool,
) -> tuple[Tensor, Tensor]:
    geometry = measure(q, k, v, bias, mask, _layout(heads_first))
    out = q.new_empty(geometry.output(_layout(heads_first)))
    return out, q.new_empty(geometry.statistics, dtype=torch.float32)


@torch.library.custom_op("evoformer::attention_backward", mutates_args=(), schema=_BACKWARD_SCHEMA)
def _attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    out: Tensor,
    statistics: Tensor,
    scale: float | None,
    heads_first: bool,
    want_dbias: bool,
    want_dmask: bool,
) -> list[Tensor]:
    """dq, dk and dv, then those of dbias and dmask that are wanted."""
    gradients = passes.backward(
        dout, q, k, v, bias, mask, out, statistics, scale, _layout(heads_first),
        precision.flags(q.dtype), want_dbias, want_dmask,
    )  # fmt: skip
    return [gradient for gradient in gradients if gradient is not None]


@_attention_backward.register_fake
def _fake_attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    out: Tensor,
    statistics: Tensor,
    scale: float | None,
    heads_first: bool,
    want_dbias: bool,
    want_dmask: bool,
) -> list[Tensor]:
    operands = (q, k, v, bias if want_dbias else None, mask if want_dmask else None)
    return [operand.new_empty(operand.shape) for operand in operands if operand is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output)
    ctx.options = inputs[5:7]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, dout: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    want_dbias, want_dmask = ctx.needs_input_grad[3:5]
    dq, dk, dv, *others = torch.ops.evoformer.attention_backward(
        dout, *ctx.saved_tensors, *ctx.options, want_dbias, want_dmask
    )
    dbias = others[0] if want_dbias else None
    dmask = others[-1] if want_dmask else None
    return dq, dk, dv, dbias, dmask, None, None, None


_attention.register_autograd(_differentiate, setup_context=_save)
_attention_backward.register_autograd(partial(autograd.refuse_second_derivative, "attention"))

"""Attention's gradient in eager mode."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from evoformer._ops.attention import passes
from evoformer._ops.attention.geometry import Layout
from evoformer._torch import autograd

_is_grad_enabled = torch.is_grad_enabled
_final_backward = partial(autograd.FinalGradient.apply, "attention", passes.backward)


class EvoformerAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        options: tuple[float | None, Layout, int],
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Returns the statistics too when their maximum is to be exact."""
        scale, layout, flags = ctx.options = options
        out, statistics = passes.forward(q, k, v, bias, mask, scale, layout, flags, True)
        assert statistics is not None
        ctx.save_for_backward(q, k, v, bias, mask, out, statistics)
        if flags & passes.EXACT_MAXIMUM:
            ctx.mark_non_differentiable(statistics)
            return out, statistics
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        run = _final_backward if _is_grad_enabled() else passes.backward
        q, k, v, bias, mask, out, statistics = ctx.saved_tensors
        scale, layout, flags = ctx.options
        wanted = ctx.needs_input_grad
        dq, dk, dv, dbias, dmask = run(
            dout, q, k, v, bias, mask, out, statistics, scale, layout, flags, wanted[3], wanted[4]
        )
        return dq, dk, dv, dbias, dmask, None


attend = autograd.quick_apply(EvoformerAttention)

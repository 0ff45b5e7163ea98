"""Autograd in eager mode, where a Function costs a third of a custom op's host time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evoformer._ops import kernels, passes
from evoformer._ops.geometry import Layout

_is_grad_enabled = torch.is_grad_enabled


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
        if flags & kernels.EXACT_MAXIMUM:
            ctx.mark_non_differentiable(statistics)
            return out, statistics
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        run = _Gradient.apply if _is_grad_enabled() else passes.backward
        q, k, v, bias, mask, out, statistics = ctx.saved_tensors
        scale, layout, flags = ctx.options
        wanted = ctx.needs_input_grad
        dq, dk, dv, dbias, dmask = run(
            dout, q, k, v, bias, mask, out, statistics, scale, layout, flags, wanted[3], wanted[4]
        )
        return dq, dk, dv, dbias, dmask, None


class _Gradient(torch.autograd.Function):
    """The backward pass under create_graph.

    torch's once_differentiable gives a second derivative of zero, silently, when dout is constant.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> passes.Gradients:
        return passes.backward(*arguments)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        passes.refuse_second_derivative()


# Skips Function.apply's Python wrapper, which serves only torch.func; dispatch refuses that.
attend: Callable[..., Any] = super(torch.autograd.Function, EvoformerAttention).apply
# Likewise the node's wrapper, which only chooses between `backward` and `vjp`.
EvoformerAttention._backward_cls.apply = EvoformerAttention.backward  # type: ignore[attr-defined]

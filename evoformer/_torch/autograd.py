"""Autograd in eager mode, for ops that have a first derivative alone."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its Python wrappers. routing.choose refuses what they serve."""
    # The node's wrapper only chooses between `backward` and `vjp`.
    function._backward_cls.apply = function.backward  # type: ignore[attr-defined]
    # Function.apply's serves only torch.func.
    base: Any = super(torch.autograd.Function, function)
    apply: Callable[..., Any] = base.apply
    return apply


class FinalGradient(torch.autograd.Function):
    """Runs a backward pass under create_graph: `apply(op, backward, *arguments)`.

    torch's once_differentiable gives a second derivative of zero, silently, when dout is constant.
    """

    @staticmethod
    def forward(ctx: Any, op: str, backward: Callable[..., Any], *arguments: Any) -> Any:
        ctx.op = op
        return backward(*arguments)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        refuse_second_derivative(ctx.op)


def refuse_second_derivative(op: str, *_: object) -> NoReturn:
    raise NotImplementedError(
        f"evoformer {op} has no second derivative. Detach its gradients, or write this "
        "layer in plain PyTorch where the loss depends on them."
    )

"""Autograd in eager mode, for ops that have a first derivative alone."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from evoformer._ops import passes
from evoformer._ops.op import Op
from evoformer._ops.registry import ops
from evoformer._torch import precision, programs

_is_grad_enabled = torch.is_grad_enabled


def refuse_second_derivative(function: str, *_: object) -> NoReturn:
    raise NotImplementedError(
        f"evoformer {function} has no second derivative. Detach its gradients, or write this "
        "layer in plain PyTorch where the loss depends on them."
    )


class _FinalGradient(torch.autograd.Function):
    """Runs a backward pass under create_graph.

    torch's once_differentiable gives a second derivative of zero, silently, when dout is constant.
    """

    @staticmethod
    def forward(ctx: Any, op: Op, which: Any, settings: Any, *tensors: Any) -> Any:
        ctx.function = op.function
        return tuple(programs.run(op, which, tensors, *settings))

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        refuse_second_derivative(ctx.function)


def _with_gradient(op: Op) -> Callable[..., Any]:
    """Takes the options, the function to count and the number of outputs; and then the inputs."""
    names = passes.result_names(op, passes.KEEPING)
    saved = [names.index(name) for name in (*op.saved, *op.kept)]

    def forward(ctx: Any, call: tuple[Any, str, int], *tensors: Any) -> tuple[Tensor, ...]:
        options, counted, outputs = call
        # The backward pass must find again the very values that the forward pass had.
        ctx.settings = settings = options, precision.allows_tf32()
        results = programs.run(op, passes.KEEPING, tensors, *settings, counted)
        ctx.save_for_backward(*tensors, *[results[index] for index in saved])
        if outputs > 1:
            ctx.mark_non_differentiable(*results[1:outputs])
        return tuple(results[:outputs])

    def backward(ctx: Any, dout: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        tensors, needs = (dout, *ctx.saved_tensors), ctx.needs_input_grad[1:]
        if _is_grad_enabled():
            final: Any = _FinalGradient.apply
            return None, *final(op, needs, ctx.settings, *tensors)
        return None, *programs.run(op, needs, tensors, *ctx.settings)

    name = "Evoformer" + op.name.title().replace("_", "")
    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), members)
    # Without their Python wrappers: the node's only chooses between `backward` and `vjp`, and
    # Function.apply's serves only torch.func, which routing.choose refuses.
    function._backward_cls.apply = backward
    base: Any = super(torch.autograd.Function, function)
    apply: Callable[..., Any] = base.apply
    return apply


APPLY = {op: _with_gradient(op) for op in ops()}

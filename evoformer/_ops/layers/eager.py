"""The layers' gradients in eager mode."""

from typing import Any

import torch
from torch import Tensor

from evoformer._ops.layers import passes
from evoformer._ops.layers.layer import Layer, Options
from evoformer._torch import autograd


class EvoformerLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        layer: Layer,
        options: Options,
        x: Tensor,
        mask: Tensor | None,
        *weights: Tensor | None,
    ) -> Tensor:
        out, saved = passes.forward(layer, x, mask, layer.named(weights), options, True)
        ctx.layer, ctx.options = layer, options
        ctx.save_for_backward(x, mask, *weights, *saved)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        tensors, is_learning = ctx.saved_tensors, any(ctx.needs_input_grad[4:])
        arguments = ctx.layer, ctx.options, is_learning, dout, *tensors
        if torch.is_grad_enabled():
            gradients = autograd.FinalGradient.apply(ctx.layer.name, passes.backward, *arguments)
        else:
            gradients = passes.backward(*arguments)
        return None, None, *passes.spread(ctx.layer, tensors, gradients)


apply = autograd.quick_apply(EvoformerLayer)

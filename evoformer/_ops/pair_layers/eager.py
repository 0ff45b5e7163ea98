"""The layers' gradients in eager mode."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from evoformer._ops.pair_layers import passes
from evoformer._ops.pair_layers.layer import Layer, Options
from evoformer._ops.pair_layers.signatures import Signature
from evoformer._torch import autograd


class EvoformerLayer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, layer: Layer, options: Options, signature: Signature | None, *tensors: Any
    ) -> Tensor:
        out, saved = passes.forward(layer, layer.inputs(tensors), options, signature, True)
        ctx.layer, ctx.options = layer, options
        ctx.save_for_backward(*tensors, *saved)
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        tensors, is_learning = ctx.saved_tensors, any(ctx.needs_input_grad[4:])
        run: Any = passes.backward
        if torch.is_grad_enabled():
            run = partial(autograd.FinalGradient.apply, ctx.layer.name, run)
        gradients = run(ctx.layer, ctx.options, is_learning, dout, *tensors)
        return None, None, None, *passes.spread(ctx.layer.inputs(tensors), gradients)


apply = autograd.quick_apply(EvoformerLayer)

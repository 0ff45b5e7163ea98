"""The custom ops that torch.compile, torch.export and other tracers record. Needs torch 2.4.

Each layer has two. Saved programs depend on their schemas, and so on the order of Layer.axes:

    NAME(x, mask, update_mask, *weights, *options, saving=True) -> (out, *saved)
    NAME_backward(dout, x, mask, update_mask, *weights, *saved, *options, learning)
        -> [dx, *dweights]

Unless it is saving, the forward op is a prediction, and its saved tensors are empty.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from evoformer._ops.pair_layers import checks, passes, signatures
from evoformer._ops.pair_layers.layer import Layer, Options
from evoformer._ops.pair_layers.layer_norm import LAYER_NORM
from evoformer._ops.pair_layers.multiplication import MULTIPLICATION
from evoformer._ops.pair_layers.self_attention import SELF_ATTENTION
from evoformer._ops.pair_layers.transition import TRANSITION
from evoformer._torch import autograd

_OPTIONS = "ScalarType dtype, float eps, bool transposed, bool residual, bool bias_transposed"
_OPTION_COUNT = len(Options._fields)


def apply(layer: Layer, tensors: Sequence[Tensor | None], options: Options) -> Tensor:
    is_saving = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)
    results = getattr(torch.ops.evoformer, layer.name)(*tensors, *options, is_saving)
    out: Tensor = results[0] if layer.saved_count else results
    return out


def _pack(out: Tensor, saved: Sequence[Tensor]) -> Tensor | tuple[Tensor, ...]:
    return (out, *saved) if saved else out


def _register(layer: Layer) -> None:
    inputs = "Tensor x, " + ", ".join(f"Tensor? {n}" for n in ("mask", "update_mask", *layer.axes))
    saved = "".join(f"Tensor saved{index}, " for index in range(layer.saved_count))
    results = "Tensor" + ", Tensor" * layer.saved_count
    name = f"evoformer::{layer.name}"

    schema = f"({inputs}, {_OPTIONS}, bool saving=True) -> ({results})"
    count = 3 + len(layer.axes)

    def split(arguments: Sequence[Any]) -> tuple[Sequence[Any], Options, bool]:
        """torch leaves out a last argument that has its default."""
        end = count + _OPTION_COUNT
        return arguments[:count], Options(*arguments[count:end]), all(arguments[end:])

    def unsaved(out: Tensor) -> list[Tensor]:
        return [out.new_empty(0) for _ in range(layer.saved_count)]

    @torch.library.custom_op(name, mutates_args=(), schema=schema)
    def forward(*arguments: Any) -> Any:
        tensors, options, is_saving = split(arguments)
        inputs, signature = layer.inputs(tensors), signatures.find(layer.name, tensors)
        if not signature.is_checked:
            signature.is_checked = not checks.past_limits(inputs.x, checks.measure(layer, inputs))
        out, saved = passes.forward(layer, inputs, options, signature, is_saving)
        # Some kernels would save more, but a traced program must run on any.
        return _pack(out, saved[: layer.saved_count] if is_saving else unsaved(out))

    @forward.register_fake
    def _(*arguments: Any) -> Any:
        tensors, options, is_saving = split(arguments)
        out, saved = passes.empty_results(layer, layer.inputs(tensors), options)
        return _pack(out, saved if is_saving else unsaved(out))

    schema = f"(Tensor dout, {inputs}, {saved}{_OPTIONS}, bool learning) -> Tensor[]"

    @torch.library.custom_op(f"{name}_backward", mutates_args=(), schema=schema)
    def backward(*arguments: Any) -> Any:
        tensors, options = arguments[: -_OPTION_COUNT - 1], arguments[-_OPTION_COUNT - 1 : -1]
        return list(passes.backward(layer, Options(*options), arguments[-1], *tensors))

    @backward.register_fake
    def _(dout: Tensor, *arguments: Any) -> Any:
        inputs = layer.inputs(arguments)
        learned = passes.learned_weights(inputs, arguments[-1]).values()
        return [tensor.new_empty(tensor.shape) for tensor in (inputs.x, *learned)]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        saved = output[1:] if layer.saved_count else ()
        tensors, ctx.options, ctx.has_saved = split(inputs)
        ctx.save_for_backward(*tensors, *saved)
        ctx.mark_non_differentiable(*saved)
        ctx.set_materialize_grads(False)  # or each saved tensor would get a gradient of zeros

    def differentiate(ctx: Any, dout: Tensor, *_: None) -> tuple[Tensor | None, ...]:
        tensors, is_learning = ctx.saved_tensors, any(ctx.needs_input_grad[1:])
        if layer.saved_count and not ctx.has_saved:  # it was traced as a prediction
            tensors = *tensors[:count], *forward(*tensors[:count], *ctx.options)[1:]
        gradients = backward(dout, *tensors, *ctx.options, is_learning)
        return *passes.spread(layer.inputs(tensors), gradients), *[None] * (
            len(ctx.needs_input_grad) - count
        )

    forward.register_autograd(differentiate, setup_context=save)
    backward.register_autograd(partial(autograd.refuse_second_derivative, layer.name))


for _layer in MULTIPLICATION, SELF_ATTENTION, TRANSITION, LAYER_NORM:
    _register(_layer)

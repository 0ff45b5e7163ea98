"""Checks a layer's call, and takes the cheapest route that is right for it."""

from collections.abc import Sequence

from torch import Tensor

from evoformer._ops.pair_layers import checks, eager, passes, signatures
from evoformer._ops.pair_layers.layer import Layer, Options
from evoformer._torch import precision, routing

if routing.HAS_CUSTOM_OPS:
    from evoformer._ops.pair_layers import traced


def apply(
    layer: Layer,
    x: Tensor,
    mask: Tensor | None,
    weights: Sequence[Tensor | None],
    eps: float,
    *,
    residual: bool = False,
    inplace: bool = False,
    update_mask: Tensor | None = None,
    is_transposed: bool = False,
    is_bias_transposed: bool = False,
    is_unlimited: bool = False,
    must_be_lean: bool = True,
) -> Tensor:
    """`weights` are in the order of layer.axes.

    An unlimited call that the kernels cannot take runs in plain PyTorch, on any device. A call in
    place that need not be lean takes the faster way, unless x is very large.
    """
    tensors = x, _detached(mask), _detached(update_mask), *weights
    inputs = layer.inputs(tensors)
    route = routing.choose(layer.name, *tensors)
    signature = None if route == routing.TRACED else signatures.find(layer.name, tensors)
    if signature is None or not signature.is_checked:
        refusal = checks.past_limits(x, checks.measure(layer, inputs))
        if refusal is not None and not is_unlimited:
            raise refusal
        if signature is not None:
            signature.is_checked = refusal is None
    if inplace:
        checks.check_overwritable(x, inputs.weights)
    dtype, is_residual = precision.product_dtype(x), bool(residual or inplace)
    options = Options(dtype, checks.as_eps(eps), is_transposed, is_residual, is_bias_transposed)

    if route == routing.TRACED and routing.has_dtensor(layer.name, *tensors):
        from evoformer._ops.pair_layers import sharded

        whole: Tensor = sharded.apply(layer, inputs, options, inplace)
        return whole
    if route == routing.TRACED:
        out = traced.apply(layer, tensors, options)
        return x.copy_(out) if inplace else out
    if route == routing.AUTOGRAD:
        result: Tensor = eager.apply(layer, options, signature, *tensors)
        return result
    if inplace:
        checks.check_no_overlap(x)
        passes.forward_in_place(layer, inputs, options, signature, must_be_lean)
        return x
    return passes.forward(layer, inputs, options, signature, False)[0]


def _detached(mask: Tensor | None) -> Tensor | None:
    return mask.detach() if isinstance(mask, Tensor) and mask.requires_grad else mask

"""Checks a layer's call, and takes the cheapest route that is right for it."""

from collections.abc import Sequence

from torch import Tensor

from evoformer._ops.layers import checks, eager, passes
from evoformer._ops.layers.layer import Layer, Options
from evoformer._torch import precision, routing

if routing.HAS_CUSTOM_OPS:
    from evoformer._ops.layers import traced


def apply(
    layer: Layer,
    x: Tensor,
    mask: Tensor | None,
    parameters: Sequence[Tensor | None],
    eps: float,
    is_transposed: bool = False,
    residual: bool = False,
    inplace: bool = False,
    is_unlimited: bool = False,
) -> Tensor:
    """`parameters` are in the order of layer.axes.

    An unlimited call that the kernels cannot take runs in plain PyTorch, on any device.
    """
    weights = layer.named(parameters)
    sizes = checks.measure(layer, x, mask, weights)
    if not is_unlimited and (refusal := checks.past_limits(x, sizes)) is not None:
        raise refusal
    options = Options(
        precision.product_dtype(x), checks.as_eps(eps), is_transposed, bool(residual or inplace)
    )
    if mask is not None and mask.requires_grad:
        mask = mask.detach()
    route = routing.choose(layer.name, x, mask, *parameters)
    if inplace:
        checks.check_overwritable(x, weights)

    if route == routing.TRACED:
        out = traced.apply(layer, x, mask, weights, options)
        return x.copy_(out) if inplace else out
    if route == routing.AUTOGRAD:
        result: Tensor = eager.apply(layer, options, x, mask, *parameters)
        return result
    if inplace:
        checks.check_no_overlap(x)
        passes.forward_in_place(layer, x, mask, weights, options)
        return x
    return passes.forward(layer, x, mask, weights, options, False)[0]

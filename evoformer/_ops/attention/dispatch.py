"""Takes the cheapest route that is right for a call: a bare pass, a Function or a custom op."""

from torch import Tensor

from evoformer._ops.attention import eager, gpu, passes
from evoformer._ops.attention.geometry import Layout
from evoformer._torch import precision, routing

if routing.HAS_CUSTOM_OPS:
    from evoformer._ops.attention import traced


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    layout: Layout,
    want_statistics: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output and, if they are wanted, statistics whose maximum is exact."""
    q, k, v = precision.autocast(q, k, v)  # the biases keep their dtype
    route = routing.choose("attention", q, k, v, bias, mask)
    if route == routing.TRACED:
        if routing.has_dtensor("attention", q, k, v, bias, mask):
            from evoformer._ops.attention import sharded

            return sharded.attend(q, k, v, bias, mask, scale, layout, want_statistics)
        return traced.attend(q, k, v, bias, mask, scale, layout, want_statistics)

    flags = precision.flags(q) | (gpu.EXACT_MAXIMUM if want_statistics else 0)
    if route == routing.AUTOGRAD:
        result = eager.attend(q, k, v, bias, mask, (scale, layout, flags))
        return result if want_statistics else (result, None)
    return passes.forward(q, k, v, bias, mask, scale, layout, flags, want_statistics)

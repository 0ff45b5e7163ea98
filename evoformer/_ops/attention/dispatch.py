"""Takes the cheapest route that is right for a call: a bare pass, a Function or a custom op."""

import torch
from torch import Tensor

from evoformer import _usage
from evoformer._ops.attention import eager, passes
from evoformer._ops.attention.geometry import Layout
from evoformer._torch import precision, routing

if routing.HAS_CUSTOM_OPS:
    from evoformer._ops.attention import traced

_FLOAT32 = torch.float32


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    layout: Layout,
    function: str,
    want_statistics: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The output and, if they are wanted, statistics whose maximum is exact.

    `function` is the public one that was called.
    """
    route = routing.choose("attention", q, k, v, bias, mask)
    if route == routing.TRACED or precision.is_any_autocast_enabled():
        q, k, v = precision.autocast(q, k, v)  # the biases keep their dtype
    if route == routing.TRACED:
        if routing.has_dtensor("attention", q, k, v, bias, mask):
            from evoformer._ops.attention import sharded

            return sharded.attend(q, k, v, bias, mask, scale, layout, want_statistics)
        return traced.attend(q, k, v, bias, mask, scale, layout, want_statistics)

    _usage.calls[function] += 1
    flags = precision.flags(q.dtype) if q.dtype is _FLOAT32 else 0
    if want_statistics:
        flags |= passes.EXACT_MAXIMUM
    if route == routing.AUTOGRAD:
        result = eager.attend(q, k, v, bias, mask, (scale, layout, flags))
        return result if want_statistics else (result, None)
    return passes.forward(q, k, v, bias, mask, scale, layout, flags, want_statistics)

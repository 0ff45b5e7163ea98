"""What models take from cuEquivariance, with the calls that our kernels do not take."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evoformer._ops.layers import api, checks, dispatch
from evoformer._ops.layers.multiplication import MULTIPLICATION
from evoformer.compat import say_once

_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(api.triangle_multiplicative_update).parameters.items()
    if parameter.kind is not parameter.KEYWORD_ONLY
}
_NAMES = tuple(_DEFAULTS)


def multiplication(theirs: Callable[..., Tensor] | None) -> Callable[..., Tensor]:
    """Ours, but for calls past its limits. Those go to `theirs`, or else to plain PyTorch."""

    @functools.wraps(api.triangle_multiplicative_update)
    def serve(*positional: Any, **named: Any) -> Tensor:
        given = {**_DEFAULTS, **{_NAMES[i]: value for i, value in enumerate(positional)}, **named}
        x, mask, weights = given["x"], given["mask"], [given[n] for n in MULTIPLICATION.axes]
        is_ours = len(given) == len(_DEFAULTS) and given["precision"] is None
        for name in MULTIPLICATION.required:
            is_ours = is_ours and given[name] is not None
        if not is_ours:
            return (theirs or api.triangle_multiplicative_update)(*positional, **named)

        sizes = checks.measure(MULTIPLICATION, MULTIPLICATION.inputs((x, mask, None, *weights)))
        if checks.past_limits(x, sizes) is not None and x.is_cuda:
            _say_past_limits(theirs is not None)
            if theirs is not None:
                return theirs(*positional, **named)
        incoming = api.is_incoming(given["direction"], None)
        return dispatch.apply(
            MULTIPLICATION,
            x,
            mask,
            weights,
            given["eps"],
            is_transposed=incoming,
            is_unlimited=True,
        )

    return serve


triangle_multiplicative_update = multiplication(None)


def _say_past_limits(has_library: bool) -> None:
    say_once(
        "a triangle multiplication is in float64, or has a width that is no multiple of 8 up to "
        f"512, so it runs on {'cuEquivariance' if has_library else 'plain PyTorch'}"
    )


def mask_to_kv_lengths(mask: Tensor) -> Tensor:
    """int32 [B, N, 1, 1, 1], from a [B, N, 1, 1, Lk] mask whose rows keep only leading keys."""
    keep = mask[(None,) * (5 - mask.dim())] != 0
    if keep.dim() != 5 or keep.shape[2:4] != (1, 1):
        raise ValueError(f"the mask has shape {list(mask.shape)}. Pass [B, N, 1, 1, Lk].")
    if (keep[..., 1:] & ~keep[..., :-1]).any():
        raise ValueError("the mask keeps a key after one that it drops. Pass it as the mask.")
    return keep.sum(-1, keepdim=True, dtype=torch.int32)

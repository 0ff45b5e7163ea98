"""What models take from cuEquivariance, with the calls that our kernels do not take."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evoformer import _usage
from evoformer._ops.attention.geometry import MAX_WIDTH
from evoformer._ops.layer.checks import is_incoming
from evoformer._ops.multiplication import OP as MULTIPLICATION
from evoformer._torch import routing
from evoformer._torch.functions import layers
from evoformer._torch.functions.attention import triangle_attention
from evoformer.compat import say_once

_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(
        layers.triangle_multiplicative_update
    ).parameters.items()
    if parameter.kind is not parameter.KEYWORD_ONLY
}
_NAMES = tuple(_DEFAULTS)


@functools.cache
def multiplication(theirs: Callable[..., Tensor] | None) -> Callable[..., Tensor]:
    """Ours, but for calls past its limits. Those go to `theirs`, or else to plain PyTorch."""

    @functools.wraps(layers.triangle_multiplicative_update)
    def serve(*positional: Any, **named: Any) -> Tensor:
        given = {**_DEFAULTS, **{_NAMES[i]: value for i, value in enumerate(positional)}, **named}
        x, mask, weights = given["x"], given["mask"], [given[n] for n in MULTIPLICATION.axes]
        is_ours = len(given) == len(_DEFAULTS) and given["precision"] is None
        for name in MULTIPLICATION.required:
            is_ours = is_ours and given[name] is not None
        if not is_ours and theirs is not None:
            _pass_on(MULTIPLICATION.function, "arguments that only cuEquivariance takes", True)
            return theirs(*positional, **named)
        if not is_ours:
            return layers.triangle_multiplicative_update(*positional, **named)  # which says why not

        if (
            not layers.is_within_limits(MULTIPLICATION, x, mask, weights, given["eps"])
            and x.is_cuda
        ):
            library = theirs if _library_loads() else None
            fault = "float64, or a width that is no multiple of 8 up to 512"
            _pass_on(MULTIPLICATION.function, fault, library is not None)
            if library is not None:
                return library(*positional, **named)
        incoming = is_incoming(given["direction"], None)
        return layers.apply(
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


def attention(theirs: Callable[..., Any] | None) -> Callable[..., Any]:
    """Ours, but for the calls past its limits that `theirs` takes."""
    if theirs is None:
        return triangle_attention

    @functools.wraps(triangle_attention)
    def serve(q: Tensor, *positional: Any, **named: Any) -> Any:
        is_on_gpu = isinstance(q, Tensor) and q.is_cuda and q.dim() > 0
        if is_on_gpu and (q.shape[-1] > MAX_WIDTH or q.dtype == torch.float64):
            _pass_on("triangle_attention", f"float64, or heads wider than {MAX_WIDTH}", True)
            return theirs(q, *positional, **named)
        return triangle_attention(q, *positional, **named)

    return serve


def _pass_on(function: str, fault: str, to_library: bool) -> None:
    if not routing.is_compiling():
        _usage.passed_on[function] += 1
        where = "cuEquivariance" if to_library else "plain PyTorch"
        say_once(f"a call of {function} has {fault}, so it runs on {where}")


def _library_loads() -> bool:
    try:
        import cuequivariance_ops_torch  # type: ignore[import-not-found, unused-ignore]  # noqa: F401
    except Exception:  # such as a missing libcublas
        return False
    return True


def mask_to_kv_lengths(mask: Tensor) -> Tensor:
    """int32 [B, N, 1, 1, 1], from a [B, N, 1, 1, Lk] mask whose rows keep only leading keys."""
    keep = mask[(None,) * (5 - mask.dim())] != 0
    if keep.dim() != 5 or keep.shape[2:4] != (1, 1):
        raise ValueError(f"the mask has shape {list(mask.shape)}. Pass [B, N, 1, 1, Lk].")
    if (keep[..., 1:] & ~keep[..., :-1]).any():
        raise ValueError("the mask keeps a key after one that it drops. Pass it as the mask.")
    return keep.sum(-1, keepdim=True, dtype=torch.int32)

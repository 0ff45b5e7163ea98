"""The three public functions, each of which maps its caller's conventions onto one op."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evoformer._ops.attention import OP
from evoformer._ops.attention.geometry import (
    Geometry,
    Options,
    as_scale,
    has_transposed_results,
    is_per_key,
)
from evoformer._ops.op import check_broadcast
from evoformer._torch import arguments, dispatch, precision, routing

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_MASK_TYPES = (torch.bool, *FLOATS)
_SYMBOLS = (torch.SymFloat,)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    scale: float | None = None,
) -> Tensor:
    """softmax(q @ k.T * scale + mask + bias) @ v for each batch, row and head.

    Args:
        q: [*, N, Lq, H, D].
        k, v: [*, N, Lk, H, D], in q's dtype.
        bias: any float dtype; broadcasts to [*, N, H, Lq, Lk], and is usually [*, 1, H, Lq, Lk].
        mask: broadcasts to [*, N, 1, 1, Lk]. A float mask is added to the logits. Where a bool
            mask is False, the logit is replaced by -1e9.
        scale: 1 / sqrt(D) by default.

    Returns:
        [*, N, Lq, H, D], contiguous, in q's dtype.
    """
    return _attend_tokens(q, k, v, bias, mask, scale, "attention")


def _attend_tokens(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    scale: float | None,
    function: str,
) -> Tensor:
    _check_tensors(q, k, v, bias, mask)
    if scale is not None:
        scale = as_scale(scale, _SYMBOLS)
    if mask is not None:
        if mask.dtype not in _MASK_TYPES:
            raise TypeError(
                f"the mask is {mask.dtype}. Pass mask.bool() if it marks the keys to keep, "
                "or a float tensor to add to the logits."
            )
        if not is_per_key(mask.shape):
            bias, mask = _fold_mask(q, k, v, bias, mask, heads_first=False)
    return _attend((q, k, v, bias, mask), (scale, False, False), function)[0]


def DS4Sci_EvoformerAttention(
    Q: Tensor, K: Tensor, V: Tensor, biases: Sequence[Tensor | None]
) -> Tensor:
    """DeepSpeed's call.

    Args:
        Q, K, V: [*, N, L, H, D].
        biases: up to two float tensors, each of which may be None: the additive mask,
            [*, N, 1, 1, L], then the pair bias, [*, 1, H, L, L].

    Returns:
        [*, N, L, H, D], contiguous, in Q's dtype.
    """
    if not isinstance(biases, (list, tuple)):
        raise TypeError(f"biases is a {type(biases).__name__}. Pass a list: [mask, pair_bias].")
    count = len(biases)
    if count > 2:
        raise ValueError(
            f"biases has {count} entries, and the limit is 2: [mask, pair_bias]. "
            "Add the others to the pair bias."
        )
    mask = biases[0] if count > 0 else None
    if isinstance(mask, Tensor) and mask.dtype not in FLOATS:
        raise TypeError(
            f"biases[0] is {mask.dtype}, but it is added to the logits. Pass 0 for a kept key "
            "and -1e9 for a masked one, or give a bool mask to evoformer.attention."
        )
    bias = biases[1] if count > 1 else None
    return _attend_tokens(Q, K, V, bias, mask, None, "DS4Sci_EvoformerAttention")


def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """cuEquivariance's call. When B is 1, any input may leave that axis out.

    Args:
        q: [B, N, H, Lq, D].
        k, v: [B, N, H, Lk, D], in q's dtype.
        bias: [B, 1, H, Lq, Lk], in any float dtype.
        mask: [B, N, 1, 1, Lk], read as bool. Where it is False, the logit is replaced by -1e9.
        scale: 1 / sqrt(D) by default.
        return_aux: also return each query's log-sum-exp and its largest logit.
        kv_lengths: in place of a mask, how many leading keys each row keeps; [B, N, 1, 1, 1].
            A row that keeps none gives zeros.

    Returns:
        [B, N, H, Lq, D] in q's dtype. With return_aux, that and two float32 [B, N, H, Lq]
        tensors, which carry no gradient.
    """
    _check_tensors(q, k, v, bias, mask)
    if scale is not None:
        scale = as_scale(scale, _SYMBOLS)
    if kv_lengths is not None:
        if mask is not None:
            raise ValueError("both mask and kv_lengths were given. Pass only one of them.")
        mask = _as_lengths(kv_lengths)
    elif mask is not None:
        if mask.dtype != torch.bool:
            mask = mask != 0
        if not is_per_key(mask.shape):
            mask = _fold_mask(q, k, v, bias, mask, heads_first=True)[1]
    options = scale, True, bool(return_aux), True
    results = _attend((q, k, v, bias, mask), options, "triangle_attention")
    if not return_aux:
        return results[0]
    out, statistics = results
    # Not by unbind or by indexing, which older versions of DTensor lack.
    maximum, log_total = (part.squeeze(-1) for part in (statistics * math.log(2)).split(1, -1))
    is_empty = log_total == math.inf
    log_sum_exp = (maximum + log_total).masked_fill(is_empty, -math.inf)
    maximum = maximum.masked_fill(is_empty, -math.inf)
    if kv_lengths is None:
        return out, log_sum_exp, maximum
    has_no_keys = (kv_lengths <= 0).squeeze(-1)
    return out, log_sum_exp.masked_fill(has_no_keys, 0), maximum.masked_fill(has_no_keys, 0)


def measure(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    heads_first: bool = False,
) -> Geometry:
    """Raises TypeError or ValueError on bad input."""
    tensors, options = (q, k, v, bias, mask), Options(None, heads_first)
    arguments.check(OP, tensors, options)
    return OP.measure(arguments.describe(OP, tensors), options)


def _attend(tensors: tuple[Any, ...], options: tuple[Any, ...], function: str) -> Sequence[Tensor]:
    """`options` start as geometry.Options does. `function` is the public one that was called."""
    route = routing.choose("attention", *tensors)
    if route == routing.TRACED or precision.is_any_autocast_enabled():
        tensors = *precision.autocast(*tensors[:3]), *tensors[3:]  # the biases keep their dtype
    scale, heads_first, wants_statistics = options[:3]
    if route != routing.TRACED or not (heads_first and has_transposed_results(tensors[0].stride())):
        found: Sequence[Tensor] = dispatch.along(
            route, OP, tensors, options, function, 1 + wants_statistics
        )
        return found

    # A custom op's results are contiguous, so these go by token. The check is of the caller's
    # tensors, so that an error does not describe views of them.
    arguments.check(OP, tensors, options)
    by_token = [(t if t.dim() > 4 else t.unsqueeze(0)).transpose(-3, -2) for t in tensors[:3]]
    options = scale, False, wants_statistics
    out, statistics = dispatch.along(route, OP, (*by_token, *tensors[3:]), options, function)
    return out.transpose(-3, -2), statistics


def _check_tensors(q: object, k: object, v: object, bias: object, mask: object) -> None:
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        kinds = f"{type(q).__name__}, {type(k).__name__} and {type(v).__name__}"
        raise TypeError(f"q, k and v are {kinds}. Pass three torch tensors.")
    if bias is not None and not isinstance(bias, Tensor):
        raise TypeError(f"the pair bias is a {type(bias).__name__}. Pass a torch tensor or None.")
    if mask is not None and not isinstance(mask, Tensor):
        raise TypeError(f"the mask is a {type(mask).__name__}. Pass a torch tensor or None.")


def _as_lengths(kv_lengths: object) -> Tensor:
    if not isinstance(kv_lengths, Tensor):
        raise TypeError(f"kv_lengths is a {type(kv_lengths).__name__}. Pass an int32 tensor.")
    if kv_lengths.dtype == torch.int32:
        return kv_lengths
    if kv_lengths.dtype == torch.int64:
        return kv_lengths.clamp(0, torch.iinfo(torch.int32).max).int()
    raise TypeError(f"kv_lengths is {kv_lengths.dtype}. Cast it to int32.")


def _fold_mask(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, mask: Tensor, heads_first: bool
) -> tuple[Tensor | None, Tensor | None]:
    """A bias and a per-key mask that do the work of `bias` and a mask with heads or queries."""
    geometry = measure(q, k, v, bias, None, heads_first)
    logits = geometry.per_query(geometry.keys)
    check_broadcast("the mask", mask.shape, logits, "[*, N, H, Lq, Lk]")
    if not mask.requires_grad:
        for axis in range(-min(mask.dim(), 3), -1):
            if mask.shape[axis] > 1 and mask.stride(axis) == 0:
                mask = mask.narrow(axis, 0, 1)
        if is_per_key(mask.shape):
            return bias, mask
    if mask.dtype == torch.bool:
        raise ValueError(
            f"the bool mask has shape {list(mask.shape)}, so it varies over heads or queries. "
            "A mask of keys must be [*, N, 1, 1, Lk]. Put any other into the pair bias: "
            "torch.where(mask, bias, -torch.inf)."
        )
    if bias is None or is_per_key(bias.shape):
        return mask, bias
    dtype = torch.promote_types(bias.dtype, torch.float32)
    return bias.to(dtype) + mask, None

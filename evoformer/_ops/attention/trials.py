"""Attention's formula, and the calls with which the doctor holds the kernels to it."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from evoformer._ops.attention.geometry import MASKED_LOGIT, Options
from evoformer._ops.attention.units import WIDTHS
from evoformer._ops.op import Trial, Values
from evoformer.runtime.abi import Type

# Rows and lengths. Each spans several tiles and ends in a partial one. An odd length misaligns the
# pair bias, and a single row can have kernels of its own.
SHAPES = ((3, 136), (3, 77), (1, 70))
_HEADS = 2


def formula(
    xp: Any, q: Any, k: Any, v: Any, bias: Any, mask: Any, scale: float | None = None
) -> Any:
    """For [*, N, L, H, D], and a mask that is bool or added.

    A namespace may have `by_rows`, which applies a function to a few rows at a time.
    """
    attend = partial(_attend, xp, q.shape[-1] ** -0.5 if scale is None else scale)
    return (xp.by_rows(attend) if hasattr(xp, "by_rows") else attend)(q, k, v, bias, mask)


def _attend(xp: Any, scale: float, q: Any, k: Any, v: Any, bias: Any, mask: Any) -> Any:
    logits = xp.einsum("...qhd,...khd->...hqk", q, k) * scale
    logits = logits if bias is None else logits + bias
    if mask is not None:
        logits = xp.where(mask, logits, MASKED_LOGIT) if mask.dtype == xp.bool else logits + mask
    peak = xp.amax(logits, axis=-1, keepdims=True)
    is_empty = peak == -math.inf  # such a query gives zeros
    weights = xp.exp(logits - xp.where(is_empty, 0, peak))
    weights = weights / (xp.sum(weights, axis=-1, keepdims=True) + is_empty)
    return xp.einsum("...hqk,...khd->...qhd", weights, v)


def trials(element: Type, is_brief: bool) -> Iterator[Trial]:
    for width in (32,) if is_brief else WIDTHS:
        for rows, length in SHAPES:
            inputs = dict.fromkeys("qkv", Values((1, rows, length, _HEADS, width), element))
            inputs["bias"] = Values((1, 1, _HEADS, length, length), element)
            inputs["mask"] = Values((1, rows, 1, 1, length), element, dropped=0.2)
            yield Trial(f"width {width} and length {length}", inputs, Options())

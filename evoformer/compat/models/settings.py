"""What our forwards take for granted of a layer's settings. Checked when it is judged."""

from typing import Any

import torch

from evoformer._torch.functions import layers
from evoformer.compat.models.fused import Fused
from evoformer.compat.models.replacement import PastLimits, Unserved


def expect(module: Any, **values: object) -> None:
    for name, value in values.items():
        if (found := getattr(module, name)) != value:
            raise Unserved(f"its {type(module).__name__}'s {name} is {found!r}, and not {value!r}")


def expect_no_bias(*linears: Any) -> None:
    if any(linear.bias is not None for linear in linears):
        raise Unserved("a projection has a bias, where we take none")


def expect_norms(*norms: Any) -> None:
    """Each is over the last axis, and they share an eps."""
    for norm in norms:
        shape = norm.normalized_shape if hasattr(norm, "normalized_shape") else norm.c_in
        if len(shape) != 1:
            raise Unserved(f"a layer norm is over {len(shape)} axes")
        expect(norm, eps=norms[0].eps)


def expect_taken(fused: Fused, *norms: Any) -> None:
    """The op takes these weights and this eps."""
    expect_norms(*norms)
    weights = [
        None if w is None else torch.empty(w.shape, dtype=w.dtype, device="meta")
        for w in fused.weights
    ]
    channels = next(w for w in weights if w is not None).shape[-1]
    x = torch.empty((1, 1, channels), device="meta")
    try:
        layers.is_within_limits(fused.layer, x, None, weights, fused.eps, must_be=True)
    except (TypeError, ValueError) as refusal:
        # Its first sentence: the cure is for a caller of our functions.
        cause = str(refusal).partition(". ")[0].rstrip(".")
        raise PastLimits(cause, fused.layer.takes_pairs) from None

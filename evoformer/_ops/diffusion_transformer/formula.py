"""The transformer in the functions of a namespace such as torch, for the doctor."""

import math
from typing import Any

from evoformer._ops.diffusion_transformer.abi import WINDOW
from evoformer._ops.diffusion_transformer.operands import Options
from evoformer._ops.layer.formulas import linear, norm, sigmoid


def transform(xp: Any, options: Options, inputs: dict[str, Any]) -> Any:
    x, pair = inputs["x"], inputs["pair"][:, : inputs["x"].shape[2]]
    for layer in range(len(inputs["q_weight"])):
        w = {n: t[layer] for n, t in inputs.items() if n.endswith(("_weight", "_bias"))}
        if "pair_weight" in w:
            bias = linear(w, "pair", pair)
        else:
            bias = pair[..., layer * options.heads : (layer + 1) * options.heads]
        x = _layer(xp, options, inputs | w, x, bias)
    return x


def _layer(xp: Any, options: Options, t: dict[str, Any], x: Any, bias: Any) -> Any:
    condition = t["atom_condition" if "keys" in t else "condition"]

    def conditioned(name: str, x: Any) -> Any:
        s = norm(xp, t, f"{name}_norm", condition, options.eps)
        scale, shift = (linear(t, f"{name}_{part}", s) for part in ("scale", "shift"))
        return sigmoid(xp, scale) * norm(xp, {}, "", x, options.eps) + shift

    def gated(name: str, update: Any) -> Any:
        return sigmoid(xp, linear(t, f"{name}_output", condition)) * update

    y = others = conditioned("attention", x)
    if "key_scale_weight" in t:
        others = conditioned("key", y if options.is_chained else x)
    q, k, v = (linear(t, name, y if name == "q" else others) for name in "qkv")
    if "q_norm_weight" in t:
        q, k = norm(xp, t, "q_norm", q, options.eps), norm(xp, t, "k_norm", k, options.eps)
    q, k, v = (side.reshape(*x.shape[:3], options.heads, -1) for side in (q, k, v))
    attended = _attend(xp, t, q, k, v, bias).reshape(*x.shape[:3], -1)
    update = gated("attention", linear(t, "out", attended * sigmoid(xp, linear(t, "gate", y))))
    x, before = x + update, x

    y = conditioned("transition", before if options.is_parallel else x)
    swish = linear(t, "swish", y)
    hidden = swish * sigmoid(xp, swish) * linear(t, "up", y)
    if "factor_weight" in t:
        hidden = hidden * linear(t, "factor", y)
    update = gated("transition", linear(t, "down", hidden))
    return x + (update * t["update_mask"][:, None, :, None] if "update_mask" in t else update)


def _attend(xp: Any, t: dict[str, Any], q: Any, k: Any, v: Any, bias: Any) -> Any:
    size, parts = WINDOW if "keys" in t else q.shape[2], []
    for window, first in enumerate(range(0, q.shape[2], size)):
        keys, values, rows = k, v, slice(first, first + size)
        if "keys" in t:
            chosen = t["keys"][:, window, :, None] == xp.arange(q.shape[2])
            chosen = xp.asarray(chosen, dtype=q.dtype)
            keys, values = (xp.einsum("bji,bsihd->bsjhd", chosen, side) for side in (k, v))
        logits = xp.einsum("bsihd,bsjhd->bsijh", q[:, :, rows], keys) / math.sqrt(q.shape[-1])
        logits = logits + bias[:, None, rows]
        if "mask" in t:
            logits = logits + t["mask"][:, window, None, None, :, None]
        weights = xp.exp(logits - xp.amax(logits, axis=-2, keepdims=True))
        weights = weights / xp.sum(weights, axis=-2, keepdims=True)
        parts.append(xp.einsum("bsijh,bsjhd->bsihd", weights, values))
    return xp.concatenate(parts, axis=2)

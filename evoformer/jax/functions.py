"""The public functions. Their arguments are those of the functions of the same names for torch."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from evoformer._ops.attention import OP as ATTENTION
from evoformer._ops.attention import geometry
from evoformer._ops.layer.call import Options
from evoformer._ops.layer.checks import as_eps, is_ending, is_incoming
from evoformer._ops.layer.op import Layer
from evoformer._ops.multiplication import OP as MULTIPLICATION
from evoformer._ops.op import FLOATS, check_broadcast
from evoformer._ops.self_attention import OP as SELF_ATTENTION
from evoformer._ops.transition import OP as TRANSITION
from evoformer.jax import dispatch
from evoformer.jax.passes import describe, type_of

OPS = ATTENTION, MULTIPLICATION, SELF_ATTENTION, TRANSITION


def attention(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    scale: float | None = None,
) -> Array:
    """softmax(q @ k.T * scale + mask + bias) @ v for each batch, row and head.

    q is [*, N, Lq, H, D], and k and v [*, N, Lk, H, D]. The bias broadcasts to [*, N, H, Lq, Lk],
    and the mask, bool or added, to [*, N, 1, 1, Lk].
    """
    arrays = dispatch.as_arrays(ATTENTION, {"q": q, "k": k, "v": v, "bias": bias, "mask": mask})
    options = geometry.Options(None if scale is None else geometry.as_scale(scale))
    mask = arrays.pop("mask", None)
    sizes = ATTENTION.measure(describe(ATTENTION, arrays), options)
    geometry.check_width(sizes.width)
    if mask is not None and mask.dtype != bool and type_of(mask) not in FLOATS:
        raise TypeError(
            f"the mask is {mask.dtype}. Pass mask.astype(bool) if it marks the keys to keep, "
            "or floats to add to the logits."
        )
    if mask is not None and not geometry.is_per_key(mask.shape):
        check_broadcast("the mask", mask.shape, sizes.per_query(sizes.keys), "[*, N, H, Lq, Lk]")
        if mask.dtype == bool:
            raise ValueError(
                f"the bool mask has shape {list(mask.shape)}, so it varies over heads or queries. "
                "A mask of keys must be [*, N, 1, 1, Lk]. Put any other into the pair bias: "
                "jnp.where(mask, bias, -jnp.inf)."
            )
        wide = mask.astype(jnp.promote_types(mask.dtype, "float32"))
        arrays["bias"], mask = arrays["bias"] + wide if "bias" in arrays else mask, None
    return dispatch.call(ATTENTION, arrays | {"mask": mask}, options)


def triangle_multiplicative_update(
    x: Array,
    direction: str = "outgoing",
    mask: Array | None = None,
    norm_in_weight: Array | None = None,
    norm_in_bias: Array | None = None,
    p_in_weight: Array | None = None,
    p_in_bias: Array | None = None,
    g_in_weight: Array | None = None,
    g_in_bias: Array | None = None,
    norm_out_weight: Array | None = None,
    norm_out_bias: Array | None = None,
    p_out_weight: Array | None = None,
    p_out_bias: Array | None = None,
    g_out_weight: Array | None = None,
    g_out_bias: Array | None = None,
    eps: float = 1e-5,
    precision: None = None,
    *,
    residual: bool = False,
    inplace: bool = False,
    update_mask: Array | None = None,
) -> Array:
    """AlphaFold 2's algorithms 11 and 12, on x of [*, N, N, C]. Matrices are [out, in]."""
    return apply(MULTIPLICATION, locals(), is_transposed=is_incoming(direction, precision))


def triangle_self_attention(
    x: Array,
    node: str = "starting",
    mask: Array | None = None,
    *,
    norm_weight: Array | None,
    norm_bias: Array | None = None,
    q_weight: Array,
    k_weight: Array,
    v_weight: Array,
    bias_weight: Array,
    gate_weight: Array,
    gate_bias: Array | None = None,
    out_weight: Array,
    out_bias: Array | None = None,
    eps: float = 1e-5,
    residual: bool = False,
    inplace: bool = False,
    update_mask: Array | None = None,
) -> Array:
    """AlphaFold 2's algorithms 13 and 14, on x of [*, N, N, C]. Matrices are [out, in]."""
    return apply(SELF_ATTENTION, locals(), is_transposed=is_ending(node))


def transition(
    x: Array,
    *,
    norm_weight: Array | None,
    norm_bias: Array | None = None,
    up_weight: Array,
    up_bias: Array | None = None,
    gate_weight: Array | None = None,
    gate_bias: Array | None = None,
    down_weight: Array,
    down_bias: Array | None = None,
    eps: float = 1e-5,
    residual: bool = False,
    inplace: bool = False,
    update_mask: Array | None = None,
) -> Array:
    """down(silu(gate(y)) * up(y)) for y = norm(x), or down(relu(up(y))) with no gate_weight."""
    return apply(TRANSITION, locals())


def apply(
    layer: Layer,
    given: Mapping[str, Any],
    is_transposed: bool = False,
    is_bias_transposed: bool = False,
) -> Array:
    """`given` has the layer's inputs by name, `eps`, and perhaps `residual` and `inplace`."""
    arrays = dispatch.as_arrays(layer, given)
    x, inplace = arrays["x"], bool(given.get("inplace"))
    # XLA would give both the same memory.
    is_shared = sum(array is x for array in arrays.values()) > 1
    for name in arrays.keys() & {"mask", "update_mask"}:
        mask = jax.lax.stop_gradient(arrays[name])
        if name == "mask" and layer is SELF_ATTENTION:
            mask = mask != 0
        arrays[name] = mask.astype("float32") if jnp.issubdtype(mask.dtype, jnp.integer) else mask
    options = Options(
        type_of(x),
        as_eps(given["eps"]),
        is_transposed,
        residual=inplace or bool(given.get("residual")),
        bias_transposed=is_bias_transposed,
        inplace=inplace and not is_shared,
        is_unlimited=False,
    )
    return dispatch.call(layer, arrays, options)

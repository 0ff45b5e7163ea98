"""AlphaFold 2, as DeepMind, ColabFold and ColabDesign have it."""

from typing import Any

import jax
import jax.numpy as jnp

from evoformer._ops.layer.formulas import linear as project
from evoformer._ops.self_attention import OP as SELF_ATTENTION
from evoformer._ops.transition import OP as TRANSITION
from evoformer.compat.haiku import layers
from evoformer.compat.haiku.layers import Weights, linear, norm, parameters
from evoformer.compat.haiku.replacement import Adapter, Replacement, expect


def _multiplication(layer: Any, x: Any, mask: Any, residual: Any = None, **_: object) -> Any:
    channels, hidden = x.shape[-1], layer.config.num_intermediate_channel
    is_merged = layer.config.fuse_projection_weights
    weights = {
        **norm("norm_in", "left_norm_input" if is_merged else "layer_norm_input", channels),
        **norm("norm_out", "center_norm" if is_merged else "center_layer_norm", hidden),
        **linear("p_out", "output_projection", x.dtype, hidden, channels, has_bias=True),
        **linear("g_out", "gating_linear", x.dtype, channels, channels, has_bias=True),
    }
    for ours, theirs in (("p_in", "projection"), ("g_in", "gate")):
        if is_merged:
            weights |= linear(ours, theirs, x.dtype, channels, 2 * hidden, has_bias=True)
        else:
            left, right = (
                linear(ours, f"{side}_{theirs}", x.dtype, channels, hidden, has_bias=True)
                for side in ("left", "right")
            )
            weights |= {name: jnp.concatenate([left[name], right[name]]) for name in left}
    return layers.multiply(x, mask, layer.config.equation, weights, residual)


def _transition(layer: Any, x: Any, mask: Any, residual: Any = None, **_: object) -> Any:
    """Theirs takes a mask, and does nothing with it."""
    channels = x.shape[-1]
    width = int(channels * layer.config.num_intermediate_factor)
    weights = {
        **norm("norm", "input_layer_norm", channels),
        **linear("up", "transition1", x.dtype, channels, width, has_bias=True),
        **linear("down", "transition2", x.dtype, width, channels, has_bias=True),
    }
    return layers.call(TRANSITION, x, weights, residual)


def _attention_weights(config: Any, x: Any, mask: Any) -> Weights:
    """As triangle_self_attention takes them, but for the pair bias."""
    channels, heads = x.shape[-1], config.num_head
    hidden = config.get("key_dim", channels)
    expect(config.gating, "it has no gate")
    expect(config.get("value_dim", channels) == hidden, "its keys and values differ in width")
    layers.expect_same_dtype(x, mask)
    by_head = heads, hidden // heads
    *inputs, gate_bias, output, out_bias = parameters(
        "attention",
        x.dtype,
        **dict.fromkeys(("query_w", "key_w", "value_w", "gating_w"), (channels, *by_head)),
        gating_b=by_head,
        output_w=(*by_head, channels),
        output_b=(channels,),
    )
    named = zip(("q", "k", "v", "gate"), inputs, strict=True)
    return {
        **norm("norm", "query_norm", channels),
        **{f"{name}_weight": matrix.reshape(channels, hidden).T for name, matrix in named},
        "gate_bias": gate_bias.reshape(hidden),
        "out_weight": output.reshape(hidden, channels).T,
        "out_bias": out_bias,
    }


def _bias_weight(layer: Any, pair: Any) -> Any:
    shape = pair.shape[-1], layer.config.num_head
    return parameters(None, pair.dtype, feat_2d_weights=shape)[0].T


def _triangle_attention(layer: Any, x: Any, mask: Any, residual: Any = None, **_: object) -> Any:
    is_ending = _orientation(layer, "per_row", "per_column") == "per_column"
    weights = _attention_weights(layer.config, x, mask) | {"bias_weight": _bias_weight(layer, x)}
    return layers.call(SELF_ATTENTION, x, weights, residual, is_ending, mask=mask)


def _row_attention(
    layer: Any, msa: Any, mask: Any, pair: Any, residual: Any = None, **_: object
) -> Any:
    _orientation(layer, "per_row")
    expect(pair.dtype == msa.dtype, f"it mixes {pair.dtype} with {msa.dtype}")
    # The norm's offset adds the same to each of a head's logits, so its gradient is only noise.
    scale = norm("norm", "feat_2d_norm", pair.shape[-1])["norm_weight"]
    normalised = layers.normalised(pair, {"norm_weight": scale})
    bias = jnp.einsum("hc,ijc->hij", _bias_weight(layer, pair), normalised)
    return layers.added(_attend_along_rows(layer.config, msa, mask, bias), residual)


def _column_attention(layer: Any, msa: Any, mask: Any, residual: Any = None, **_: object) -> Any:
    _orientation(layer, "per_column")
    update = _attend_along_rows(layer.config, msa.swapaxes(0, 1), mask.T, None)
    return layers.added(update.swapaxes(0, 1), residual)


def _attend_along_rows(config: Any, msa: Any, mask: Any, bias: Any) -> Any:
    """Only the core is ours, and XLA compiles the projections around it."""
    weights = _attention_weights(config, msa, mask)
    y = layers.normalised(msa, weights)
    by_head = *y.shape[:-1], config.num_head, -1
    q, k, v = (project(weights, name, y).reshape(by_head) for name in "qkv")
    gate = jax.nn.sigmoid(project(weights, "gate", y))
    return project(weights, "out", layers.attend(q, k, v, bias, mask).reshape(gate.shape) * gate)


def _orientation(layer: Any, *known: str) -> str:
    found: str = layer.config.orientation
    expect(found in known, f"its orientation is {found!r}")
    return found


ADAPTER = Adapter(
    (
        Replacement("modules", "TriangleMultiplication", _multiplication),
        Replacement("modules", "TriangleAttention", _triangle_attention),
        Replacement("modules", "Transition", _transition),
        Replacement("modules", "MSARowAttentionWithPairBias", _row_attention),
        Replacement("modules", "MSAColumnAttention", _column_attention),
    ),
    switches=frozenset({"fused_ops", "_use_pallas", "_compute_capability", "_kernel_backend"}),
)

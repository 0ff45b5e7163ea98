"""AlphaFold 3, and ColabFold's fork of it where that runs AlphaFold 3's own network."""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp

from evoformer._ops.attention.geometry import MAX_WIDTH
from evoformer._ops.self_attention import OP as SELF_ATTENTION
from evoformer._ops.transition import OP as TRANSITION
from evoformer.compat.haiku import layers
from evoformer.compat.haiku.layers import linear, norm, parameters
from evoformer.compat.haiku.replacement import Adapter, Replacement, expect

_NARROWEST_HEAD = 16
# The fork's further arguments to self_attention, at the values that change nothing.
_NEUTRAL = {
    "kq_norm": False,
    "gate_bias": 0,
    "use_gating_query": True,
    "project_output": True,
    "rope": None,
}


def _expect_own_network(global_config: Any) -> None:
    model = getattr(global_config, "model", "alphafold3")
    expect(model == "alphafold3", f"it is set up as {model}")


def _multiplication(layer: Any, x: Any, mask: Any, residual: Any = None) -> Any:
    _expect_own_network(layer.global_config)
    channels = x.shape[-1]
    hidden = getattr(layer.config, "hidden_dim", None) or channels
    edges = {
        **linear("p_in", "projection", x.dtype, channels, 2 * hidden, has_bias=False),
        **linear("g_in", "gate", x.dtype, channels, 2 * hidden, has_bias=False),
    }
    weights = {
        # Their left and right channels alternate.
        **{name: jnp.concatenate([both[0::2], both[1::2]]) for name, both in edges.items()},
        **norm("norm_in", "left_norm_input", channels),
        **norm("norm_out", "center_norm", hidden),
        **linear("p_out", "output_projection", x.dtype, hidden, channels, has_bias=False),
        **linear("g_out", "gating_linear", x.dtype, channels, channels, has_bias=False),
    }
    return layers.multiply(x, mask, layer.config.equation, weights, residual)


def _grid_attention(layer: Any, x: Any, mask: Any, residual: Any = None, **_: object) -> Any:
    _expect_own_network(layer.global_config)
    expect(not getattr(layer.config, "dual_output", False), "it has two outputs")
    channels, heads = x.shape[-1], layer.config.num_head
    width = getattr(layer.config, "qkv_dim", None) or max(channels // heads, _NARROWEST_HEAD)
    hidden = heads * width

    def matrix(theirs: str, *shape: int) -> Any:
        return parameters(theirs, x.dtype, weights=shape)[0]

    weights = {
        **norm("norm", "act_norm", channels),
        **linear("bias", "pair_bias_projection", x.dtype, channels, heads, has_bias=False),
        **linear("out", "output_projection", x.dtype, hidden, channels, has_bias=False),
        "q_weight": matrix("q_projection", heads, width, channels).reshape(hidden, channels),
        "k_weight": matrix("k_projection", heads, width, channels).reshape(hidden, channels),
        "v_weight": matrix("v_projection", channels, heads, width).reshape(channels, hidden).T,
        "gate_weight": matrix("gating_query", hidden, channels),
    }
    # Both nodes take their keys from the mask's columns, and their bias from x as it is given.
    is_ending = bool(layer.transpose)
    mask = mask if is_ending else mask.T
    return layers.call(SELF_ATTENTION, x, weights, residual, is_ending, is_ending, mask=mask)


def _transition(layer: Any, x: Any, mask: Any = None, residual: Any = None, **_: object) -> Any:
    channels = x.shape[-1]
    width = int(channels * layer.config.num_intermediate_factor)
    (both,) = parameters("transition1", x.dtype, weights=(channels, 2 * width))
    weights = {
        **norm("norm", "input_layer_norm", channels),
        **linear("down", "transition2", x.dtype, width, channels, has_bias=False),
        "gate_weight": both[:, :width].T,
        "up_weight": both[:, width:].T,
    }
    kept = None if mask is None else mask[..., None]
    return layers.call(TRANSITION, x, weights, residual, update_mask=kept)


def _attention_with_pair_bias(
    home: ModuleType,
    x: Any,
    mask: Any,
    bias: Any,
    config: Any,
    global_config: Any,
    single_cond: Any,
    name: str,
    **others: Any,
) -> Any:
    """Its norm, projections and output are the model's own modules, around our core."""
    _expect_own_network(global_config)
    for option, value in others.items():
        expect(value == _NEUTRAL[option], f"its {option} is not AlphaFold 3's")
    channels, heads = x.shape[-1], config.num_head
    hidden = config.key_dim or channels
    expect((config.value_dim or channels) == hidden, "its keys and values differ in width")
    expect(hidden <= MAX_WIDTH * heads, f"its heads are wider than {MAX_WIDTH}")

    # A child's name is taken as it is made, so nothing below may give way to the model's code.
    y = home.adaptive_layernorm(x, single_cond, name=name)
    q, k, v = (
        home.hm.Linear((heads, hidden // heads), use_bias=n == "q", name=f"{name}{n}_projection")(y)
        for n in "qkv"
    )
    gate = jax.nn.sigmoid(home.hm.Linear(hidden, name=f"{name}gating_query")(y))
    q, k, v, bias = (None if a is None else a[..., None, :, :, :] for a in (q, k, v, bias))
    attended = layers.attend(q, k, v, bias, mask[..., None, :]).reshape(gate.shape)
    return home.adaptive_zero_init(attended * gate, channels, single_cond, global_config, name)


ADAPTER = Adapter(
    (
        Replacement("modules", "TriangleMultiplication", _multiplication),
        Replacement("modules", "GridSelfAttention", _grid_attention),
        Replacement("modules", "TransitionBlock", _transition),
        Replacement("diffusion_transformer", "self_attention", _attention_with_pair_bias),
    ),
    switches=frozenset(
        {
            *("tokamax", "attention", "gated_linear_unit"),
            *("PACKED_ATTENTION", "PAIR_PROJECTIONS", "TRIMUL_KERNELS", "GLU_TRANSITION"),
        }
    ),
)

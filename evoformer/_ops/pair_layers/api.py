"""The three layers. Weights have nn.Linear's layout, and are read on every call."""

import torch
from torch import Tensor

from evoformer._ops.pair_layers.dispatch import apply
from evoformer._ops.pair_layers.multiplication import MULTIPLICATION
from evoformer._ops.pair_layers.self_attention import SELF_ATTENTION
from evoformer._ops.pair_layers.transition import TRANSITION


def triangle_multiplicative_update(
    x: Tensor,
    direction: str = "outgoing",
    mask: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    p_in_weight: Tensor | None = None,
    p_in_bias: Tensor | None = None,
    g_in_weight: Tensor | None = None,
    g_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    p_out_weight: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_weight: Tensor | None = None,
    g_out_bias: Tensor | None = None,
    eps: float = 1e-5,
    precision: None = None,
    *,
    residual: bool = False,
    inplace: bool = False,
    update_mask: Tensor | None = None,
) -> Tensor:
    """AlphaFold 2's algorithms 11 and 12, with cuEquivariance's arguments.

    Args:
        x: [*, N, N, C].
        direction: "outgoing" or "incoming".
        mask: broadcasts to [*, N, N], and multiplies the edges. It gets no gradient.
        p_in_weight, g_in_weight: [2·hidden, C]; the left edges' channels, then the right edges'.
        p_out_weight: [C, hidden].
        g_out_weight: [C, C]. These four are required, and any other weight or bias may be None.
        precision: must be None. torch's autocast and matmul settings choose the precision.
        residual: return x + update.
        inplace: add the update into x, and return x. For inference.
        update_mask: broadcasts to x's shape, and multiplies the update, as dropout's mask does.

    Returns:
        The update, [*, N, N, C], contiguous, in x's dtype or that of autocast.
    """
    weights = (
        norm_in_weight, norm_in_bias, p_in_weight, p_in_bias, g_in_weight, g_in_bias,
        norm_out_weight, norm_out_bias, p_out_weight, p_out_bias, g_out_weight, g_out_bias,
    )  # fmt: skip
    return apply(
        MULTIPLICATION, x, mask, weights, eps, is_transposed=is_incoming(direction, precision),
        residual=residual, inplace=inplace, update_mask=update_mask,
    )  # fmt: skip


def triangle_self_attention(
    x: Tensor,
    node: str = "starting",
    mask: Tensor | None = None,
    *,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None = None,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    bias_weight: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor | None = None,
    out_weight: Tensor,
    out_bias: Tensor | None = None,
    eps: float = 1e-5,
    residual: bool = False,
    inplace: bool = False,
    update_mask: Tensor | None = None,
) -> Tensor:
    """AlphaFold 2's algorithms 13 and 14: the norm, the projections, attention and its gate.

    Args:
        x: [*, N, N, C].
        node: "starting", or "ending" for the same on x and the mask transposed.
        mask: broadcasts to [*, N, N]. Where it is zero, a key's logit is replaced by -1e9.
        q_weight, k_weight, v_weight, gate_weight: [H·D, C].
        bias_weight: [H, C], which gives the pair bias.
        out_weight: [C, H·D].
        residual: return x + update.
        inplace: add the update into x, and return x. For inference.
        update_mask: broadcasts to x's shape, and multiplies the update, as dropout's mask does.

    Returns:
        The update, [*, N, N, C], contiguous, in x's dtype or that of autocast.
    """
    if not isinstance(node, str) or node not in ("starting", "ending"):
        raise ValueError(f"node is {_shown(node)}. Pass 'starting' or 'ending', and then the mask.")
    weights = (
        norm_weight, norm_bias, q_weight, k_weight, v_weight, bias_weight,
        gate_weight, gate_bias, out_weight, out_bias,
    )  # fmt: skip
    if isinstance(mask, Tensor) and mask.dtype != torch.bool:
        mask = mask != 0
    return apply(
        SELF_ATTENTION, x, mask, weights, eps, is_transposed=node == "ending",
        residual=residual, inplace=inplace, update_mask=update_mask,
    )  # fmt: skip


def transition(
    x: Tensor,
    *,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None = None,
    up_weight: Tensor,
    up_bias: Tensor | None = None,
    gate_weight: Tensor | None = None,
    gate_bias: Tensor | None = None,
    down_weight: Tensor,
    down_bias: Tensor | None = None,
    eps: float = 1e-5,
    residual: bool = False,
    inplace: bool = False,
    update_mask: Tensor | None = None,
) -> Tensor:
    """down(silu(gate(y)) * up(y)) for y = norm(x), or down(relu(up(y))) with no gate_weight.

    Args:
        x: [*, C].
        up_weight, gate_weight: [width, C].
        down_weight: [C, width].
        residual: return x + update.
        inplace: add the update into x, and return x. For inference.
        update_mask: broadcasts to x's shape, and multiplies the update, as dropout's mask does.

    Returns:
        The update, [*, C], contiguous, in x's dtype or that of autocast.
    """
    weights = (
        norm_weight, norm_bias, up_weight, up_bias, gate_weight, gate_bias, down_weight, down_bias,
    )  # fmt: skip
    return apply(
        TRANSITION,
        x,
        None,
        weights,
        eps,
        residual=residual,
        inplace=inplace,
        update_mask=update_mask,
    )


def is_incoming(direction: object, precision: object) -> bool:
    """Checks the multiplication's two options."""
    if not isinstance(direction, str) or direction not in ("outgoing", "incoming"):
        raise ValueError(
            f"direction is {_shown(direction)}. Pass 'outgoing' or 'incoming', and then the mask."
        )
    if precision is not None:
        raise ValueError(
            f"precision is {precision!r}, but evoformer's triangle_multiplicative_update follows "
            "torch's autocast and matmul settings. Pass None."
        )
    return direction == "incoming"


def _shown(value: object) -> str:
    return repr(value) if isinstance(value, str) else f"a {type(value).__name__}"

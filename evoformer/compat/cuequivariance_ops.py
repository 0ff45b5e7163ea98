"""In plain PyTorch, what models take from cuEquivariance besides attention."""

import torch
from torch import Tensor
from torch.nn import functional

_PRODUCTS = {"outgoing": "...ikd,...jkd->...ijd", "incoming": "...kid,...kjd->...ijd"}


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
    precision: object = None,
) -> Tensor:
    """AlphaFold 2's algorithms 11 and 12, for x of [*, N, N, C] and a mask of [*, N, N].

    The two input projections each hold the left edges' channels, then the right edges'.
    """
    if direction not in _PRODUCTS:
        raise ValueError(f"direction is {direction!r}. Pass 'outgoing' or 'incoming'.")
    if x.dim() < 3 or x.shape[-3] != x.shape[-2]:
        raise ValueError(f"x has shape {list(x.shape)}. Pass a pair tensor, [*, N, N, C].")
    if p_in_weight is None or g_in_weight is None or p_out_weight is None or g_out_weight is None:
        raise ValueError(
            "evoformer's triangle_multiplicative_update makes up no weights. Pass p_in_weight, "
            "g_in_weight, p_out_weight and g_out_weight."
        )
    if precision is not None:
        raise ValueError(
            f"precision is {precision!r}, but evoformer's triangle_multiplicative_update follows "
            "torch's autocast and matmul settings. Pass None, or install cuEquivariance."
        )
    x = _normalise(x, norm_in_weight, norm_in_bias, eps)
    edges = _project(x, p_in_weight, p_in_bias) * _project(x, g_in_weight, g_in_bias).sigmoid()
    if mask is not None:
        edges = edges * mask.unsqueeze(-1).to(edges.dtype)
    update = _normalise(_multiply(edges, direction), norm_out_weight, norm_out_bias, eps)
    gate = _project(x, g_out_weight, g_out_bias).sigmoid()
    return _project(update.to(gate.dtype), p_out_weight, p_out_bias) * gate


def mask_to_kv_lengths(mask: Tensor) -> Tensor:
    """int32 [B, N, 1, 1, 1], from a [B, N, 1, 1, Lk] mask whose rows keep only leading keys."""
    keep = mask[(None,) * (5 - mask.dim())] != 0
    if keep.dim() != 5 or keep.shape[2:4] != (1, 1):
        raise ValueError(f"the mask has shape {list(mask.shape)}. Pass [B, N, 1, 1, Lk].")
    if (keep[..., 1:] & ~keep[..., :-1]).any():
        raise ValueError("the mask keeps a key after one that it drops. Pass it as the mask.")
    return keep.sum(-1, keepdim=True, dtype=torch.int32)


def _multiply(edges: Tensor, direction: str) -> Tensor:
    if edges.dtype != torch.float16:
        return torch.einsum(_PRODUCTS[direction], *edges.chunk(2, -1))
    # A sum over every token can overflow float16.
    with torch.autocast(edges.device.type, enabled=False):
        return torch.einsum(_PRODUCTS[direction], *edges.float().chunk(2, -1))


def _normalise(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], _like(x, weight), _like(x, bias), eps)


def _project(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight.to(x.dtype), _like(x, bias))


def _like(x: Tensor, parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.to(x.dtype)

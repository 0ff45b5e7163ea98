"""Boltz-1 and Boltz-2. BoltzGen has the same layers, in other modules."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from evoformer._torch import precision
from evoformer.compat.models import fused, lineage, outer_product
from evoformer.compat.models.replacement import BATCH, TOKENS, Adapter, Draw, Replacement

PRIMITIVES = ("Linear", "LayerNorm", "Attention", "Rearrange")
_PAIR_LAYERS = ("tri_mul_out", "tri_mul_in", "tri_att_start", "tri_att_end", "transition_z")


def _multiplication_of(layer: Any) -> fused.Fused:
    is_incoming = type(layer).__name__ == "TriangleMultiplicationIncoming"
    return fused.multiplication(
        layer.norm_in, layer.p_in, layer.g_in, layer.norm_out, layer.p_out, layer.g_out, is_incoming
    )


def _transition_of(layer: Any) -> fused.Fused:
    return fused.transition(layer.norm, layer.fc2, layer.fc1, layer.fc3)


def _multiply(layer: Any, x: Tensor, mask: Tensor) -> Tensor:
    return fused.update(_multiplication_of(layer), x, mask)


def _transition(layer: Any, x: Tensor) -> Tensor:
    return fused.update(_transition_of(layer), x)


def _pair_block(block: Any, z: Tensor, pair_mask: Tensor) -> Tensor:
    # Its own masks, even to predict: drawing them moves the generator that diffusion then uses.
    draw_mask = sys.modules[type(block).__module__].get_dropout_mask
    layers = [_multiplication_of(block.tri_mul_out), _multiplication_of(block.tri_mul_in)]
    layers += [lineage.attention_of(block.tri_att_start), lineage.attention_of(block.tri_att_end)]
    for index, layer in enumerate(layers):
        dropout = draw_mask(block.dropout, z, block.training, columnwise=index == 3)
        z = z.to(torch.promote_types(z.dtype, dropout.dtype))
        z = fused.added(layer, z, pair_mask, update_mask=dropout)
    return fused.added(_transition_of(block.transition_z), z)


def _block(
    block: Any, s: Tensor, z: Tensor, mask: Tensor, pair_mask: Tensor
) -> tuple[Tensor, Tensor]:
    z, single = _pair_block(block, z, pair_mask), s.float()
    with torch.autocast("cuda", enabled=False):
        y = block.pre_norm_s(single)
        single = single + block.attention(s=y, z=z.float(), mask=mask.float(), k_in=y)
        return block.s_post_norm(single + block.transition_s(single)), z


def _attend(
    layer: Any, s: Tensor, z: Tensor, mask: Tensor, k_in: Tensor, multiplicity: int = 1
) -> Tensor:
    """The samples of one complex become rows, which share its bias with no copy."""
    if isinstance(layer.proj_z, nn.Sequential) and fused.is_worth_a_norm(z):
        bias = layer.proj_z[2](layer.proj_z[1](fused.layer_norm(layer.proj_z[0], z)))
    else:
        bias = layer.proj_z(z)
    q, k, v = [
        fused.by_head(linear, x, layer.num_heads).unflatten(0, (-1, multiplicity))
        for linear, x in ((layer.proj_q, s), (layer.proj_k, k_in), (layer.proj_v, k_in))
    ]
    additive = ((mask.float() - 1) * layer.inf).reshape(-1, multiplicity, 1, 1, mask.shape[-1])
    attended = fused.attend(q, k, v, [additive, bias.unsqueeze(1)], in_float32=True)
    out: Tensor = layer.proj_o(attended.reshape(s.shape) * layer.proj_g(s).sigmoid())
    return out


def _fits_attention(layer: Any, s: Tensor, z: Tensor, mask: Tensor, k_in: Tensor, **_: Any) -> bool:
    is_plain = s.dim() == 3 and mask.shape == s.shape[:-1]
    return is_plain and fused.is_worth_attending(s, k_in, layer.head_dim)


def _outer_product_mean(layer: Any, m: Tensor, mask: Tensor) -> Tensor:
    y = layer.norm(m)
    left, right = layer.proj_a(y), layer.proj_b(y)
    keep = mask.unsqueeze(-1).to(left.dtype)
    return outer_product.projected_mean(left * keep, right * keep, mask, layer.proj_o)


def _fits_outer_product(layer: Any, m: Tensor, mask: Tensor) -> bool:
    """In float16, a sum that is projected before it is divided could overflow."""
    is_plain = m.dim() == 4 and m.numel() > 0 and mask.shape == m.shape[:-1]
    return is_plain and precision.product_dtype(m) != torch.float16


def _outer_product_example(layer: Any, draw: Draw) -> dict[str, Any]:
    m = draw.tokens(BATCH, 3, TOKENS, layer.proj_a.in_features)
    return {"m": m, "mask": (draw.normal(*m.shape[:-1]) > 0).float()}


def _attention_example(layer: Any, draw: Draw) -> dict[str, Any]:
    channels = len(layer.proj_z[0].weight) if layer.compute_pair_bias else layer.num_heads
    s, k_in = (draw.tokens(3 * BATCH, TOKENS, layer.c_s) for _ in range(2))
    mask = draw.mask(3 * BATCH, TOKENS)
    return {"s": s, "z": draw.pair(channels), "mask": mask, "k_in": k_in, "multiplicity": 3}


def _pair_example(block: Any, draw: Draw) -> dict[str, Any]:
    return {"z": draw.pair(block.token_z), "pair_mask": draw.pair_mask()}


def _block_example(block: Any, draw: Draw) -> dict[str, Any]:
    single = {"s": draw.single(len(block.pre_norm_s.weight)), "mask": draw.mask(BATCH, TOKENS)}
    return single | _pair_example(block, draw)


def pair_layers(layers: str, multiplications: str) -> tuple[Replacement, ...]:
    """`layers` is the package that holds them."""
    return (
        *(
            Replacement(
                f"{layers}.{multiplications}",
                (f"TriangleMultiplication{direction}",),
                _multiply,
                lambda layer, draw: {
                    "x": draw.pair(layer.g_out.in_features),
                    "mask": draw.pair_mask(),
                },
                lineage.fits_pair,
            )
            for direction in ("Outgoing", "Incoming")
        ),
        lineage.triangle_attention(f"{layers}.triangular_attention.attention"),
        Replacement(
            f"{layers}.transition",
            ("Transition",),
            _transition,
            lambda layer, draw: {"x": draw.pair(layer.fc1.in_features)},
        ),
        Replacement(
            f"{layers}.pairformer",
            ("PairformerNoSeqLayer",),
            _pair_block,
            _pair_example,
            lambda block, z, pair_mask: fused.is_pair(z, pair_mask),
            _PAIR_LAYERS,
        ),
        Replacement(
            f"{layers}.pairformer",
            ("PairformerLayer",),
            _block,
            _block_example,
            lambda block, s, z, mask, pair_mask: fused.is_pair(z, pair_mask),
            _PAIR_LAYERS,
        ),
    )


ADAPTER = Adapter(
    (
        *pair_layers("boltz.model.layers", "triangular_mult"),
        Replacement(
            "boltz.model.layers.attentionv2",
            ("AttentionPairBias",),
            _attend,
            _attention_example,
            _fits_attention,
            parts=("proj_z",),
        ),
        Replacement(
            "boltz.model.layers.outer_product_mean",
            ("OuterProductMean",),
            _outer_product_mean,
            _outer_product_example,
            _fits_outer_product,
            parts=("proj_o",),
        ),
    ),
    PRIMITIVES,
)

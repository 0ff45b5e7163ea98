"""Boltz-1 and Boltz-2. BoltzGen has the same layers, in other modules."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from evoformer._torch import precision
from evoformer.compat.models import (
    boltz_conditioning,
    boltz_denoiser,
    fused,
    lineage,
    outer_product,
    samplers,
    settings,
)
from evoformer.compat.models.replacement import BATCH, Adapter, Draw, Replacement, Unserved
from evoformer.compat.replay import roles

_SINGLE_TRACK = ("pre_norm_s", "attention", "transition_s", "s_post_norm")


def _multiplication_of(layer: Any) -> fused.Fused:
    is_incoming = type(layer).__name__ == "TriangleMultiplicationIncoming"
    return fused.multiplication(
        layer.norm_in, layer.p_in, layer.g_in, layer.norm_out, layer.p_out, layer.g_out, is_incoming
    )


def _transition_of(layer: Any) -> fused.Fused:
    return fused.transition(layer.norm, layer.fc2, layer.fc1, layer.fc3)


def _check_multiplication(layer: Any) -> None:
    settings.expect_taken(_multiplication_of(layer), layer.norm_in, layer.norm_out)


def _check_transition(layer: Any) -> None:
    # In chunks, it goes by `hidden` and leaves biases out.
    settings.expect_no_bias(layer.fc1, layer.fc2, layer.fc3)
    settings.expect_taken(_transition_of(layer), layer.norm)
    settings.expect(layer, hidden=len(layer.fc1.weight))


def _check_block(block: Any) -> None:
    for layer in block.tri_mul_out, block.tri_mul_in:
        _check_multiplication(layer)
    for layer in block.tri_att_start, block.tri_att_end:
        lineage.check_attention(layer)
    _check_transition(block.transition_z)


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
    block: Any, s: Tensor, z: Tensor, mask: Tensor, pair_mask: Tensor, use_flash_attn: bool = False
) -> tuple[Tensor, Tensor]:
    z = _pair_block(block, z, pair_mask)
    if use_flash_attn:  # boltz-community's, which leaves the single track to autocast
        return _single_track(block, s, z, mask, use_flash_attn=True), z
    # Boltz stops autocast only on a GPU, and boltz-community on any device.
    is_anywhere = hasattr(sys.modules[type(block).__module__], "autocast_device_type")
    with torch.autocast(s.device.type if is_anywhere else "cuda", enabled=False):
        return _single_track(block, s.float(), z.float(), mask.float()), z


def _single_track(block: Any, s: Tensor, z: Tensor, mask: Tensor, **flags: bool) -> Tensor:
    y = block.pre_norm_s(s)
    s = s + block.attention(s=y, z=z, mask=mask, k_in=y, **flags)
    out: Tensor = block.s_post_norm(s + block.transition_s(s))
    return out


def _attend(
    layer: Any,
    s: Tensor,
    z: Tensor,
    mask: Tensor,
    k_in: Tensor,
    multiplicity: int = 1,
    *,
    calls_every_child: bool = False,
) -> Tensor:
    """The samples of one complex become rows, which share its bias with no copy."""
    q, k, v = [
        fused.by_head(linear, x, layer.num_heads).unflatten(0, (-1, multiplicity))
        for linear, x in ((layer.proj_q, s), (layer.proj_k, k_in), (layer.proj_v, k_in))
    ]
    proj_z = layer.proj_z
    if isinstance(proj_z, nn.Sequential) and fused.is_worth_a_norm(z) and not calls_every_child:
        bias = proj_z[2](proj_z[1](fused.layer_norm(proj_z[0], z)))
    else:
        bias = proj_z(z)
    additive = ((mask.float() - 1) * layer.inf).reshape(-1, multiplicity, 1, 1, mask.shape[-1])
    attended = fused.attend(q, k, v, [additive, bias.unsqueeze(1)], layer.head_dim, in_float32=True)
    out: Tensor = layer.proj_o(attended.reshape(s.shape) * layer.proj_g(s).sigmoid())
    return out


def _attend_around(layer: Any, s: Tensor, **rest: Any) -> Tensor:
    return _attend(layer, s, **rest, calls_every_child=True)


def _check_attention(layer: Any) -> None:
    if isinstance(layer.proj_z, nn.Sequential):
        settings.expect_norms(layer.proj_z[0])


def _fits_attention(layer: Any, s: Tensor, z: Tensor, mask: Tensor, k_in: Tensor, **_: Any) -> bool:
    is_plain = s.dim() == 3 and mask.shape == s.shape[:-1]
    is_plain = is_plain and s.shape[-1] == layer.num_heads * layer.head_dim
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


def _check_outer_product(layer: Any) -> None:
    if layer.proj_o.bias is None:
        raise Unserved("its proj_o has no bias")
    settings.expect(layer, c_hidden=layer.proj_o.weight.shape[-1] ** 0.5)


def _outer_product_example(layer: Any, draw: Draw) -> dict[str, Any]:
    m = draw.tokens(BATCH, 3, draw.length, layer.proj_a.in_features)
    return {"m": m, "mask": (draw.normal(*m.shape[:-1]) > 0).float()}


def _attention_example(layer: Any, draw: Draw) -> dict[str, Any]:
    channels = len(layer.proj_z[0].weight) if layer.compute_pair_bias else layer.num_heads
    s, k_in = (draw.tokens(3 * BATCH, draw.length, layer.c_s) for _ in range(2))
    mask = draw.mask(3 * BATCH, draw.length)
    return {"s": s, "z": draw.pair(channels), "mask": mask, "k_in": k_in, "multiplicity": 3}


def _pair_example(block: Any, draw: Draw) -> dict[str, Any]:
    return {"z": draw.pair(block.token_z), "pair_mask": draw.pair_mask()}


def _block_example(block: Any, draw: Draw) -> dict[str, Any]:
    single = {"s": draw.single(len(block.pre_norm_s.weight)), "mask": draw.mask(BATCH, draw.length)}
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
                _check_multiplication,
            )
            for direction in ("Outgoing", "Incoming")
        ),
        lineage.triangle_attention(f"{layers}.triangular_attention.attention"),
        lineage.biased_attention(f"{layers}.triangular_attention.primitives"),
        Replacement(
            f"{layers}.transition",
            ("Transition",),
            _transition,
            lambda layer, draw: {"x": draw.pair(layer.fc1.in_features)},
            check=_check_transition,
        ),
        Replacement(
            f"{layers}.pairformer",
            ("PairformerNoSeqLayer",),
            _pair_block,
            _pair_example,
            lambda block, z, pair_mask: fused.is_pair(z, pair_mask),
            _check_block,
            is_block=True,
        ),
        Replacement(
            f"{layers}.pairformer",
            ("PairformerLayer",),
            _block,
            _block_example,
            lambda block, s, z, mask, pair_mask, **_: fused.is_pair(z, pair_mask),
            _check_block,
            _SINGLE_TRACK,
            is_block=True,
        ),
    )


def sampling(module: str) -> tuple[roles.Role, ...]:
    return (
        roles.Sampler(module, "AtomDiffusion", "sample", steps="num_sampling_steps"),
        roles.OneLevel(module, "AtomDiffusion", "preconditioned_network_forward"),
        roles.OncePerLevel(module, "AtomDiffusion", "c_noise"),
        roles.Denoiser(module, "DiffusionModule", changing=("r_noisy", "times")),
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
            _check_attention,
            called=(*(f"proj_{letter}" for letter in "qkvgo"), "proj_z.1", "proj_z.2"),
            around=_attend_around,
        ),
        boltz_denoiser.replacement("boltz.model.modules.diffusionv2"),
        boltz_denoiser.replacement_in_boltz1("boltz.model.modules.diffusion"),
        boltz_conditioning.whole("boltz.model.modules.diffusion_conditioning"),
        boltz_conditioning.of_pairs("boltz.model.modules.encodersv2"),
        boltz_conditioning.of_pairs("boltz.model.modules.encoders"),
        Replacement(
            "boltz.model.layers.outer_product_mean",
            ("OuterProductMean",),
            _outer_product_mean,
            _outer_product_example,
            _fits_outer_product,
            _check_outer_product,
            called=("norm", "proj_a", "proj_b"),
        ),
    ),
    sources=("boltz.",),
    roles=(
        roles.Model("boltz.model.models.boltz2", "Boltz2"),
        roles.Model("boltz.model.models.boltz1", "Boltz1"),
        roles.Model("boltz.model.model", "Boltz1"),
        roles.Block("boltz.model.layers.pairformer", "PairformerLayer"),
        roles.Block("boltz.model.modules.trunk", "PairformerLayer"),
        *sampling("boltz.model.modules.diffusionv2"),
        *sampling("boltz.model.modules.diffusion"),
    ),
    loop=samplers.Loop(
        "boltz.model.modules.diffusionv2", "AtomDiffusion", "sample", samplers.boltz
    ),
)

"""What lies around Protenix's transformers: its scaling, conditioning, encoder and decoder."""

import sys
from typing import Any

import torch
from torch import Tensor

from evoformer.compat.models import atoms, diffusion, fast, pairs, scaling
from evoformer.compat.models.replacement import Draw, Replacement

_DENOISER_CALLS = (
    *("diffusion_conditioning", "atom_attention_encoder", "layernorm_s", "linear_no_bias_s"),
    *("normalize", "diffusion_transformer", "layernorm_a", "atom_attention_decoder"),
)
_ENCODERS_LINEARS = "ref_pos", "ref_charge", "f", "d", "invd", "v", "s", "z", "r", "cl", "cm", "q"
_ENCODER_CALLS = (
    *(f"linear_no_bias_{name}" for name in _ENCODERS_LINEARS),
    *("layernorm_s", "layernorm_z", "small_mlp", "atom_transformer"),
)
# The others are called too, but on blocks, so they must be ones that we know.
_CONDITIONING_CALLS = (
    *(f"linear_no_bias_{letter}" for letter in "zsn"),
    *("layernorm_s", "layernorm_n", "fourier_embedding", "transition_s1", "transition_s2"),
)


def replacements(modules: str) -> tuple[Replacement, ...]:
    common: dict[str, Any] = {"is_block": True, "has_gradients": False}
    return (
        Replacement(
            f"{modules}.diffusion", ("DiffusionModule",), _denoise, _denoiser_example,
            lambda denoiser, x, **rest: diffusion.fits(denoiser, x, rest["t_hat_noise_level"]),
            called=_DENOISER_CALLS, stream=lambda x, **_: x, **common,
        ),
        Replacement(
            f"{modules}.diffusion", ("DiffusionConditioning",), _condition_pairs, _pairs_example,
            _fits_pairs, called=_CONDITIONING_CALLS, method="prepare_cache", **common,
        ),
        Replacement(
            f"{modules}.transformer", ("AtomAttentionEncoder",), _encode, _encoder_example,
            _fits_encoder, lambda encoder: atoms.check_encoder(encoder.c_token), _ENCODER_CALLS,
            stream=lambda _, ref_pos, **__: ref_pos, **common,
        ),
        Replacement(
            f"{modules}.transformer", ("AtomAttentionDecoder",), _decode, _decoder_example,
            lambda decoder, owners, a, **_: _fits_atoms(decoder, owners, a),
            lambda decoder: atoms.check_decoder(decoder.layernorm_q),
            ("linear_no_bias_a", "atom_transformer", "linear_no_bias_out"),
            stream=lambda _, a, **__: a, **common,
        ),
    )  # fmt: skip


def _denoise(
    denoiser: Any,
    x_noisy: Tensor,
    t_hat_noise_level: Tensor,
    input_feature_dict: dict[str, Any],
    s_inputs: Tensor,
    s_trunk: Tensor,
    z_trunk: Tensor | None,
    pair_z: Tensor | None,
    p_lm: Tensor | None,
    c_l: Tensor | None,
    inplace_safe: bool = False,
    chunk_size: int | None = None,
    use_conditioning: bool = True,
    enable_efficient_fusion: bool = False,
) -> Tensor:
    given = t_hat_noise_level, input_feature_dict, s_inputs, s_trunk, z_trunk, pair_z, p_lm, c_l
    options = inplace_safe, chunk_size, use_conditioning, enable_efficient_fusion
    return scaling.denoised(
        lambda r: denoiser.f_forward(r, *given, *options),
        x_noisy, t_hat_noise_level, denoiser.sigma_data,
    )  # fmt: skip


def _condition_pairs(
    layer: Any,
    relp_feature: Tensor,
    z_trunk: Tensor,
    inplace_safe: bool = False,  # it never overwrites its arguments
) -> Tensor:
    def condition(z: Tensor, features: Tensor) -> Tensor:
        parts, transitions = (z, layer.relpe(features)), (layer.transition_z1, layer.transition_z2)
        return pairs.conditioned(parts, layer.layernorm_z, layer.linear_no_bias_z, transitions)

    return pairs.by_rows(condition, z_trunk, relp_feature)


def _fits_pairs(layer: Any, features: Tensor, z_trunk: Tensor, **_: Any) -> bool:
    is_alike = features.dim() >= 3 and features.shape[:-1] == z_trunk.shape[:-1]
    return is_alike and diffusion.fits(layer, features, z_trunk)


def _encode(
    encoder: Any,
    atom_to_token_idx: Tensor,
    ref_pos: Tensor,
    ref_charge: Tensor,
    ref_mask: Tensor,
    ref_atom_name_chars: Tensor,
    ref_element: Tensor,
    d_lm: Tensor,
    v_lm: Tensor,
    pad_info: dict[str, Any],
    r_l: Tensor | None = None,  # this and the next two are for diffusion
    s: Any = None,
    z: Tensor | None = None,
    p_lm: Any = None,
    c_l: Any = None,
    inplace_safe: bool = False,
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    owners, p, c = atom_to_token_idx, p_lm, c_l
    if p is None or c is None:
        reference = ref_pos, ref_charge, ref_mask, ref_element, ref_atom_name_chars
        p, c = encoder.prepare_cache(*reference, owners, d_lm, v_lm, pad_info, r_l, z, inplace_safe)
    q = c
    if r_l is not None:
        c = c.unsqueeze(-3) + encoder.linear_no_bias_s(encoder.layernorm_s(s))[..., owners, :]
        q = c + encoder.linear_no_bias_r(r_l)

    in_windows = sys.modules[type(encoder).__module__].rearrange_qk_to_dense_trunk
    of_queries, of_keys, _ = in_windows(
        encoder.linear_no_bias_cl(c.relu()), encoder.linear_no_bias_cm(c.relu()), -2, -2,
        encoder.n_queries, encoder.n_keys, compute_mask=False,
    )  # fmt: skip
    p = p + of_queries.unsqueeze(-2) + of_keys.unsqueeze(-3)
    p = p + encoder.small_mlp(p)

    q = encoder.atom_transformer(q, c, p, chunk_size=chunk_size)
    tokens = _tokens(owners, int(owners.max()) + 1 if r_l is None else s.shape[-2])
    return tokens.pooled(encoder.linear_no_bias_q, q, 0, fast.is_chosen(encoder)), q, c, p


def _decode(
    decoder: Any,
    atom_to_token_idx: Tensor,
    a: Tensor,
    q_skip: Tensor,
    c_skip: Tensor,
    p_skip: Tensor,
    inplace_safe: bool = False,
    chunk_size: int | None = None,
) -> Tensor:
    q = _tokens(atom_to_token_idx, a.shape[-2]).added_to(q_skip, decoder.linear_no_bias_a(a))
    q = decoder.atom_transformer(
        q, c_skip, p_skip, inplace_safe=inplace_safe, chunk_size=chunk_size
    )
    return atoms.moves(decoder.layernorm_q, decoder.linear_no_bias_out, q)


def _tokens(owners: Tensor, length: int) -> atoms.Tokens:
    return atoms.Tokens(owners.long(), torch.ones_like(owners, dtype=torch.float32), length)


def _fits_encoder(encoder: Any, owners: Tensor, ref_pos: Tensor, **rest: Any) -> bool:
    given = [rest.get(name) is not None for name in ("r_l", "s", "z")]
    return given == [encoder.has_coords] * 3 and _fits_atoms(encoder, owners, ref_pos)


def _fits_atoms(layer: Any, owners: Tensor, x: Tensor) -> bool:
    return owners.dim() == 1 and len(owners) > 0 and diffusion.fits(layer, x)


def _denoiser_example(denoiser: Any, draw: Draw) -> dict[str, Any]:
    features = _encoder_example(denoiser.atom_attention_encoder, draw)
    x, s, z = (features.pop(name) for name in ("r_l", "s", "z"))
    features["relp"] = _pairs_example(denoiser.diffusion_conditioning, draw)["relp_feature"][0]
    return {
        "x_noisy": denoiser.sigma_data * x,
        "t_hat_noise_level": denoiser.sigma_data * draw.normal(len(x)).exp(),
        "input_feature_dict": features,
        "s_inputs": draw.single(denoiser.c_s_inputs)[0],
        "s_trunk": s[0],
        "z_trunk": z[0],
        **dict.fromkeys(("pair_z", "p_lm", "c_l")),
    }


def _pairs_example(layer: Any, draw: Draw) -> dict[str, Any]:
    features = draw.pair(layer.relpe.linear_no_bias.in_features)
    return {"relp_feature": features, "z_trunk": draw.pair(layer.c_z)}


def _windows_of(layer: Any, owners: Tensor) -> tuple[int, int, int]:
    return -(-len(owners) // layer.n_queries), layer.n_queries, layer.n_keys


def _encoder_example(encoder: Any, draw: Draw) -> dict[str, Any]:
    owners = atoms.example_owners(draw.length)
    count, windows = len(owners), _windows_of(encoder, owners)
    call = {
        "atom_to_token_idx": owners,
        "ref_pos": draw.normal(count, 3),
        "ref_charge": draw.normal(count),
        "ref_mask": draw.mask(count),
        "ref_atom_name_chars": draw.normal(count, *atoms.NAME),
        "ref_element": draw.normal(count, encoder.input_feature["ref_element"]),
        "d_lm": draw.normal(*windows, 3),
        "v_lm": draw.mask(*windows)[..., None],
        "pad_info": {"mask_trunked": draw.mask(*windows)},
    }
    if not encoder.has_coords:
        return call
    call |= {"r_l": draw.normal(diffusion.SAMPLES, count, 3)}
    return call | {"s": draw.single(encoder.c_s)[:1], "z": draw.pair(encoder.c_z)[:1]}


def _decoder_example(decoder: Any, draw: Draw) -> dict[str, Any]:
    owners = atoms.example_owners(draw.length)
    return {
        "atom_to_token_idx": owners,
        "a": draw.tokens(diffusion.SAMPLES, draw.length, decoder.c_token),
        "q_skip": draw.tokens(diffusion.SAMPLES, len(owners), decoder.c_atom),
        "c_skip": draw.tokens(1, len(owners), decoder.c_atom),
        "p_skip": draw.tokens(1, *_windows_of(decoder, owners), decoder.c_atompair),
    }

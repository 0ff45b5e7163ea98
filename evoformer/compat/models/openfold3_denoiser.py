"""What lies around OpenFold3's transformers: its scaling, conditioning, encoder and decoder.

As in the transformers, atoms that are padding get other values, which the denoiser then zeroes.
"""

from typing import Any

import torch
from torch import Tensor

from evoformer.compat.models import atoms, diffusion, fast, pairs, scaling
from evoformer.compat.models.replacement import BATCH, Draw, Replacement

Batch = dict[str, Any]

_MEAN_EPS = 1e-9
_DENOISER_CALLS = (
    *("diffusion_conditioning", "atom_attn_enc", "layer_norm_s", "linear_s"),
    *("diffusion_transformer", "layer_norm_a", "atom_attn_dec"),
)
_ENCODER_CALLS = (
    *("ref_atom_feature_embedder", "noisy_position_embedder", "relu", "linear_l", "linear_m"),
    *("pair_mlp", "atom_transformer", "linear_q.0"),
)
# The others are called too, but on blocks, so they must be ones that we know.
_CONDITIONING_CALLS = (
    *("layer_norm_s", "linear_s", "fourier_emb", "layer_norm_n", "linear_n", "transition_s"),
    "chunk_size_tuner",
)


def replacements(denoiser: str, layers: str) -> tuple[Replacement, ...]:
    common: dict[str, Any] = {"is_block": True, "has_gradients": False}
    of_atoms = f"{layers}.sequence_local_atom_attention"
    return (
        Replacement(
            denoiser, ("DiffusionModule",), _denoise, _denoiser_example,
            lambda denoiser, batch, xl_noisy, t, **_: diffusion.fits(denoiser, xl_noisy, t),
            called=_DENOISER_CALLS, stream=lambda _, xl_noisy, **__: xl_noisy, **common,
        ),
        Replacement(
            f"{layers}.diffusion_conditioning", ("DiffusionConditioning",), _condition,
            _conditioning_example, _fits_conditioning, called=_CONDITIONING_CALLS,
            stream=lambda _, zij_trunk, **__: zij_trunk, **common,
        ),
        Replacement(
            of_atoms, ("AtomAttentionEncoder",), _encode, _encoder_example,
            lambda encoder, batch, **_: diffusion.fits(encoder, batch["ref_pos"]),
            lambda encoder: atoms.check_encoder(encoder.c_token), _ENCODER_CALLS,
            stream=lambda batch, **_: batch["ref_pos"], **common,
        ),
        Replacement(
            of_atoms, ("AtomAttentionDecoder",), _decode, _decoder_example,
            lambda decoder, batch, ai, **_: diffusion.fits(decoder, ai),
            lambda decoder: atoms.check_decoder(decoder.layer_norm),
            ("linear_q_in", "atom_transformer", "linear_q_out"),
            stream=lambda _, ai, **__: ai, **common,
        ),
    )  # fmt: skip


def _denoise(
    denoiser: Any,
    batch: Batch,
    xl_noisy: Tensor,
    token_mask: Tensor,
    atom_mask: Tensor,
    t: Tensor,
    si_input: Tensor,
    si_trunk: Tensor,
    zij_trunk: Tensor,
    use_conditioning: bool,
    chunk_size: int | None = None,
    use_high_precision_attention: bool = False,
    _mask_trans: bool = True,
) -> Tensor:
    option = {"use_high_precision_attention": use_high_precision_attention}

    def network(r: Tensor) -> Any:
        trunk = si_input, si_trunk, zij_trunk
        s, z = denoiser.diffusion_conditioning(batch, t, *trunk, use_conditioning, chunk_size)
        a, *of_atoms = denoiser.atom_attn_enc(batch, r, si_trunk, z, **option)
        a = a + denoiser.linear_s(denoiser.layer_norm_s(s))
        a = denoiser.diffusion_transformer(a, s, z, token_mask, _mask_trans=_mask_trans, **option)
        return denoiser.atom_attn_dec(batch, denoiser.layer_norm_a(a), *of_atoms, **option)

    return scaling.denoised(network, xl_noisy, t, denoiser.sigma_data, atom_mask)


def _condition(
    layer: Any,
    batch: Batch,
    t: Tensor,
    si_input: Tensor,
    si_trunk: Tensor,
    zij_trunk: Tensor,
    use_conditioning: bool = True,  # which `fits` asks for
) -> tuple[Tensor, Tensor]:
    real = batch["token_mask"]
    bins, sizes = _relative_bins(layer, batch)

    def condition(z: Tensor, bins: Tensor, keep: Tensor) -> Tensor:
        parts = [z]
        for index, size in enumerate(sizes):
            parts.append(bins[..., index, None] == torch.arange(size, device=z.device))
        return pairs.conditioned(
            parts, layer.layer_norm_z, layer.linear_z, layer.transition_z, mask=keep[..., 0]
        )

    z = pairs.by_rows(condition, zij_trunk, bins, real[..., None, None] * real[..., None, :, None])
    noise = layer.fourier_emb((t / layer.sigma_data).log()[..., None] / 4)
    s = layer.linear_s(layer.layer_norm_s(torch.cat([si_trunk, si_input], -1)))
    s = s + layer.linear_n(layer.layer_norm_n(noise))[..., None, :]
    for transition in layer.transition_s:
        s = s + transition(s, mask=real)
    return s, z


def _relative_bins(layer: Any, batch: Batch) -> tuple[Tensor, list[int]]:
    """Which one is set in each of the encoding's parts, and their sizes."""

    def offsets(name: str) -> Tensor:
        numbers: Tensor = batch[name].int()
        return numbers[..., :, None] - numbers[..., None, :]

    def binned(name: str, is_related: Tensor, most: int) -> Tensor:
        return (offsets(name).clamp(-most, most) + most).where(is_related, 2 * most + 1)

    near, copies = layer.max_relative_idx, layer.max_relative_chain
    in_chain, in_entity = offsets("asym_id") == 0, offsets("entity_id") == 0
    parts = [
        binned("residue_index", in_chain, near),
        binned("token_index", in_chain & (offsets("residue_index") == 0), near),
        (~in_entity).int(),
        binned("sym_id", in_entity, copies),
    ]
    return torch.stack(parts, -1), [2 * near + 2, 2 * near + 2, 1, 2 * copies + 2]


def _fits_conditioning(layer: Any, batch: Batch, zij_trunk: Tensor, **rest: Any) -> bool:
    """Versions differ in how they number a cyclic chain."""
    is_plain = rest.get("use_conditioning", True) and diffusion.fits(layer, zij_trunk)
    is_plain = is_plain and zij_trunk.shape[:-2] == batch["residue_index"].shape
    return is_plain and (batch.get("cyclic_mask") is None or not batch["cyclic_mask"].any())


def _encode(
    encoder: Any,
    batch: Batch,
    atom_mask: Tensor | None = None,  # before 0.4
    rl: Tensor | None = None,
    si_trunk: Tensor | None = None,
    zij_trunk: Tensor | None = None,
    use_high_precision_attention: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tokens = _tokens(batch, atom_mask)
    q, c, p = encoder.get_atom_reps(batch, rl, si_trunk, zij_trunk)
    q = encoder.atom_transformer(
        q, c, p, tokens.shares, use_high_precision_attention=use_high_precision_attention
    )
    a = tokens.pooled(encoder.linear_q[0], q, _MEAN_EPS, fast.is_chosen(encoder))
    return a, q.float(), c, p


def _decode(
    decoder: Any,
    batch: Batch,
    ai: Tensor,
    ql: Tensor,
    cl: Tensor,
    plm: Tensor,
    atom_mask: Tensor | None = None,  # before 0.4
    use_high_precision_attention: bool = False,
) -> Tensor:
    tokens = _tokens(batch, atom_mask)
    is_read = tokens.shares * batch["token_mask"].gather(-1, tokens.owners)
    q = tokens._replace(shares=is_read).added_to(ql, decoder.linear_q_in(ai))
    q = decoder.atom_transformer(
        q, cl, plm, tokens.shares, use_high_precision_attention=use_high_precision_attention
    )
    return atoms.moves(decoder.layer_norm, decoder.linear_q_out, q)


def _tokens(batch: Batch, real: Tensor | None) -> atoms.Tokens:
    length = batch["token_mask"].shape[-1]
    owners = batch["atom_to_token_index"].long().clamp(0, length - 1)
    return atoms.Tokens(owners, batch["atom_mask"] if real is None else real, length)


def _denoiser_example(denoiser: Any, draw: Draw) -> dict[str, Any]:
    call = _conditioning_example(denoiser.diffusion_conditioning, draw)
    of_atoms = _encoder_example(denoiser.atom_attn_enc, draw)
    call["batch"] |= of_atoms["batch"]
    call |= {name: call["batch"][name] for name in ("token_mask", "atom_mask")}
    sigma = denoiser.sigma_data
    return call | {"xl_noisy": sigma * of_atoms["rl"], "t": sigma * call["t"]}


def _conditioning_example(layer: Any, draw: Draw) -> dict[str, Any]:
    def numbers(spread: float) -> Tensor:
        return (spread * draw.normal(BATCH, 1, draw.length)).long()

    batch = {name: numbers(1.5) for name in ("asym_id", "entity_id", "sym_id")}
    batch |= {"residue_index": numbers(2) ** 3, "token_index": numbers(layer.max_relative_idx)}
    return {
        "batch": batch | {"token_mask": draw.mask(BATCH, draw.length)[:, None]},
        "t": draw.normal(BATCH, 1).exp(),
        "si_input": draw.single(layer.c_s_input)[:, None],
        "si_trunk": draw.single(layer.c_s)[:, None],
        "zij_trunk": draw.pair(layer.c_z)[:, None],
        "use_conditioning": True,
    }


def _atoms_example(draw: Draw) -> dict[str, Any]:
    owners = atoms.example_owners(draw.length)
    batch = {"atom_to_token_index": owners, "num_atoms_per_token": owners.bincount()}
    batch |= {"ref_space_uid": owners, "atom_mask": torch.ones_like(owners, dtype=torch.float32)}
    batch["token_mask"] = batch["atom_mask"][: draw.length]
    batch = {name: feature.repeat(BATCH, 1, 1) for name, feature in batch.items()}
    return {"batch": batch, "atom_mask": batch["atom_mask"]}


def _encoder_example(encoder: Any, draw: Draw) -> dict[str, Any]:
    call, embedder = _atoms_example(draw), encoder.ref_atom_feature_embedder
    shape = call["atom_mask"].shape
    sizes = {"pos": (3,), "charge": (), "mask": (), "atom_name_chars": atoms.NAME}
    sizes["element"] = (embedder.linear_ref_element.in_features,)
    call["batch"] |= {f"ref_{name}": draw.normal(*shape, *size) for name, size in sizes.items()}
    if noisy := encoder._modules.get("noisy_position_embedder"):
        call["rl"] = draw.normal(BATCH, diffusion.SAMPLES, shape[-1], 3)
        call["si_trunk"] = draw.single(noisy.linear_s.in_features)[:, None]
        call["zij_trunk"] = draw.pair(noisy.linear_z.in_features)[:, None]
    return call


def _decoder_example(decoder: Any, draw: Draw) -> dict[str, Any]:
    call, layer = _atoms_example(draw), decoder.atom_transformer.blocks[0].attention_pair_bias
    count, (channels, of_tokens) = call["atom_mask"].shape[-1], decoder.linear_q_in.weight.shape
    windows = -(-count // layer.n_query), layer.n_query, layer.n_key
    return call | {
        "ai": draw.tokens(BATCH, diffusion.SAMPLES, draw.length, of_tokens),
        "ql": draw.tokens(BATCH, diffusion.SAMPLES, count, channels),
        "cl": draw.tokens(BATCH, 1, count, channels),
        "plm": draw.tokens(BATCH, 1, *windows, layer.c_z),
    }

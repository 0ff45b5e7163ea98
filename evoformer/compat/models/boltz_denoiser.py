"""Boltz's and BoltzGen's whole denoiser. Only here is it plain what the samples share."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from evoformer.compat import OUR_PREFIX
from evoformer.compat.models import (
    atoms,
    boltz_conditioning,
    diffusion,
    fast,
    fused,
    pairs,
    settings,
)
from evoformer.compat.models.diffusion import WINDOW
from evoformer.compat.models.replacement import BATCH, Draw, Replacement, Unserved

_ENCODER, _DECODER = "atom_attention_encoder", "atom_attention_decoder"
_CALLED = (
    *("single_conditioner", "s_to_a_linear", "a_norm", "pairwise_conditioner"),
    *(f"{_ENCODER}.{name}" for name in ("encoding_3d", "r_to_q_trans", "atom_to_token_trans.0")),
    *(f"{_DECODER}.{name}" for name in ("a_to_q_trans", "atom_feat_to_atom_pos_update.1")),
    f"{_DECODER}.res_type_predictor",
)
_BIASES = "atom_enc_bias", "token_trans_bias", "atom_dec_bias"
_MEAN_EPS = 1e-6
_UNUSED_INPUTS = 7  # zeros that follow an atom's position in Boltz-1
_KEPT = f"{OUR_PREFIX}conditioning"  # in Boltz-1's cache


def replacement(module: str) -> Replacement:
    return Replacement(
        module, ("DiffusionModule",), _denoise, _example, _fits, _check, _CALLED,
        is_block=True, has_gradients=False,
    )  # fmt: skip


def replacement_in_boltz1(module: str) -> Replacement:
    return Replacement(
        module, ("DiffusionModule",), _denoise_first, _first_example, _fits_first, _check_first,
        _CALLED, is_block=True, has_gradients=False,
    )  # fmt: skip


def _transformers(denoiser: Any) -> tuple[Any, Any, Any]:
    return (
        denoiser.atom_attention_encoder.atom_encoder.diffusion_transformer,
        denoiser.token_transformer,
        denoiser.atom_attention_decoder.atom_decoder.diffusion_transformer,
    )


def _stack_of(transformer: Any) -> diffusion.Stack:
    def conditioned(name: str, half: Any) -> dict[str, Any]:
        norm = half.adaln
        parts = diffusion.conditioned(name, norm.a_norm, norm.s_norm, norm.s_scale, norm.s_bias)
        return parts | {f"{name}_output": half.output_projection[0]}

    def layer_of(layer: Any) -> dict[str, Any]:
        heads, transition = layer.pair_bias_attn, layer.transition
        up, swish = fused.halves(transition.swish_gate[0])
        linears = {"q": heads.proj_q, "k": heads.proj_k, "v": heads.proj_v, "gate": heads.proj_g}
        linears |= {"out": heads.proj_o, "up": up, "swish": swish}
        linears |= {"factor": transition.a_to_b, "down": transition.b_to_a}
        return linears | conditioned("attention", layer) | conditioned("transition", transition)

    heads = transformer.layers[0].pair_bias_attn.num_heads
    return diffusion.Stack([layer_of(layer) for layer in transformer.layers], heads)


def _transform(
    transformer: Any,
    is_fast: bool,
    x: Tensor,
    s: Tensor,
    bias: Tensor,
    keep: Tensor,
    keys: Tensor | None = None,
) -> Tensor:
    """x is [batch, samples, tokens, channels], and `keep` [batch, windows, keys]."""
    stack = _stack_of(transformer)._replace(is_fast=is_fast)
    mask = (keep.float() - 1) * transformer.layers[0].pair_bias_attn.inf
    pair = bias.reshape(len(x), 1, x.shape[2], keep.shape[2], -1)
    keys = None if keys is None else keys[:, None]
    return diffusion.run(stack, x, s, pair, mask=mask[:, None], keys=keys)


def _windows(to_keys: Callable[[Tensor], Tensor], real: Tensor) -> tuple[Tensor, Tensor]:
    """Which keys are real, and their indices. `to_keys` is a product, but exact on single bytes."""
    numbers = torch.arange(1, real.shape[1] + 1, device=real.device).expand(real.shape)
    columns = [real.float(), *((numbers >> bits & 255).float() for bits in (0, 8, 16))]
    keep, low, middle, high = to_keys(torch.stack(columns, -1)).float().unbind(-1)
    return keep, (low + 256 * (middle + 256 * high)).int() - 1


def _denoise(
    denoiser: Any,
    s_inputs: Tensor,
    s_trunk: Tensor,
    r_noisy: Tensor,
    times: Tensor,
    feats: dict[str, Any],
    diffusion_conditioning: dict[str, Any],
    multiplicity: int = 1,
) -> Any:
    decoder = denoiser.atom_attention_decoder
    update, a, q, tokens = _step(
        denoiser, s_inputs, s_trunk, r_noisy, times, feats, diffusion_conditioning, multiplicity
    )
    if not hasattr(decoder, "predict_res_type"):  # Boltz's has no such choice
        return update
    types = None
    if decoder.predict_res_type:
        real = tokens._replace(shares=feats["atom_pad_mask"][:, None].float())
        types = decoder.res_type_predictor(real.sums(q)).flatten(0, 1)
    return {"r_update": update, "token_a": a, "res_type": types}


def _denoise_first(
    denoiser: Any,
    s_inputs: Tensor,
    s_trunk: Tensor,
    z_trunk: Tensor,
    r_noisy: Tensor,
    times: Tensor,
    relative_position_encoding: Tensor,
    feats: dict[str, Any],
    multiplicity: int = 1,
    model_cache: dict[str, Any] | None = None,
) -> dict[str, Tensor]:
    """Boltz-1's also finds its conditioning, and keeps it in any cache."""
    cache = {} if model_cache is None else model_cache
    if not cache:
        z = denoiser.pairwise_conditioner(z_trunk, relative_position_encoding)
        cache.update(_filled_cache(denoiser, s_trunk, z, feats))
        del z
    r_noisy = nn.functional.pad(r_noisy, (0, _UNUSED_INPUTS))
    update, a, _, _ = _step(
        denoiser, s_inputs, s_trunk, r_noisy, times, feats, cache[_KEPT], multiplicity
    )
    return {"r_update": update, "token_a": a}


def _filled_cache(denoiser: Any, s: Tensor, z: Tensor, feats: dict[str, Any]) -> dict[str, Any]:
    """With Boltz-2's conditioning, and with views of it, from which Boltz-1's code could go on."""
    own: dict[str, Any] = {}
    # The encoder embeds the atoms only on its way to a step. Autocast would round their numbers.
    with torch.autocast(s.device.type, enabled=False):
        nowhere = torch.zeros_like(feats["ref_pos"])
        denoiser.atom_attention_encoder(feats, s.float(), z.float(), nowhere, 1, own)
    embedded = {name: own["atomencoder"][name] for name in ("q", "c", "p", "to_keys")}
    given = dict(embedded)
    for name, transformer in zip(_BIASES, _transformers(denoiser), strict=True):
        given[name] = pairs.biases(_projections(transformer), z if "token" in name else given["p"])
    layers = (
        given["token_trans_bias"].movedim(-1, 1).chunk(len(denoiser.token_transformer.layers), 1)
    )
    cache = {f"layer_{index}": {"z": bias} for index, bias in enumerate(layers)}
    return cache | {"atomencoder": embedded, _KEPT: given}


def _projections(transformer: Any) -> list[Any]:
    return [layer.pair_bias_attn.proj_z for layer in transformer.layers]


def _step(
    denoiser: Any,
    s_inputs: Tensor,
    s_trunk: Tensor,
    r_noisy: Tensor,
    times: Tensor,
    feats: dict[str, Any],
    given: dict[str, Any],
    multiplicity: int,
) -> tuple[Tensor, Tensor, Tensor, atoms.Tokens]:
    """The update, and the last state of the tokens and of the atoms."""
    encoder, decoder = denoiser.atom_attention_encoder, denoiser.atom_attention_decoder
    is_fast = fast.is_chosen(denoiser)
    first, middle, last = [partial(_transform, t, is_fast) for t in _transformers(denoiser)]
    batch, in_float32 = len(s_trunk), partial(torch.autocast, s_trunk.device.type, enabled=False)
    by_sample = partial(torch.unflatten, dim=0, sizes=(batch, -1))

    levels = 1 if times.stride(0) == 0 else multiplicity
    s_trunk, s_inputs = (single.repeat_interleave(levels, 0) for single in (s_trunk, s_inputs))
    times = times[: batch * levels]
    with fast.exact_phases(denoiser):
        s = denoiser.single_conditioner(times=times, s_trunk=s_trunk, s_inputs=s_inputs)[0]
    s = by_sample(s)
    c, windows = given["c"].float()[:, None], _windows(given["to_keys"], feats["atom_pad_mask"])
    shares, owners = feats["atom_to_token"][:, None].max(-1)
    tokens = atoms.Tokens(owners, shares.float(), s.shape[2])

    with in_float32():
        if "encoding_3d" in encoder._modules:
            r_noisy = torch.cat([r_noisy, encoder.encoding_3d(r_noisy)], -1)
        q = given["q"].float()[:, None] + by_sample(encoder.r_to_q_trans(r_noisy))
    q = first(q, c, given["atom_enc_bias"], *windows)
    a = tokens.pooled(encoder.atom_to_token_trans[0], q, _MEAN_EPS) + denoiser.s_to_a_linear(s)
    a = middle(a, s, given["token_trans_bias"], feats["token_pad_mask"][:, None])
    a = denoiser.a_norm(a)
    q = last(tokens.added_to(q, decoder.a_to_q_trans(a)), c, given["atom_dec_bias"], *windows)
    with in_float32():
        norm, linear = decoder.atom_feat_to_atom_pos_update
        return atoms.moves(norm, linear, q).flatten(0, 1), a.flatten(0, 1), q, tokens


def _fits(denoiser: Any, s_inputs: Tensor, **rest: Any) -> bool:
    biases = map(rest["diffusion_conditioning"].get, _BIASES)
    return _fits_step(denoiser, [s_inputs, *biases], **rest)


def _fits_first(denoiser: Any, s_inputs: Tensor, **rest: Any) -> bool:
    """Not from a cache that the model's own code has filled."""
    cache = rest.get("model_cache")
    return (not cache or _KEPT in cache) and _fits_step(
        denoiser, [s_inputs, rest["z_trunk"]], **rest
    )


def _fits_step(
    denoiser: Any, constants: list[Any], r_noisy: Tensor, times: Tensor, **rest: Any
) -> bool:
    if not diffusion.fits(denoiser, r_noisy, *constants):
        return False
    samples = len(constants[0]) * rest.get("multiplicity", 1)
    return r_noisy.dim() == 3 and times.shape == (samples,) and len(r_noisy) == samples > 0


def _check(denoiser: Any) -> None:
    encoder, decoder = denoiser.atom_attention_encoder, denoiser.atom_attention_decoder
    settings.expect(encoder, structure_prediction=True)
    atoms.check_decoder(decoder.atom_feat_to_atom_pos_update[0])
    for windows in encoder.atom_encoder, decoder.atom_decoder:
        keys = denoiser.atoms_per_window_keys
        settings.expect(windows, attn_window_queries=WINDOW, attn_window_keys=keys)
    for index, transformer in enumerate(_transformers(denoiser)):
        stack, like = _stack_of(transformer), transformer.layers[0].pair_bias_attn
        diffusion.check(stack, has_windows=index != 1)
        for layer in transformer.layers:
            heads = layer.pair_bias_attn
            width = len(heads.proj_q.weight) / stack.heads
            settings.expect(heads, num_heads=stack.heads, head_dim=width, inf=like.inf)
            last = layer._modules.get("post_lnorm", nn.Identity())
            if type(last) is not nn.Identity or getattr(heads, "use_qk_norm", False):
                raise Unserved("its layers have more norms than ours")


def _check_first(denoiser: Any) -> None:
    _check(denoiser)
    for transformer in _transformers(denoiser):
        pairs.check_biases(_projections(transformer))
        for layer in transformer.layers:
            settings.expect(layer.pair_bias_attn, initial_norm=False)


def _example(denoiser: Any, draw: Draw) -> dict[str, Any]:
    encoder, call = denoiser.atom_attention_encoder, _any_example(denoiser, draw)
    count, keys = call["r_noisy"].shape[1], denoiser.atoms_per_window_keys
    home = sys.modules[type(encoder).__module__]
    matrix = home.get_indexing_matrix(count // WINDOW, WINDOW, keys, "cpu")

    def to_keys(x: Tensor) -> Tensor:
        windows: Tensor = home.single_to_keys(x, matrix.to(x), WINDOW, keys)
        return windows

    given: dict[str, Any] = {"to_keys": to_keys}
    given |= {n: draw.tokens(BATCH, count, encoder.r_to_q_trans.out_features) for n in "qc"}
    for name, transformer in zip(_BIASES, _transformers(denoiser), strict=True):
        shape = (draw.length,) * 2 if "token" in name else (count // WINDOW, WINDOW, keys)
        planes = len(transformer.layers) * transformer.layers[0].pair_bias_attn.num_heads
        given[name] = draw.normal(BATCH, *shape, planes)
    return call | {"diffusion_conditioning": given}


def _first_example(denoiser: Any, draw: Draw) -> dict[str, Any]:
    encoder, call = denoiser.atom_attention_encoder, _any_example(denoiser, draw)
    real = call["feats"]["atom_pad_mask"]
    call["feats"] |= boltz_conditioning.example_reference(encoder, draw, real, scalars=5)
    channels = encoder.z_to_p_trans[1].in_features
    return call | {name: draw.pair(channels) for name in ("z_trunk", "relative_position_encoding")}


def _any_example(denoiser: Any, draw: Draw) -> dict[str, Any]:
    feats, samples = boltz_conditioning.example_features(draw), diffusion.SAMPLES
    single = len(denoiser.a_norm.weight) // 2
    return {
        "s_inputs": draw.single(len(denoiser.single_conditioner.norm_single.weight) - single),
        "s_trunk": draw.single(single),
        "r_noisy": draw.normal(BATCH * samples, *feats["ref_pos"].shape[1:]),
        "times": draw.normal(BATCH * samples),
        "feats": feats,
        "multiplicity": samples,
    }

"""OpenFold3."""

import sys
from typing import Any

import torch
from torch import Tensor

from evoformer.compat.models import (
    diffusion,
    fast,
    fused,
    lineage,
    openfold3_denoiser,
    samplers,
    settings,
)
from evoformer.compat.models.diffusion import WINDOW
from evoformer.compat.models.replacement import BATCH, Adapter, Draw, Replacement
from evoformer.compat.replay import roles

_MODEL = "openfold3.core.model"
_TEMPLATES = f"{_MODEL}.latent.template_module"
_DIFFUSION = f"{_MODEL}.structure.diffusion_module"
_MULTIPLICATION = f"{_MODEL}.layers.triangular_multiplicative_update"


def _transition_of(layer: Any) -> fused.Fused:
    if "swiglu" in layer._modules:
        gate, up = layer.swiglu.linear_a, layer.swiglu.linear_b
        return fused.transition(layer.layer_norm, up, gate, layer.linear_out)
    inner = layer.transition_mlp
    return fused.transition(layer.layer_norm, inner.layers[0][0], None, inner.linear_out)


def _transition(layer: Any, x: Tensor, mask: Tensor | None = None) -> Tensor:
    return fused.masked_update(_transition_of(layer), x, mask)


def _check_transition(layer: Any) -> None:
    settings.expect_taken(_transition_of(layer), layer.layer_norm)


def _check_block(block: Any) -> None:
    lineage.check_triangles(block)
    _check_transition(block.pair_transition)
    settings.expect(block.ps_dropout_row_layer, batch_dim=[-3])


def _block(
    block: Any, z: Tensor, pair_mask: Tensor, inplace_safe: bool = False, _mask_trans: bool = True
) -> Tensor:
    def dropout() -> Tensor | None:
        layer = block.ps_dropout_row_layer
        return fused.shared_dropout(layer, z) if layer.dropout.training else None

    for layer in block.tri_mul_out, block.tri_mul_in:
        mask = None if inplace_safe else dropout()
        z = fused.added(
            lineage.multiplication_of(layer), z, pair_mask, inplace_safe, update_mask=mask
        )
    starting = lineage.attention_of(block.tri_att_start)
    z = fused.added(starting, z, pair_mask, inplace_safe, update_mask=dropout())

    # The block transposes z for its second attention, but not the pair bias.
    ending, mask = lineage.attention_of(block.tri_att_end), dropout()
    z = fused.added(
        ending._replace(is_transposed=not ending.is_transposed), z, pair_mask, inplace_safe,
        update_mask=None if mask is None else mask.transpose(-3, -2), is_bias_transposed=True,
    )  # fmt: skip

    mask = pair_mask.unsqueeze(-1) if _mask_trans else None
    if mask is not None and not inplace_safe:
        z = z.to(torch.promote_types(z.dtype, mask.dtype))
    return fused.added(
        _transition_of(block.pair_transition), z, None, inplace_safe, update_mask=mask
    )


def _stack_of(transformer: Any) -> diffusion.Stack:
    def conditioned(name: str, norm: Any) -> dict[str, Any]:
        parts = norm.layer_norm_a, norm.layer_norm_s, norm.linear_g, norm.linear_s
        return diffusion.conditioned(name, *parts)

    def layer_of(block: Any) -> dict[str, Any]:
        first, second = block.attention_pair_bias, block.conditioned_transition
        layer = lineage.projections_of(first.mha) | conditioned("transition", second.layer_norm)
        if block.use_cross_attention:
            layer |= conditioned("attention", first.layer_norm_a_q)
            layer |= conditioned("key", first.layer_norm_a_k)
        else:
            layer |= conditioned("attention", first.layer_norm_a)
        # Later versions have one norm for all the blocks.
        pair = diffusion.after_norm(first._modules.get("layer_norm_z"), first.linear_z)
        layer |= {"swish": second.swiglu.linear_a, "up": second.swiglu.linear_b, "pair": pair}
        layer |= {"attention_output": first.linear_ada_out, "transition_output": second.linear_g}
        return layer | {"down": second.linear_out}

    heads = transformer.blocks[0].attention_pair_bias.mha.no_heads
    layers = [layer_of(block) for block in transformer.blocks]
    return diffusion.Stack(layers, heads, is_fast=fast.is_chosen(transformer))


def _transformer(
    transformer: Any,
    a: Tensor,
    s: Tensor,
    z: Tensor,
    mask: Tensor | None = None,
    use_high_precision_attention: bool = False,  # which is float32
    _mask_trans: bool = True,
) -> Tensor:
    """Atoms that are padding get other values than the model's, which its callers then zero."""
    block, layer = transformer.blocks[0], transformer.blocks[0].attention_pair_bias
    if "layer_norm_z" in transformer._modules:
        z = transformer.layer_norm_z(z)
    if "layer_norm_z" in layer._modules:
        z = diffusion.standardised(z, layer.layer_norm_z)
    keep, keys = None if mask is None else mask.unsqueeze(-2), None
    if block.use_cross_attention:
        real = a.new_ones(a.shape[-2]) if mask is None else mask
        numbers = torch.arange(1, a.shape[-2] + 1, device=a.device, dtype=torch.float32)
        in_windows = sys.modules[type(layer).__module__].convert_single_rep_to_blocks
        _, keys, pairs = in_windows(
            numbers.expand(real.shape)[..., None], WINDOW, layer.n_key, real
        )
        keys, keep, z = keys[..., 0].int() - 1, pairs.amax(-2), z.flatten(-4, -3)
    return diffusion.run(
        _stack_of(transformer), a, s, z.float(), keys=keys,
        mask=None if keep is None else (keep - 1) * layer.inf,
        update_mask=mask if _mask_trans else None,
    )  # fmt: skip


def _check_transformer(transformer: Any) -> None:
    stack, first = _stack_of(transformer), transformer.blocks[0]
    diffusion.check(stack, first.use_cross_attention)
    for block in transformer.blocks:
        layer, like = block.attention_pair_bias, first.attention_pair_bias
        width = len(layer.mha.linear_q.weight) / stack.heads
        settings.expect(layer.mha, no_heads=stack.heads, c_hidden=width)
        settings.expect(layer, inf=like.inf)
        if block.use_cross_attention:
            settings.expect(layer, n_query=WINDOW, n_key=like.n_key)
        if "layer_norm_z" in layer._modules:
            settings.expect_norms(like.layer_norm_z, layer.layer_norm_z)


def _transformer_example(transformer: Any, draw: Draw) -> dict[str, Any]:
    block, layer = transformer.blocks[0], transformer.blocks[0].attention_pair_bias
    a, s = diffusion.example(draw, layer.c_q, layer.c_s)
    if block.use_cross_attention:
        z = draw.tokens(BATCH, -(-draw.length // WINDOW), WINDOW, layer.n_key, layer.c_z)
        mask = torch.ones(BATCH, draw.length, device="cpu")
    else:
        s, z, mask = s[:, :1], draw.pair(layer.c_z), draw.mask(BATCH, draw.length)
    return {"a": a, "s": s, "z": z[:, None], "mask": mask[:, None]}


ADAPTER = Adapter(
    (
        lineage.multiplication(_MULTIPLICATION),
        lineage.multiplication(_MULTIPLICATION, lineage.FUSED_MULTIPLICATIONS),
        lineage.triangle_attention(f"{_MODEL}.layers.triangular_attention"),
        lineage.biased_attention(f"{_MODEL}.primitives.attention"),
        lineage.layer_norm(f"{_MODEL}.primitives.normalization", "LayerNorm"),
        *(
            Replacement(
                f"{_MODEL}.layers.transition",
                (name,),
                _transition,
                lambda layer, draw: {"x": draw.pair(layer.c_in), "mask": draw.pair_mask()},
                lineage.fits_tokens,
                _check_transition,
            )
            for name in ("SwiGLUTransition", "ReLUTransition")
        ),
        Replacement(
            f"{_MODEL}.layers.diffusion_transformer",
            ("DiffusionTransformer",),
            _transformer,
            _transformer_example,
            lambda transformer, a, s, z, **_: diffusion.fits(transformer, a, s, z),
            _check_transformer,
            called=("layer_norm_z",),
            is_block=True,
            has_gradients=False,
        ),
        *openfold3_denoiser.replacements(_DIFFUSION, f"{_MODEL}.layers"),
        Replacement(
            f"{_MODEL}.latent.base_blocks",
            ("PairBlock",),
            _block,
            lambda block, draw: {
                "z": draw.pair(block.tri_mul_out.c_z),
                "pair_mask": draw.pair_mask(),
            },
            lineage.fits_block,
            _check_block,
            is_block=True,
        ),
    ),
    sources=("openfold3.",),
    roles=(
        roles.Model("openfold3.projects.of3_all_atom.model", "OpenFold3"),
        roles.Block(f"{_MODEL}.latent.pairformer", "PairFormerBlock"),
        roles.TemplateLoop(_TEMPLATES, "TemplatePairStack"),
        roles.Template(_TEMPLATES, "TemplatePairBlock", "_forward_single_template"),
        roles.Sampler(_DIFFUSION, "SampleDiffusion", steps="noise_schedule"),
        roles.Denoiser(_DIFFUSION, "DiffusionModule", changing=("xl_noisy", "t")),
    ),
    loop=samplers.Loop(_DIFFUSION, "SampleDiffusion", "_sample_rollout", samplers.openfold3),
)

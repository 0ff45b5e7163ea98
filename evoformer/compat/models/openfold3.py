"""OpenFold3."""

from typing import Any

import torch
from torch import Tensor

from evoformer.compat.models import diffusion, fused, lineage, settings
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


def _diffusion_block_of(block: Any) -> diffusion.Block:
    def conditioned(norm: Any, output: Any) -> diffusion.Conditioned:
        scale, shift = norm.linear_g, norm.linear_s
        return diffusion.Conditioned(norm.layer_norm_a, norm.layer_norm_s, scale, shift, output)

    first, second = block.attention_pair_bias, block.conditioned_transition
    linears = {"swish": second.swiglu.linear_a, "up": second.swiglu.linear_b}
    return diffusion.Block(
        conditioned(first.layer_norm_a, first.linear_ada_out),
        conditioned(second.layer_norm, second.linear_g),
        lineage.projections_of(first.mha) | linears | {"down": second.linear_out},
    )


def _diffusion_block(
    block: Any,
    a: Tensor,
    s: Tensor,
    z: Tensor,
    mask: Tensor | None = None,
    use_high_precision_attention: bool = False,  # which is float32
    _mask_trans: bool = True,
) -> Tensor:
    layer = block.attention_pair_bias
    if "layer_norm_z" in layer._modules:  # later versions have one for all blocks
        z = layer.layer_norm_z(z)
    bias, keys = layer.linear_z(z).movedim(-1, -3), None if mask is None else (mask - 1) * layer.inf
    return diffusion.run(
        _diffusion_block_of(block), a, s, bias, keys, mask if _mask_trans else None
    )


def _fits_diffusion(block: Any, a: Tensor, s: Tensor, z: Tensor, **rest: Any) -> bool:
    """Not the atoms' windows."""
    return not block.use_cross_attention and diffusion.fits(block, a, s, z, rest.get("mask"))


def _check_diffusion(block: Any) -> None:
    heads = block.attention_pair_bias.mha
    diffusion.check(_diffusion_block_of(block), heads.no_heads)
    count = len(block.attention_pair_bias.linear_z.weight)
    settings.expect(heads, no_heads=count, c_hidden=len(heads.linear_q.weight) / count)


def _diffusion_example(block: Any, draw: Draw) -> dict[str, Any]:
    layer = block.attention_pair_bias
    a, s = diffusion.example(draw, layer.c_q, layer.c_s)
    mask = draw.mask(BATCH, draw.length)[:, None]
    return {"a": a, "s": s[:, :1], "z": draw.pair(layer.c_z)[:, None], "mask": mask}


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
            ("DiffusionTransformerBlock",),
            _diffusion_block,
            _diffusion_example,
            _fits_diffusion,
            _check_diffusion,
            called=("attention_pair_bias.layer_norm_z", "attention_pair_bias.linear_z"),
            is_block=True,
            has_gradients=False,
        ),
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
)

"""Protenix, and its v2."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from evoformer._torch import precision, routing
from evoformer.compat.models import (
    atoms,
    diffusion,
    fast,
    fused,
    lineage,
    protenix_denoiser,
    samplers,
    settings,
)
from evoformer.compat.models.diffusion import WINDOW
from evoformer.compat.models.replacement import BATCH, Adapter, Draw, Replacement
from evoformer.compat.replay import roles

_MODULES = "protenix.model.modules"
_TRIANGULAR = "protenix.model.triangular"
_BEFORE_1 = "protenix.openfold_local.model"  # where those layers were before version 1
_ABSENT_KEY = -1e10


def _transition_of(layer: Any) -> fused.Fused:
    gate, up = layer.linear_no_bias_a, layer.linear_no_bias_b
    return fused.transition(layer.layernorm1, up, gate, layer.linear_no_bias)


def _transition(layer: Any, x: Tensor) -> Tensor:
    out = fused.update(_transition_of(layer), x)
    return out if layer.training else out.to(torch.promote_types(out.dtype, x.dtype))


def _check_transition(layer: Any) -> None:
    settings.expect_taken(_transition_of(layer), layer.layernorm1)


def _check_block(block: Any) -> None:
    lineage.check_triangles(block)
    _check_transition(block.pair_transition)
    settings.expect(block.dropout_row, batch_dim=[-3])


def _dropout_rate(block: Any) -> Any:
    if hasattr(block, "p_drop"):
        return block.p_drop if block.training else 0
    dropout = block.dropout_row.dropout
    return dropout.p if dropout.training else 0


def _block(
    block: Any, s: Tensor | None, z: Tensor, pair_mask: Tensor | None, inplace_safe: bool = False
) -> tuple[Tensor | None, Tensor]:
    rate = 0 if inplace_safe else _dropout_rate(block)
    layers = [lineage.multiplication_of(layer) for layer in (block.tri_mul_out, block.tri_mul_in)]
    layers += [lineage.attention_of(block.tri_att_start)]
    # The block transposes z for its second attention, which is itself a starting node.
    ending = lineage.attention_of(block.tri_att_end)
    for index, layer in enumerate(
        [*layers, ending._replace(is_transposed=not ending.is_transposed)]
    ):
        dropout = None
        if rate > 0:
            dropout = fused.shared_dropout(partial(functional.dropout, p=rate), z)
            dropout = dropout.transpose(-3, -2) if index == 3 else dropout
        z = fused.added(layer, z, pair_mask, inplace_safe, update_mask=dropout)
    z = fused.added(_transition_of(block.pair_transition), z, None, inplace_safe)
    if block.c_s > 0:
        s = s + block.attention_pair_bias(a=s, s=None, z=z)
        s = s + block.single_transition(s)
    return s, z


def _block_example(block: Any, draw: Draw) -> dict[str, Any]:
    s = draw.single(block.c_s) if block.c_s > 0 else None
    return {"s": s, "z": draw.pair(block.tri_mul_out.c_z), "pair_mask": draw.pair_mask()}


def _attention(
    layer: Any,
    q_x: Tensor,
    kv_x: Tensor,
    attn_bias: Tensor,
    trunked_attn_bias: Tensor | None = None,  # this and the next three are for atoms' windows
    n_queries: int | None = None,
    n_keys: int | None = None,
    inf: float = 0,
    inplace_safe: bool = False,
) -> Tensor:
    q = fused.by_head(layer.linear_q, q_x, layer.num_heads)
    k, v = [fused.by_head(f, kv_x, layer.num_heads) for f in (layer.linear_k, layer.linear_v)]
    bias = attn_bias if attn_bias.dim() == q.dim() else attn_bias.unsqueeze(-3)
    out: Tensor = layer._wrap_up(fused.attend(q, k, v, [None, bias], layer.c_hidden), q_x)
    return out


def _fits_attention(layer: Any, q_x: Tensor, **rest: Any) -> bool:
    """In exact float32, torch's own kernel is the faster."""
    if rest.get("attn_bias") is None or (rest.get("n_queries") and rest.get("n_keys")):
        return False
    is_float32 = q_x.is_cuda and precision.product_dtype(q_x) == torch.float32
    # Dynamo cannot read the setting.
    is_exact = is_float32 and not routing.is_compiling() and not precision.allows_tf32()
    is_narrow = q_x.dtype.itemsize == 2 and precision.autocast_dtype(q_x) is None
    is_plain = q_x.dim() >= 2 and not (is_narrow or is_exact)
    return is_plain and fused.is_worth_attending(q_x, rest["kv_x"], layer.c_hidden)


def _attention_example(layer: Any, draw: Draw) -> dict[str, Any]:
    bias = draw.normal(BATCH, layer.num_heads, draw.length, draw.length)
    return {"q_x": draw.single(layer.c_q), "kv_x": draw.single(layer.c_k), "attn_bias": bias}


def _stack_of(transformer: Any) -> diffusion.Stack:
    def conditioned(name: str, norm: Any) -> dict[str, Any]:
        parts = norm.layernorm_a, norm.layernorm_s, norm.linear_s, norm.linear_nobias_s
        return diffusion.conditioned(name, *parts)

    def layer_of(block: Any) -> dict[str, Any]:
        first, second = block.attention_pair_bias, block.conditioned_transition_block
        layer = lineage.projections_of(first.attention) | conditioned("transition", second.adaln)
        layer |= conditioned("attention", first.layernorm_a)
        layer |= conditioned("key", first.layernorm_kv) if first.cross_attention_mode else {}
        layer |= {"pair": diffusion.after_norm(first.layernorm_z, first.linear_nobias_z)}
        layer |= {"attention_output": first.linear_a_last, "transition_output": second.linear_s}
        layer |= {"swish": second.linear_nobias_a1, "up": second.linear_nobias_a2}
        return layer | {"down": second.linear_nobias_b}

    heads = transformer.blocks[0].attention_pair_bias.attention.num_heads
    layers = [layer_of(block) for block in transformer.blocks]
    return diffusion.Stack(layers, heads, is_chained=True, is_fast=fast.is_chosen(transformer))


def _transformer(
    transformer: Any,
    a: Tensor,
    s: Tensor,
    z: Tensor,
    n_queries: int | None = None,
    n_keys: int | None = None,
    inplace_safe: bool = False,  # it never overwrites its arguments
    enable_efficient_fusion: bool = False,
) -> Tensor:
    stack, norm = _stack_of(transformer), transformer.blocks[0].attention_pair_bias.layernorm_z
    if not (n_queries and n_keys):
        # With that fusion, z has been standardised, and has its channels first.
        z = z.movedim(-3, -1) if enable_efficient_fusion else diffusion.standardised(z, norm)
        return diffusion.run(stack, a, s, z.float())
    keys, is_absent = atoms.centred_windows(a, n_keys)
    pair = diffusion.standardised(z, norm).flatten(-4, -3)
    return diffusion.run(stack, a, s, pair, keys=keys, mask=is_absent * _ABSENT_KEY)


def _fits_transformer(transformer: Any, a: Tensor, s: Tensor, z: Tensor, **rest: Any) -> bool:
    """Atoms, and they alone, have a norm for their keys."""
    has_windows = bool(rest.get("n_queries") and rest.get("n_keys"))
    if has_windows != transformer.blocks[0].attention_pair_bias.cross_attention_mode:
        return False
    if has_windows and (
        rest["n_queries"] != WINDOW or rest["n_keys"] < WINDOW or rest["n_keys"] % 2
    ):
        return False
    return diffusion.fits(transformer, a, s, z) and z.dim() == a.dim() + 1 + has_windows


def _check_transformer(transformer: Any) -> None:
    stack, like = _stack_of(transformer), transformer.blocks[0].attention_pair_bias
    diffusion.check(stack, like.cross_attention_mode)
    for layer in (block.attention_pair_bias for block in transformer.blocks):
        settings.expect(layer, has_s=True)
        settings.expect_norms(like.layernorm_z, layer.layernorm_z)
        settings.expect(
            layer.attention, num_heads=stack.heads, local_attention_method="local_cross_attention",
            c_hidden=len(layer.attention.linear_q.weight) / stack.heads,
        )  # fmt: skip


def _transformer_example(transformer: Any, draw: Draw) -> dict[str, Any]:
    a, s = diffusion.example(draw, transformer.c_a, transformer.c_s)
    if not transformer.blocks[0].attention_pair_bias.cross_attention_mode:
        return {"a": a[:, 0], "s": s[:, 0], "z": draw.pair(transformer.c_z)}
    z = draw.tokens(BATCH, -(-draw.length // WINDOW), WINDOW, 2 * WINDOW, transformer.c_z)
    return {"a": a[:, 0], "s": s[:, 0], "z": z, "n_queries": WINDOW, "n_keys": 2 * WINDOW}


ADAPTER = Adapter(
    (
        lineage.multiplication(f"{_TRIANGULAR}.triangular"),
        lineage.triangle_attention(f"{_TRIANGULAR}.triangular"),
        lineage.biased_attention(f"{_TRIANGULAR}.layers"),
        lineage.layer_norm(f"{_TRIANGULAR}.layers", "OpenFoldLayerNorm"),
        lineage.multiplication(f"{_BEFORE_1}.triangular_multiplicative_update"),
        lineage.triangle_attention(f"{_BEFORE_1}.triangular_attention"),
        lineage.biased_attention(f"{_BEFORE_1}.primitives"),
        Replacement(
            f"{_MODULES}.primitives",
            ("Attention",),
            _attention,
            _attention_example,
            _fits_attention,
            called=(*(f"linear_{letter}" for letter in "qkvgo"), "sigmoid"),
        ),
        Replacement(
            f"{_MODULES}.primitives",
            ("Transition",),
            _transition,
            lambda layer, draw: {"x": draw.pair(layer.c_in)},
            check=_check_transition,
        ),
        Replacement(
            f"{_MODULES}.transformer",
            ("DiffusionTransformer",),
            _transformer,
            _transformer_example,
            _fits_transformer,
            _check_transformer,
            is_block=True,
            has_gradients=False,
        ),
        *protenix_denoiser.replacements(_MODULES),
        Replacement(
            f"{_MODULES}.pairformer",
            ("PairformerBlock",),
            _block,
            _block_example,
            lambda block, s, **rest: lineage.fits_block(block, **rest),
            _check_block,
            called=("attention_pair_bias", "single_transition"),
            is_block=True,
        ),
    ),
    sources=("protenix.",),
    roles=(
        roles.Model("protenix.model.protenix", "Protenix"),
        roles.Block(f"{_MODULES}.pairformer", "PairformerBlock"),
        roles.TemplateLoop(f"{_MODULES}.pairformer", "TemplateEmbedder"),
        roles.Template(f"{_MODULES}.pairformer", "PairformerStack"),
        roles.Sampler("protenix.model.protenix", "Protenix", "sample_diffusion", "noise_schedule"),
        roles.OncePerLevel(f"{_MODULES}.diffusion", "DiffusionConditioning", is_broadcast=True),
        roles.Denoiser(
            f"{_MODULES}.diffusion", "DiffusionModule", changing=("x_noisy", "t_hat_noise_level")
        ),
    ),
    loop=samplers.Loop("protenix.model.protenix", None, "sample_diffusion", samplers.protenix),
)

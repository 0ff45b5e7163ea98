"""RosettaFold3, from rc-foundry."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from evoformer._ops.diffusion_transformer.abi import HEAD_WIDTHS
from evoformer._torch import precision
from evoformer.compat.models import atoms, diffusion, fast, fused, lineage, settings
from evoformer.compat.models.diffusion import WINDOW
from evoformer.compat.models.replacement import Adapter, Draw, Replacement
from evoformer.compat.replay import roles

_ATTENTION = "rf3.model.layers.attention"
_PLAIN = {"use_cuequivariance": False}
_KEYS, _ABSENT_KEY = 128, -1e9  # of an atom's window


def _multiply(layer: Any, pair: Tensor) -> Tensor:
    values = layer.p_in
    has_kernels = layer.use_cuequivariance and sys.modules[_ATTENTION].SHOULD_USE_CUEQUIVARIANCE
    if not (has_kernels and precision.product_dtype(pair) == torch.bfloat16):
        # Its PyTorch path takes a mean where its kernel path takes a sum, and eps tells them apart.
        left, right = values.weight.chunk(2)
        values = fused.Linear(torch.cat([left, right / pair.shape[-2]]))
    return fused.update(_multiplication_of(layer, values), pair)


def _multiplication_of(layer: Any, values: Any) -> fused.Fused:
    return fused.multiplication(
        layer.norm_in, values, layer.g_in,
        layer.norm_out, layer.p_out, layer.g_out, layer.direction != "outgoing",
    )  # fmt: skip


def _check_multiplication(layer: Any) -> None:
    settings.expect_no_bias(layer.p_in)
    settings.expect(layer, d_hidden=len(layer.p_in.weight) / 2)
    settings.expect_taken(_multiplication_of(layer, layer.p_in), layer.norm_in, layer.norm_out)


def _attention_of(layer: Any) -> fused.Fused:
    projections, is_ending = (layer.to_q, layer.to_k, layer.to_v, layer.to_b), not layer.start_node
    return fused.self_attention(layer.norm, projections, layer.to_g, layer.to_out, is_ending, 0.0)


def _attend(layer: Any, pair: Tensor) -> Tensor:
    return fused.update(_attention_of(layer), pair, is_bias_transposed=not layer.start_node)


def _attend_around(layer: Any, pair: Tensor) -> Tensor:
    y = layer.norm(pair)
    bias = layer.to_b(y).movedim(-1, -3).unsqueeze(-4)
    y = y if layer.start_node else y.transpose(-3, -2)
    gate = layer.to_g(y).sigmoid()
    q, k, v = [fused.by_head(linear, y, layer.h) for linear in (layer.to_q, layer.to_k, layer.to_v)]
    gated = gate * fused.attend(q, k, v, [None, bias], layer.dim).flatten(-2)
    out: Tensor = layer.to_out(gated if layer.start_node else gated.transpose(-3, -2))
    return out


def _check_attention(layer: Any) -> None:
    settings.expect_no_bias(layer.to_q, layer.to_k, layer.to_v, layer.to_b)
    settings.expect_taken(_attention_of(layer), layer.norm)
    heads = len(layer.to_b.weight)
    settings.expect(layer, h=heads, dim=len(layer.to_q.weight) // heads)


def _fits_attention(layer: Any, pair: Tensor) -> bool:
    is_usual = layer.scaling == 1 / math.sqrt(layer.dim)
    return is_usual and fused.is_pair(pair) and fused.is_worth_attending(pair, pair, layer.dim)


def _transition_of(layer: Any) -> fused.Fused:
    return fused.transition(layer.layer_norm_1, layer.linear_2, layer.linear_1, layer.linear_3)


def _transition(layer: Any, X: Tensor) -> Tensor:
    return fused.update(_transition_of(layer), X)


def _stack_of(transformer: Any) -> diffusion.Stack:
    def conditioned(name: str, half: Any, norm: Any) -> dict[str, Any]:
        parts = diffusion.conditioned(name, norm.ln_a, norm.ln_s, norm.to_gain[0], norm.to_bias)
        return parts | {f"{name}_output": half.linear_output_project[0]}

    def layer_of(block: Any) -> dict[str, Any]:
        first, second = block.attention_pair_bias, block.conditioned_transition_block
        layer = {"q": first.to_q, "k": first.to_k, "v": first.to_v, "gate": first.to_g[0]}
        layer |= {"out": first.to_a, "pair": diffusion.after_norm(first.ln_0, first.to_b)}
        if first.kq_norm:
            layer |= {"q_norm": first.query_layer_norm, "k_norm": first.key_layer_norm}
        layer |= {"swish": second.linear_1, "up": second.linear_2, "down": second.linear_3}
        layer |= conditioned("attention", first, first.ada_ln_1)
        return layer | conditioned("transition", second, second.ada_ln)

    block = transformer.blocks[0]
    return diffusion.Stack(
        [layer_of(block) for block in transformer.blocks], block.attention_pair_bias.n_head,
        is_fast=fast.is_chosen(transformer),
        is_parallel=bool(block.no_residual_connection_between_attention_and_transition),
    )  # fmt: skip


def _transformer(
    transformer: Any, A_I: Tensor, S_I: Tensor, Z_II: Tensor, Beta_II: object
) -> Tensor:
    """Any Beta_II but None means atoms. Under autocast, its streams are in 16 bits."""
    stack, norm = _stack_of(transformer), transformer.blocks[0].attention_pair_bias.ln_0
    x, windows = A_I.float(), {}
    if Beta_II is not None:
        keys, is_absent = atoms.centred_windows(x, _KEYS)
        windows = {"keys": keys, "mask": is_absent * _ABSENT_KEY}
        # It has a value for every pair of atoms.
        of_each = keys.clamp(0, len(Z_II) - 1).long().repeat_interleave(WINDOW, 0)[: len(Z_II)]
        Z_II = Z_II.gather(1, of_each[..., None].expand(-1, -1, Z_II.shape[-1]))
        x = x if x.dim() == 3 else x[None]
    return diffusion.run(stack, x, S_I, diffusion.standardised(Z_II, norm), **windows).to(A_I.dtype)


def _fits_transformer(
    transformer: Any, A_I: Tensor, S_I: Tensor, Z_II: Tensor, Beta_II: object
) -> bool:
    layer = transformer.blocks[0].attention_pair_bias
    # The weight stands for the stream, which need not be float32 here.
    if not diffusion.fits(transformer, layer.to_a.weight, A_I, S_I, Z_II):
        return False
    is_plain = 2 <= S_I.dim() <= A_I.dim() <= 3 and Z_II.shape[:-1] == (A_I.shape[-2],) * 2
    return is_plain and (Beta_II is None or layer.c == HEAD_WIDTHS[0])


def _check_transformer(transformer: Any) -> None:
    stack, like = _stack_of(transformer), transformer.blocks[0].attention_pair_bias
    diffusion.check(stack, has_windows=False)
    for block in transformer.blocks:
        layer = block.attention_pair_bias
        settings.expect(
            block, no_residual_connection_between_attention_and_transition=stack.is_parallel
        )
        settings.expect(layer, n_head=stack.heads, c=len(layer.to_q.weight) / stack.heads)
        settings.expect_norms(like.ln_0, layer.ln_0)


def _transformer_example(transformer: Any, draw: Draw) -> dict[str, Any]:
    layer = transformer.blocks[0].attention_pair_bias
    a, s = diffusion.example(draw, layer.c_a, layer.ada_ln_1.to_bias.in_features)
    call = {"A_I": a[0], "S_I": s[0], "Z_II": draw.pair(layer.c_pair)[0]}
    return call | {"Beta_II": True if layer.c == HEAD_WIDTHS[0] else None}


ADAPTER = Adapter(
    (
        Replacement(
            _ATTENTION,
            ("TriangleMultiplication",),
            _multiply,
            lambda layer, draw: {"pair": draw.pair(layer.d_pair)},
            lineage.fits_pair,
            _check_multiplication,
            plain=_PLAIN,
        ),
        Replacement(
            _ATTENTION,
            ("TriangleAttention",),
            _attend,
            lambda layer, draw: {"pair": draw.pair(layer.to_q.in_features)},
            _fits_attention,
            _check_attention,
            around=_attend_around,
            plain=_PLAIN,
        ),
        Replacement(
            "rf3.model.layers.layer_utils",
            ("Transition",),
            _transition,
            lambda layer, draw: {"X": draw.pair(layer.linear_1.in_features)},
            check=lambda layer: settings.expect_taken(_transition_of(layer), layer.layer_norm_1),
        ),
        Replacement(
            "rf3.model.layers.af3_diffusion_transformer",
            ("DiffusionTransformer",),
            _transformer,
            _transformer_example,
            _fits_transformer,
            _check_transformer,
            is_block=True,
            has_gradients=False,
        ),
    ),
    sources=("rf3.", "foundry."),
    roles=(
        roles.Model("rf3.model.RF3", "RF3"),
        roles.Model("rf3.model.RF3", "RF3WithConfidence"),
        roles.Block("rf3.model.layers.pairformer_layers", "PairformerBlock"),
        roles.Sampler(
            "rf3.diffusion_samplers.inference_sampler",
            "SampleDiffusion",
            "sample_diffusion_like_af3",
        ),
        roles.Denoiser("rf3.model.RF3_structure", "DiffusionModule", changing=("X_noisy_L", "t")),
    ),
)

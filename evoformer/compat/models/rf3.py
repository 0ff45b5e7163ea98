"""RosettaFold3, from rc-foundry."""

import math
import sys
from typing import Any

import torch
from torch import Tensor

from evoformer._torch import precision
from evoformer.compat.models import fused, lineage, settings
from evoformer.compat.models.replacement import Adapter, Replacement
from evoformer.compat.replay import roles

_ATTENTION = "rf3.model.layers.attention"
_PLAIN = {"use_cuequivariance": False}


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

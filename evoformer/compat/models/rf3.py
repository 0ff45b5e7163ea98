"""RosettaFold3, from rc-foundry."""

import sys
from typing import Any

import torch
from torch import Tensor

from evoformer._torch import precision
from evoformer.compat.models import fused, lineage
from evoformer.compat.models.replacement import Adapter, Replacement

_ATTENTION = "rf3.model.layers.attention"
_PLAIN = {"use_cuequivariance": False}


def _multiply(layer: Any, pair: Tensor) -> Tensor:
    values = layer.p_in
    has_kernels = layer.use_cuequivariance and sys.modules[_ATTENTION].SHOULD_USE_CUEQUIVARIANCE
    if not (has_kernels and precision.product_dtype(pair) == torch.bfloat16):
        # Its PyTorch path takes a mean where its kernel path takes a sum, and eps tells them apart.
        left, right = values.weight.chunk(2)
        values = fused.Linear(torch.cat([left, right / pair.shape[-2]]))
    whole = fused.multiplication(
        layer.norm_in, values, layer.g_in,
        layer.norm_out, layer.p_out, layer.g_out, layer.direction == "incoming",
    )  # fmt: skip
    return fused.update(whole, pair)


def _attend(layer: Any, pair: Tensor) -> Tensor:
    projections, is_ending = (layer.to_q, layer.to_k, layer.to_v, layer.to_b), not layer.start_node
    whole = fused.self_attention(layer.norm, projections, layer.to_g, layer.to_out, is_ending, 0.0)
    return fused.update(whole, pair, is_bias_transposed=is_ending)


def _transition(layer: Any, X: Tensor) -> Tensor:
    whole = fused.transition(layer.layer_norm_1, layer.linear_2, layer.linear_1, layer.linear_3)
    return fused.update(whole, X)


ADAPTER = Adapter(
    (
        Replacement(
            _ATTENTION,
            ("TriangleMultiplication",),
            _multiply,
            lambda layer, draw: {"pair": draw.pair(layer.d_pair)},
            lineage.fits_pair,
            plain=_PLAIN,
        ),
        Replacement(
            _ATTENTION,
            ("TriangleAttention",),
            _attend,
            lambda layer, draw: {"pair": draw.pair(layer.to_q.in_features)},
            lineage.fits_pair,
            plain=_PLAIN,
        ),
        Replacement(
            "rf3.model.layers.layer_utils",
            ("Transition",),
            _transition,
            lambda layer, draw: {"X": draw.pair(layer.linear_1.in_features)},
        ),
    )
)

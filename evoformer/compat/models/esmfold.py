"""ESMFold and ESMFold2, as transformers has them."""

from typing import Any

import torch
from torch import Tensor

from evoformer.compat.models import fused, lineage
from evoformer.compat.models.replacement import Adapter, Replacement

_FIRST = "transformers.models.esm.modeling_esmfold"
_SECOND = "transformers.models.esmfold2.modeling_esmfold2"


def _perceptron(layer: Any, x: Tensor) -> Tensor:
    norm, up, _, down, dropout = layer.mlp
    mask = dropout(torch.ones_like(x)) if dropout.training and dropout.p > 0 else None
    return fused.added(fused.transition(norm, up, None, down), x, update_mask=mask)


def _halves(linear: Any) -> list[fused.Linear]:
    return [fused.Linear(weight) for weight in linear.weight.chunk(2)]


def _multiply(layer: Any, pair_grid: Tensor, visibility: Tensor | None = None) -> Tensor:
    values, gates = _halves(layer.proj_bundle)
    whole = fused.multiplication(
        layer.norm_start, values, gates,
        layer.norm_mix, layer.proj_emit, layer.proj_gate, layer.flow == "incoming",
    )  # fmt: skip
    return fused.update(whole, pair_grid, visibility)


def _transition(layer: Any, x: Tensor) -> Tensor:
    gate, up = _halves(layer.mlp.gate_up_proj)
    return fused.added(fused.transition(layer.norm, up, gate, layer.mlp.down_proj), x)


ADAPTER = Adapter(
    (
        lineage.multiplication(_FIRST, ("EsmFoldTriangleMultiplicativeUpdate",)),
        lineage.triangle_attention(_FIRST, ("EsmFoldTriangleAttention",)),
        Replacement(
            _FIRST,
            ("EsmFoldResidueMLP",),
            _perceptron,
            lambda layer, draw: {"x": draw.pair(layer.mlp[1].in_features)},
        ),
        Replacement(
            _SECOND,
            ("EsmFold2TriangleMultiplicativeUpdate",),
            _multiply,
            lambda layer, draw: {"pair_grid": draw.pair(layer.dim), "visibility": draw.pair_mask()},
            lambda layer, pair_grid, visibility=None: fused.is_pair(pair_grid, visibility),
        ),
        Replacement(
            _SECOND,
            ("EsmFold2Transition",),
            _transition,
            lambda layer, draw: {"x": draw.pair(layer.mlp.down_proj.out_features)},
        ),
    ),
    primitives=(
        *("EsmFoldLinear", "EsmFoldLayerNorm", "EsmFoldAttention"),
        *("EsmFold2LayerNorm", "EsmFold2SwiGLU", "SiLUActivation"),
    ),
)

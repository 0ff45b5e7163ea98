"""ESMFold and ESMFold2, as transformers has them, and ESMFold2 as the package esm does."""

from typing import Any

import torch
from torch import Tensor

from evoformer.compat.models import fused, lineage, settings
from evoformer.compat.models.replacement import Adapter, Replacement

_FIRST = "transformers.models.esm.modeling_esmfold"
_SECOND = "transformers.models.esmfold2.modeling_esmfold2"
_MAKERS = "esm.models.esmfold2.layers"
_EQUATIONS = {"outgoing": "bikd,bjkd->bijd", "incoming": "bkid,bkjd->bijd"}


def _perceptron_of(layer: Any) -> fused.Fused:
    norm, up, _, down, _ = layer.mlp
    return fused.transition(norm, up, None, down)


def _perceptron(layer: Any, x: Tensor) -> Tensor:
    dropout = layer.mlp[-1]
    mask = dropout(torch.ones_like(x)) if dropout.training and dropout.p > 0 else None
    return fused.added(_perceptron_of(layer), x, update_mask=mask)


def _multiplication_of(layer: Any) -> fused.Fused:
    values, gates = fused.halves(layer.proj_bundle)
    return fused.multiplication(
        layer.norm_start, values, gates,
        layer.norm_mix, layer.proj_emit, layer.proj_gate, layer.flow != "outgoing",
    )  # fmt: skip


def _multiply(layer: Any, pair_grid: Tensor, visibility: Tensor | None = None) -> Tensor:
    return fused.update(_multiplication_of(layer), pair_grid, visibility)


def _check_multiplication(layer: Any) -> None:
    hidden = len(layer.proj_bundle.weight) / 4
    if hasattr(layer, "dim"):
        settings.expect(layer, dim=hidden)
    else:
        settings.expect(layer, latent_channels=hidden, _einsum_equation=_EQUATIONS[layer.flow])
    settings.expect_taken(_multiplication_of(layer), layer.norm_start, layer.norm_mix)


def _transition_of(layer: Any) -> fused.Fused:
    if "ffn" in layer._modules:
        both, down = layer.ffn.w12, layer.ffn.w3
    else:
        both, down = layer.mlp.gate_up_proj, layer.mlp.down_proj
    gate, up = fused.halves(both)
    return fused.transition(layer.norm, up, gate, down)


def _transition(layer: Any, x: Tensor) -> Tensor:
    return fused.added(_transition_of(layer), x)


def _check_transition(layer: Any) -> None:
    if hasattr(layer, "ffn"):
        settings.expect(layer.ffn, hidden_features=len(layer.ffn.w12.weight) / 2)
    settings.expect_taken(_transition_of(layer), layer.norm)


def _second(module: str, multiplication: str, transition: str) -> tuple[Replacement, ...]:
    return (
        Replacement(
            module,
            (multiplication,),
            _multiply,
            lambda layer, draw: {
                "pair_grid": draw.pair(layer.proj_gate.in_features),
                "visibility": draw.pair_mask(),
            },
            lambda layer, pair_grid, visibility=None: fused.is_pair(pair_grid, visibility),
            _check_multiplication,
        ),
        Replacement(
            module,
            (transition,),
            _transition,
            lambda layer, draw: {"x": draw.pair(*layer.norm.normalized_shape)},
            check=_check_transition,
        ),
    )


ADAPTER = Adapter(
    (
        lineage.multiplication(_FIRST, ("EsmFoldTriangleMultiplicativeUpdate",)),
        lineage.triangle_attention(_FIRST, ("EsmFoldTriangleAttention",)),
        lineage.biased_attention(_FIRST, "EsmFoldAttention"),
        Replacement(
            _FIRST,
            ("EsmFoldResidueMLP",),
            _perceptron,
            lambda layer, draw: {"x": draw.pair(layer.mlp[1].in_features)},
            check=lambda layer: settings.expect_taken(_perceptron_of(layer), layer.mlp[0]),
        ),
        *_second(_SECOND, "EsmFold2TriangleMultiplicativeUpdate", "EsmFold2Transition"),
        *_second(_MAKERS, "TriangleMultiplicativeBlock", "Transition"),
    ),
    # The rest of transformers is a library to these models.
    sources=("transformers.models.", "transformers.activations", "esm."),
)

"""OpenFold."""

from typing import Any

from torch import Tensor

from evoformer.compat.models import fused, lineage, settings
from evoformer.compat.models.replacement import Adapter, Replacement

_MULTIPLICATION = "openfold.model.triangular_multiplicative_update"


def _transition_of(layer: Any) -> fused.Fused:
    return fused.transition(layer.layer_norm, layer.linear_1, None, layer.linear_2)


def _transition(layer: Any, x: Tensor, mask: Tensor | None = None) -> Tensor:
    return fused.masked_update(_transition_of(layer), x, mask)


ADAPTER = Adapter(
    (
        lineage.multiplication(_MULTIPLICATION),
        lineage.multiplication(_MULTIPLICATION, lineage.FUSED_MULTIPLICATIONS),
        lineage.triangle_attention("openfold.model.triangular_attention"),
        lineage.biased_attention("openfold.model.primitives"),
        *(
            Replacement(
                f"openfold.model.{module}",
                (name,),
                _transition,
                lambda layer, draw: {
                    "x": draw.pair(layer.linear_1.in_features),
                    "mask": draw.pair_mask(),
                },
                lineage.fits_tokens,
                lambda layer: settings.expect_taken(_transition_of(layer), layer.layer_norm),
            )
            for module, name in (
                ("pair_transition", "PairTransition"),
                ("evoformer", "MSATransition"),
            )
        ),
    ),
    sources=("openfold.",),
)

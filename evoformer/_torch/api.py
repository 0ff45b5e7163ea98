"""The public functions of every op. Importing this imports torch."""

from evoformer._torch.functions.attention import (
    DS4Sci_EvoformerAttention,
    attention,
    triangle_attention,
)
from evoformer._torch.functions.layers import (
    transition,
    triangle_multiplicative_update,
    triangle_self_attention,
)

__all__ = [
    "DS4Sci_EvoformerAttention",
    "attention",
    "transition",
    "triangle_attention",
    "triangle_multiplicative_update",
    "triangle_self_attention",
]

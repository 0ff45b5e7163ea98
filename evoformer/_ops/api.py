"""The public functions of every op. Importing this imports torch."""

from evoformer._ops.attention.api import DS4Sci_EvoformerAttention, attention, triangle_attention

__all__ = ["DS4Sci_EvoformerAttention", "attention", "triangle_attention"]

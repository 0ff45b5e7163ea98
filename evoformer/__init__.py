"""Fused Evoformer attention for every NVIDIA GPU in a mixed cluster."""

# Not typing's, whose import would cost more than the rest of this file.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from evoformer._ops.api import DS4Sci_EvoformerAttention, attention, triangle_attention

__version__ = "0.1.0"  # the one source: hatchling and ci/release read it here
__all__ = ["DS4Sci_EvoformerAttention", "attention", "triangle_attention"]


def __getattr__(name: str) -> object:
    """Imports torch only when an op is named, so that the build and the commands need none."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from evoformer._ops import api

    globals().update({op: getattr(api, op) for op in __all__})
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

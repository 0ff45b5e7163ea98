"""The pair stack of AlphaFold-style models, fused, for every NVIDIA GPU in a mixed cluster."""

# Not typing's, whose import would cost more than the rest of this file.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from evoformer._torch.api import (
        DS4Sci_EvoformerAttention,
        attention,
        transition,
        triangle_attention,
        triangle_multiplicative_update,
        triangle_self_attention,
    )
    from evoformer.compat.models.install import accelerate

__version__ = "0.2.0"  # the one source: hatchling and ci/release read it here
__all__ = [
    "DS4Sci_EvoformerAttention",
    "accelerate",
    "attention",
    "transition",
    "triangle_attention",
    "triangle_multiplicative_update",
    "triangle_self_attention",
]


def __getattr__(name: str) -> object:
    """Imports torch only when an op is named, so that the build and the commands need none."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        if name == "accelerate":
            from evoformer.compat.models.install import accelerate

            return accelerate
        from evoformer._torch import api
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        import sys

        raise ModuleNotFoundError(
            f"evoformer.{name} needs torch 2.1 or later, and {sys.executable} has none. "
            "Activate your model's environment, or run `pip install torch`.",
            name="torch",
        ) from None

    globals().update({op: getattr(api, op) for op in __all__ if op != "accelerate"})
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})

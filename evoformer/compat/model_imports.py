"""What happens as the modules of a model that we know are imported."""

import functools
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from evoformer import _usage
from evoformer.compat import cuequivariance, specs

_RF3_LAYERS = "rf3.model.layers.attention"


def find_spec(
    name: str, path: Sequence[str] | None, model: str, requested: Sequence[str]
) -> ModuleSpec | None:
    def change(module: ModuleType) -> None:
        _usage.models[model] = None
        _usage.speak_at_exit(has_layers="layers" in requested)
        has_stand_in = "cuequivariance" in requested and not specs.real(cuequivariance.PACKAGE)
        if name == _RF3_LAYERS and has_stand_in:
            _let_rf3_run_in_float32(module)
        # Only a module that defines a layer has torch's import paid for already.
        if "layers" in requested and any(map(_is_layer, vars(module).values())):
            from evoformer.compat.models.install import replace_for_all

            replace_for_all(module)

    return specs.changed(name, path, change) if requested else None


def _is_layer(value: object) -> bool:
    return isinstance(value, type) and hasattr(value, "forward")


def _let_rf3_run_in_float32(module: ModuleType) -> None:
    """Having found our stand-in, it would insist on bfloat16. Without us it takes its own path."""
    import torch

    from evoformer._torch import precision

    def by_dtype(with_kernels: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(with_kernels)
        def choose(layer: Any, pair: torch.Tensor, *rest: Any) -> Any:
            if (precision.autocast_dtype(pair) or pair.dtype) == torch.bfloat16:
                return with_kernels(layer, pair, *rest)
            return layer._forward_vanilla(pair, *rest)

        return choose

    for layer in vars(module).values():
        if (
            _is_layer(layer)
            and hasattr(layer, "_forward_cuequivariance")
            and hasattr(layer, "_forward_vanilla")
        ):
            layer._forward_cuequivariance = by_dtype(layer._forward_cuequivariance)

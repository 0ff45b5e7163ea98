"""What happens as the modules of a model that we know are imported."""

import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from evoformer import _usage
from evoformer.compat import JAX_MODELS, cuequivariance, say_once, specs
from evoformer.errors import EvoformerError

_RF3_LAYERS = "rf3.model.layers.attention"
_PROTENIX_NORMS = "protenix.model.triangular.layers"


def find_spec(
    name: str, path: Sequence[str] | None, model: str, requested: Sequence[str]
) -> ModuleSpec | None:
    def change(module: ModuleType) -> None:
        _usage.models[model] = None
        _usage.speak_at_exit(has_layers="layers" in requested)
        if model in JAX_MODELS:
            if "layers" in requested and "haiku" in sys.modules:
                _replace_in_haiku(module, model)
            return
        has_stand_in = "cuequivariance" in requested and not specs.real(cuequivariance.PACKAGE)
        if name == _RF3_LAYERS and has_stand_in:
            # It has found our stand-in. On that route it insists on bfloat16, and takes a sum
            # where without us it would take a mean.
            vars(module)["SHOULD_USE_CUEQUIVARIANCE"] = False
        # Only once torch's import has been paid for.
        if "layers" in requested and "torch" in sys.modules:
            from evoformer.compat.models.install import replace_for_all

            replace_for_all(module)
        if "layers" in requested and "trunc_normal_init_" in vars(module):
            from evoformer.compat.models import initialiser

            initialiser.replace_in(module)

    spec = specs.changed(name, path, change) if requested else None
    if spec and name == _PROTENIX_NORMS:
        if "layers" in requested:
            # Its own takes minutes to compile, and launches on a stream that no graph can hold.
            os.environ.setdefault("LAYERNORM_TYPE", "torch")
        _choose_protenix_norm_first(spec.loader)
    return spec


def _replace_in_haiku(module: ModuleType, model: str) -> None:
    try:
        from evoformer.compat.haiku.install import replace_for_all
    except EvoformerError as error:  # its JAX is too old, which is no reason to stop it
        _usage.left_alone[model] = str(error)
        say_once(f"{model}'s layers are left alone: {error}")
    else:
        replace_for_all(module, model)


def _choose_protenix_norm_first(loader: Any) -> None:
    """It compiles a layer norm as it is imported. Where that fails, it is to use torch's."""
    run = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        if "LAYERNORM_TYPE" not in os.environ:
            try:
                importlib.import_module("protenix.model.layer_norm.layer_norm")
            except Exception:  # no toolkit, no compiler, or no folder to write to
                os.environ["LAYERNORM_TYPE"] = "torch"
        run(module)

    loader.exec_module = exec_module

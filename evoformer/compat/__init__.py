"""Routes other libraries' ops and models' layers here, in programs that were not written for it.

evoformer.pth or _startup/sitecustomize.py -> hook -> deepspeed, cuequivariance, models or haiku

Every Python process imports this file, hook.py and own_name.py while EVOFORMER_REPLACE is set, so
they import next to nothing. A Python that is too old runs this one, so it keeps to 3.7's syntax.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec

VARIABLE = "EVOFORMER_REPLACE"
RUN_VARIABLE = "_EVOFORMER_RUN"  # the number of the process that `evoformer run` became
PRECISION_VARIABLE = "EVOFORMER_PRECISION"
PRECISIONS = _, FAST = "model", "fast"
LIBRARIES = ("deepspeed", "cuequivariance", "layers")
# Each has an adapter of its name in `models`. The text starts the names of its modules.
TORCH_MODELS: dict[str, str | tuple[str, ...]] = {
    "boltz": "boltz.model.",
    "boltzgen": "boltzgen.model.",
    "protenix": ("protenix.model.", "protenix.openfold_local.model."),
    "openfold3": ("openfold3.core.model.", "openfold3.projects.of3_all_atom.model"),
    "openfold": "openfold.model.",
    "rf3": ("rf3.model.", "rf3.diffusion_samplers."),
    "esmfold": (
        "transformers.models.esm.modeling_esmfold",
        "transformers.models.esmfold2.modeling_",
        "esm.models.esmfold2.layers",
    ),
}
# Their adapters are in `haiku`.
JAX_MODELS: dict[str, str | tuple[str, ...]] = {
    "alphafold": "alphafold.model.modules",
    "colabdesign": "colabdesign.af.alphafold.model.modules",
    "alphafold3": ("alphafold3.model.network.", "alphafold3.model.diffusion."),
}
MODELS = {**TORCH_MODELS, **JAX_MODELS}
FRAMEWORKS = {"torch": TORCH_MODELS, "jax": JAX_MODELS}
OUR_PREFIX = "_evoformer_"  # of what we keep on a model's modules
# On those that `accelerate` chose: the precision that it was given, or True. It survives a copy,
# and means nothing without us.
MARK = f"{OUR_PREFIX}accelerated"
STARTUP_FOLDER = os.path.join(os.path.dirname(os.path.dirname(__file__)), "_startup")

_said: set[str] = set()


class OwnFinder:
    """Marks the hook on sys.meta_path, so that a search for a real library can pass over it."""


def find_without_hook(name: str, path: "Sequence[str] | None" = None) -> "ModuleSpec | None":
    for finder in sys.meta_path:
        is_other = hasattr(finder, "find_spec") and not isinstance(finder, OwnFinder)
        spec = finder.find_spec(name, path) if is_other else None
        if spec:
            return spec
    return None


def requested_libraries() -> list[str]:
    value = os.environ.get(VARIABLE, "")
    # Module files join values with colons.
    names = value.lower().replace(",", " ").replace(":", " ").replace(";", " ").split()
    unknown = [name for name in names if name not in LIBRARIES]
    if unknown:
        from evoformer.errors import EvoformerError

        raise EvoformerError(
            f"{VARIABLE} is {value!r}, and {unknown[0]!r} is not something that evoformer "
            "replaces. Set it to layers,deepspeed,cuequivariance, or to some of those."
        )
    return [library for library in LIBRARIES if library in names]


def requested_precision() -> str:
    value = os.environ.get(PRECISION_VARIABLE, "")
    chosen = value.strip().lower() or PRECISIONS[0]
    if chosen not in PRECISIONS:
        from evoformer.errors import EvoformerError

        raise EvoformerError(
            f"{PRECISION_VARIABLE} is {value!r}. Set it to model or fast, or leave it unset."
        )
    return chosen


def model_of(module: str, models: dict[str, str | tuple[str, ...]] = MODELS) -> str | None:
    for model, start in models.items():
        if module.startswith(start):
            return model
    return None


def say_once(message: str) -> None:
    """Not through logging, which a model may silence or not have set up yet."""
    if message not in _said and sys.stderr is not None:
        _said.add(message)
        sys.stderr.write(f"evoformer: {message}\n")


def has_spoken() -> bool:
    return bool(_said)

"""The import hook. It does nothing until a program asks for one of the libraries or models."""

import os
import sys

from evoformer.compat import (
    RUN_VARIABLE,
    STARTUP_FOLDER,
    OwnFinder,
    model_of,
    own_name,
    requested_libraries,
    say_once,
)
from evoformer.errors import EvoformerError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from importlib.machinery import ModuleSpec
    from importlib.metadata import Distribution
    from typing import Any

_LIBRARY_OF_PACKAGE = {
    "deepspeed": "deepspeed",
    "cuequivariance_torch": "cuequivariance",
    "cuequivariance_ops_torch": "cuequivariance",
}
_OP_PACKAGES = ("deepspeed.ops.deepspeed4science", "cuequivariance_torch")
_SLOW_TO_START = ("boltz", "boltzgen", "protenix", "openfold3", "rf3")
# These refuse their DeepSpeed route unless CUTLASS_PATH names a folder, and never read from it.
_CHECK_FOR_CUTLASS = ("protenix", "intellifold")


class Finder(OwnFinder):
    def __init__(self) -> None:
        self._libraries: list[str] = []
        self._refusal: str | None = None
        try:
            self._libraries = requested_libraries()
        except EvoformerError as error:
            # A typing mistake in a module file should stop the jobs that it concerns, and no other.
            self._refusal = str(error)
            say_once(self._refusal)

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: object = None
    ) -> "ModuleSpec | None":
        if name == own_name.NAME:
            return own_name.find_spec()
        if name in _CHECK_FOR_CUTLASS and "deepspeed" in self._libraries:
            os.environ.setdefault("CUTLASS_PATH", STARTUP_FOLDER)
        if name in _SLOW_TO_START and "layers" in self._libraries and not own_name.clash():
            from evoformer.compat import collector

            collector.slow_down()
        if name == "alphafold3" and "layers" in self._libraries and not own_name.clash():
            from evoformer.compat.haiku import old_gpus

            old_gpus.prepare()
        library = _LIBRARY_OF_PACKAGE.get(name.partition(".")[0])
        model = model_of(name)
        if (library or model) and self._refusal:
            raise EvoformerError(self._refusal)
        if not (model or library in self._libraries):
            return None
        if clash := own_name.clash():
            if model or name in _OP_PACKAGES:
                say_once(clash)
            return None
        if model:
            from evoformer.compat import model_imports

            return model_imports.find_spec(name, path, model, self._libraries)
        from evoformer.compat import cuequivariance, deepspeed

        find = deepspeed.find_spec if library == "deepspeed" else cuequivariance.find_spec
        return find(name, path)

    def find_distributions(self, context: "Any" = None) -> "Iterable[Distribution]":
        """For version checks. Only by name, so that no list of packages shows a stand-in."""
        name = (getattr(context, "name", None) or "").lower().replace("-", "_")
        if name != "cuequivariance_torch" or "cuequivariance" not in self._libraries:
            return ()
        if own_name.clash():
            return ()
        from evoformer.compat import cuequivariance

        return cuequivariance.stand_in_distributions()


def activate() -> None:
    """As Python starts, before it knows the program's folder."""
    if not is_active():
        sys.meta_path.insert(0, Finder())
        if RUN_VARIABLE in os.environ:
            from evoformer.compat import idle

            idle.watch()
    own_name.give_up()


def is_active() -> bool:
    return any(isinstance(finder, Finder) for finder in sys.meta_path)

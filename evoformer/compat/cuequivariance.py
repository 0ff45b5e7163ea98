"""Puts our ops under cuEquivariance's names.

Where cuEquivariance is absent, a stand-in holds all that structure models take from it, so they
may find it by probing. Its compiled half, cuequivariance_ops_torch, is never found by a probe.
"""

from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.metadata import Distribution
from pathlib import Path
from types import ModuleType
from typing import Any

from evoformer.compat import specs

PACKAGE = "cuequivariance_torch"
COMPILED_PACKAGE = "cuequivariance_ops_torch"
_PRIMITIVES = f"{PACKAGE}.primitives"
_TRIANGLE = f"{_PRIMITIVES}.triangle"
_LIMITS = f"{COMPILED_PACKAGE}.triangle_attention"

SERVED = "cuEquivariance's triangle_attention and triangle_multiplicative_update"
_VERSION = "0.14.0+evoformer"  # whose calls the stand-in takes
_ABSENCE = (
    "cuEquivariance is not installed, and evoformer stands in only for its triangle operations. "
    "Install it, or take cuequivariance out of EVOFORMER_REPLACE."
)


def find_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    if path:  # a stand-in's is empty
        return specs.changed(name, path, _replace_ops) if name == _TRIANGLE else None
    if path is None and specs.real(name):
        return None
    if name == COMPILED_PACKAGE and specs.is_being_imported(_LIMITS):
        return specs.stand_in(name, None, _ABSENCE)
    fills: dict[str, specs.Change | None] = {
        PACKAGE: _fill_package,
        _PRIMITIVES: None,
        _TRIANGLE: _fill_triangle,
        _LIMITS: _fill_limits,
    }
    return specs.stand_in(name, fills[name], _ABSENCE) if name in fills else None


def has_own_kernels() -> bool:
    return all(map(specs.real, (PACKAGE, COMPILED_PACKAGE)))


def stand_in_distributions() -> list[Distribution]:
    class StandIn(Distribution):
        def read_text(self, filename: str) -> str | None:
            metadata = f"Metadata-Version: 2.1\nName: cuequivariance-torch\nVersion: {_VERSION}\n"
            return metadata if filename == "METADATA" else None

        def locate_file(self, path: Any) -> Any:
            return Path(__file__).parent / path

    return [] if specs.real(PACKAGE) else [StandIn()]


def _replace_ops(module: ModuleType) -> None:
    from evoformer import _usage
    from evoformer.compat.cuequivariance_ops import attention, multiplication

    own = vars(module).copy() if has_own_kernels() else {}
    vars(module).update(
        triangle_attention=attention(own.get("triangle_attention")),
        triangle_multiplicative_update=multiplication(own.get("triangle_multiplicative_update")),
    )
    _usage.speak_at_exit()


def _fill_triangle(module: ModuleType) -> None:
    from evoformer.compat.cuequivariance_ops import mask_to_kv_lengths

    vars(module)["mask_to_kv_lengths"] = mask_to_kv_lengths
    _replace_ops(module)


def _fill_package(package: ModuleType) -> None:
    vars(package)["__version__"] = _VERSION
    _fill_triangle(package)
    __import__(_TRIANGLE)


def _fill_limits(module: ModuleType) -> None:
    # OpenFold3 keeps rows of this many tokens or fewer away from the op.
    vars(module)["CUEQ_TRIATTN_FALLBACK_THRESHOLD"] = 0

"""Puts our op under DeepSpeed's names.

Where DeepSpeed is absent, the op can be imported but the package cannot be found: a program that
finds it goes on to use its communication, checkpointing and much else.
"""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

from evoformer import _usage
from evoformer.compat import TORCH_MODELS, requested_libraries, say_once, specs

_OPS = "deepspeed.ops"
_OP_PACKAGE = "deepspeed.ops.deepspeed4science"
_OP_MODULE = f"{_OP_PACKAGE}.evoformer_attn"
_BUILDERS = "deepspeed.ops.op_builder"
_BUILDER_MODULE = f"{_BUILDERS}.evoformer_attn"
# These take their DeepSpeed route only if a probe finds the package.
_NEED_THE_PACKAGE = ("openfold", "openfold3", "intellifold")

ABSENCE = (
    "DeepSpeed is not installed, and evoformer stands in only for its Evoformer attention. For "
    "the rest, `pip install deepspeed` takes no compiler or CUTLASS."
)


def find_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    if name == "deepspeed":
        return None if specs.real(name) else _find_absent_package()
    if name not in (_OP_PACKAGE, _OP_MODULE, _BUILDERS, _BUILDER_MODULE, _OPS):
        return None
    if path:  # a stand-in's is empty
        change = {_OP_MODULE: _replace_op, _BUILDERS: _replace_builder, _OPS: _list_op}.get(name)
        return change and specs.changed(name, path, change)
    return specs.stand_in(name, _list_op if name == _OPS else _fill_stand_in, ABSENCE)


class EvoformerAttnBuilder:
    """Loads the raw entry points, with nothing to build."""

    NAME = "evoformer_attn"

    def is_compatible(self, verbose: bool = False) -> bool:
        return True

    def load(self, verbose: bool = False) -> ModuleType:
        return importlib.import_module("evoformer.compat.deepspeed_ops")

    jit_load = load


def _replace_op(module: ModuleType) -> None:
    from evoformer import DS4Sci_EvoformerAttention
    from evoformer.compat.deepspeed_ops import EvoformerFusedAttention

    vars(module).update(
        DS4Sci_EvoformerAttention=DS4Sci_EvoformerAttention,
        EvoformerFusedAttention=EvoformerFusedAttention,
    )
    _usage.speak_at_exit()


def _replace_builder(package: ModuleType) -> None:
    if _BUILDER_MODULE not in sys.modules:  # older than the op
        return
    own = sys.modules[_BUILDER_MODULE].EvoformerAttnBuilder
    # The package exports its accelerator's choice, which is a placeholder where there is no GPU.
    if getattr(package.EvoformerAttnBuilder, "NAME", None) != own.NAME:
        vars(package)["EvoformerAttnBuilder"] = own
    for builder in (own, package.EvoformerAttnBuilder):
        for method in ("is_compatible", "load", "jit_load"):
            setattr(builder, method, getattr(EvoformerAttnBuilder, method))
    _usage.speak_at_exit()


def _list_op(package: ModuleType) -> None:
    """With no GPU, DeepSpeed leaves the op out of this table, in which callers look it up."""
    vars(package).setdefault("__compatible_ops__", {})[EvoformerAttnBuilder.NAME] = True


def _find_absent_package() -> ModuleSpec | None:
    if specs.is_being_imported(_OP_PACKAGE, _BUILDERS):
        return specs.stand_in("deepspeed", _adopt_ops, ABSENCE)
    model = specs.importing_package()
    has_our_layers = model in TORCH_MODELS and "layers" in requested_libraries()
    if model in _NEED_THE_PACKAGE and not has_our_layers:
        say_once(
            f"{model} takes its DeepSpeed route only where DeepSpeed is installed. "
            "`pip install deepspeed` takes no compiler or CUTLASS."
        )
    return None


def _adopt_ops(package: ModuleType) -> None:
    if _OPS in sys.modules:
        vars(package)["ops"] = sys.modules[_OPS]


def _fill_stand_in(module: ModuleType) -> None:
    if module.__name__.startswith(_BUILDERS):
        vars(module)["EvoformerAttnBuilder"] = EvoformerAttnBuilder
        _usage.speak_at_exit()
    else:
        _replace_op(module)
    # The import has no more use for it, and a later probe would take it for the real one.
    sys.modules.pop("deepspeed", None)

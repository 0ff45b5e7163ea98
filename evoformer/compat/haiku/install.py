"""Puts guards in the place of a model's layers, as their module is imported."""

from types import ModuleType

import haiku as hk

from evoformer.compat.haiku import alphafold2, alphafold3, old_gpus
from evoformer.compat.haiku.guard import Guard

guards: dict[str, Guard] = {}


def replace_for_all(module: ModuleType, model: str) -> None:
    is_third = model == "alphafold3"
    adapter = (alphafold3 if is_third else alphafold2).ADAPTER
    before = old_gpus.refuse_wrong_results if is_third else lambda: None
    if vars(module).get("hk") is not hk:  # a port to another framework
        return
    for replacement in adapter.replacements:
        if module.__name__.endswith(f".{replacement.module}") and replacement.name in vars(module):
            guard = Guard(module, replacement, adapter, before)
            guards[guard.name] = guard
            setattr(module, replacement.name, guard.stand_in)

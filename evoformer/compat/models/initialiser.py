"""Speeds up the initialiser that models have from OpenFold, which takes most of their start.

No draw is skipped or put off. Weights and generators end as they would have, so it does not
matter whether a checkpoint follows, or what it holds.
"""

import functools
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from evoformer.compat.models import known, reach

NAME = "trunc_normal_init_"


def defined_in(module: ModuleType) -> FunctionType | None:
    function = vars(module).get(NAME)
    is_own = isinstance(function, FunctionType) and function.__globals__ is vars(module)
    return function if is_own else None


def row_of(function: FunctionType) -> known.Row:
    module = function.__globals__["__name__"]
    digest = reach.read(object, function, (f"{module.partition('.')[0]}.",)).digest
    return known.Row(f"{module}.{NAME}", digest, True, [], {})


def replace_in(module: ModuleType) -> None:
    """For a module that has just been imported, before any other takes the function from it."""
    own = defined_in(module)
    if own is None or not _is_known(own):
        return

    @functools.wraps(own)
    def initialise(weights: Any, *positional: Any, **named: Any) -> Any:
        is_plain = type(weights) in (Tensor, nn.Parameter) and weights.dtype == torch.float32
        # What it calls may have been patched since.
        function = with_quick_draws(own) if is_plain and _is_known(own) else own
        return function(weights, *positional, **named)

    reach.wrappers[initialise] = object, own  # a layer that reaches it keeps its digest
    vars(module)[NAME] = initialise


def with_quick_draws(own: FunctionType) -> FunctionType:
    """The model's own code, for float32 weights. It alone sees another `truncnorm`."""
    # Not above, since a model whose initialiser we do not know may have no NumPy.
    from evoformer.compat.models.truncated_normal import stand_in_for

    names = own.__globals__ | {"truncnorm": stand_in_for(own.__globals__["truncnorm"])}
    return FunctionType(own.__code__, names, argdefs=own.__defaults__)


def _is_known(function: FunctionType) -> bool:
    found = row_of(function)
    return any(r.code == found.code and r.is_served for r in known.table().get(found.name, []))

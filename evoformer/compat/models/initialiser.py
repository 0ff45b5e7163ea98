"""Speeds up the initialiser that models have from OpenFold, which takes most of their start.

Weights and generators end as they would have, whether or not a checkpoint follows.
"""

import functools
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from evoformer.compat.models import functions, reach

NAME = "trunc_normal_init_"


def replace_in(module: ModuleType) -> None:
    """For a module that has just been imported, before any other takes the function from it."""
    own = functions.defined_in(module, NAME)
    if own is None or not functions.is_known(own):
        return
    # Not above, since a model whose initialiser we do not know may have no NumPy.
    from evoformer.compat.models import checkpoints, truncated_normal

    @functools.wraps(own)
    def initialise(weights: Any, *positional: Any, **named: Any) -> Any:
        is_plain = type(weights) in (Tensor, nn.Parameter) and weights.dtype == torch.float32
        # What it calls may have been patched since.
        if not (is_plain and functions.is_known(own)):
            return own(weights, *positional, **named)
        try:
            return with_quick_draws(own, checkpoints.may_skip(weights))(
                weights, *positional, **named
            )
        except truncated_normal.Skipped:
            checkpoints.mark(weights)

    reach.wrappers[initialise] = object, own  # a layer that reaches it keeps its digest
    vars(module)[NAME] = initialise


def with_quick_draws(own: FunctionType, is_skipping: bool = False) -> FunctionType:
    """The model's own code, for float32 weights. It alone sees another `truncnorm`."""
    from evoformer.compat.models.truncated_normal import stand_in_for

    names = own.__globals__ | {"truncnorm": stand_in_for(own.__globals__["truncnorm"], is_skipping)}
    return FunctionType(own.__code__, names, argdefs=own.__defaults__)

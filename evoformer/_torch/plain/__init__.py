"""Runs steps in torch's own operations: every step of the CPU path, and collectives on any path."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from evoformer._program.program import Part, Program
from evoformer._program.view import View
from evoformer._torch.arguments import DTYPES
from evoformer._torch.plain import (
    atom_sums,
    attention,
    basic,
    diffusion_transformer,
    rigid_alignment,
    shrinkage,
    tokenwise,
)
from evoformer.runtime.abi import StepProblem

# By kind of step. Any other's problem has a method `plain`, which uses only operators.
STEPS: dict[str, Callable[..., None]] = {
    "reduction": basic.reduce,
    "product": basic.multiply,
    "attention": attention.run,
    "tokenwise": tokenwise.run,
    "shrinkage": shrinkage.find,
    "atom_sums": atom_sums.run,
    "diffusion_weights": diffusion_transformer.stage_weights,
    "diffusion_bias": diffusion_transformer.stage_bias,
    "diffusion_lines": diffusion_transformer.run_lines,
    "diffusion_attention": diffusion_transformer.attend,
    "rigid_alignment": rigid_alignment.align,
}


def run(program: Program, part: Part, held: list[Any], state: dict[str, Any]) -> None:
    """`held` has the tensor in each of the program's slots."""
    if held[0].is_meta:
        return
    # The products' dtype is already chosen, and autocast must not choose again.
    with torch._C._DisableAutocast():
        for step in part.steps:
            tensors = {name: _tensor(program, view, held) for name, view in step.views.items()}
            work: Any = step.work
            if not isinstance(work, StepProblem):
                work(state, **tensors)
            elif work.step in STEPS:
                STEPS[work.step](work, **tensors)
            else:
                work.plain(**tensors)


def _tensor(program: Program, view: View, held: list[Any]) -> Tensor:
    slot, offset = program.place(view)
    whole: Tensor = held[slot].detach()
    if whole.dtype is torch.uint8:  # an arena
        whole = whole.view(DTYPES[view.type])
    return whole.as_strided(
        view.shape, view.strides, whole.storage_offset() + offset // view.type.bytes
    )

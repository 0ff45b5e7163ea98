"""Boltz's and BoltzGen's rigid alignment on each diffusion step, with no wait for the GPU.

Theirs takes an SVD, which the host waits for. Ours is one kernel.
"""

import functools
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor

from evoformer._ops.rigid_alignment import OP
from evoformer._torch import dispatch, routing
from evoformer.compat.models import functions, reach
from evoformer.compat.replay import prediction, roles, sampler
from evoformer.compat.replay.recorder import as_one_step

NAME = "weighted_rigid_align"


def replace_in(module: ModuleType) -> None:
    """For a sampler's module, which has taken the function from another."""
    own = vars(module).get(NAME)
    if not isinstance(own, FunctionType) or own in reach.wrappers:
        return

    @functools.wraps(own)
    def align(*tensors: Any, **named: Any) -> Any:
        duties = None if routing.is_compiling() else roles.thread.after_sampling
        if duties is None or named:
            return own(*tensors, **named)
        with sampler.suspended():
            if not (_fits(tensors) and functions.is_known(own)):
                return own(*tensors)
            # It warns of a structure that is too small or flat, and stops at one with NaNs.
            duties[own] = lambda: own(*(tensor.cpu() for tensor in tensors))
            current = prediction.current()
            assert current
            return current.with_memory(lambda: aligned(*tensors))

    reach.wrappers[align] = object, own
    vars(module)[NAME] = align


def aligned(moving: Tensor, fixed: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
    """`moving`, turned and shifted to lie nearest to `fixed`. Both are [samples, atoms, 3]."""
    return _align(moving, fixed, (weights * mask).float())


@as_one_step
def _align(*tensors: Tensor) -> Tensor:
    result: Tensor = dispatch.call(OP, tensors, ())
    return result


def _fits(tensors: tuple[Any, ...]) -> bool:
    if len(tensors) != 4 or not all(type(t) is Tensor and not t.requires_grad for t in tensors):
        return False
    moving, fixed, weights, mask = tensors
    is_plain = (
        moving.dtype == fixed.dtype == torch.float32 and moving.device.type in prediction.DEVICES
    )
    shapes = {moving.shape, fixed.shape, (*weights.shape, 3), (*mask.shape, 3)}
    return is_plain and moving.dim() == 3 and len(shapes) == 1 and moving.numel() > 0

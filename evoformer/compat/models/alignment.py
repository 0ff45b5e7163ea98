"""Boltz's and BoltzGen's rigid alignment on each diffusion step, with no wait for the GPU.

Theirs takes an SVD, which the host waits for. The same rotation is the top eigenvector of a 4x4
matrix, read as a quaternion (Horn, 1987), and squaring that matrix needs no decision.
"""

import functools
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from evoformer._torch import routing
from evoformer.compat.models import functions, reach
from evoformer.compat.replay import prediction, roles, sampler
from evoformer.compat.replay.call import Call

NAME = "weighted_rigid_align"
# A power of 2^28 parts eigenvalues that differ by float32's rounding. Each round stays in range.
_ROUNDS, _POWER = 4, 128


class Alignment(nn.Module):
    """Names its recordings."""


_ALIGNMENT = Alignment().eval()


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
            return current.step(Call(_ALIGNMENT, aligned, tensors, {}), is_denoiser=False)

    reach.wrappers[align] = object, own
    vars(module)[NAME] = align


def aligned(moving: Tensor, fixed: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
    """`moving`, turned and shifted to lie nearest to `fixed`. Both are [samples, atoms, 3]."""
    shares = (weights * mask).unsqueeze(-1).double()
    points = torch.cat([moving, fixed], -1).double()
    centres = (points * shares).sum(1, keepdim=True) / shares.sum(1, keepdim=True)
    moving_centred, fixed_centred = (points - centres).chunk(2, -1)
    covariance = (moving_centred.unsqueeze(-1) * (fixed_centred * shares).unsqueeze(-2)).sum(1)
    turned = (moving_centred.unsqueeze(-1) * _best_rotation(covariance).unsqueeze(1)).sum(-2)
    return (turned + centres[..., 3:]).to(moving.dtype)


def _best_rotation(covariance: Tensor) -> Tensor:
    """The proper one with the largest inner product, to multiply rows from the right."""
    entries, (terms, shift) = covariance.flatten(1), _constants(covariance.device)
    entries = torch.nn.functional.normalize(entries, dim=1, eps=1e-300)
    power = torch.addmm(shift, entries, terms).view(-1, 4, 4)
    for _ in range(_ROUNDS):
        power = torch.linalg.matrix_power(power, _POWER)
        power = power / torch.linalg.vector_norm(power, dim=(1, 2), keepdim=True)
    # Each column is now a multiple of the quaternion, and the longest is the most exact.
    longest = power.diagonal(dim1=1, dim2=2).argmax(1)
    quaternion = power.take_along_dim(longest.view(-1, 1, 1), 2)
    quaternion = quaternion / torch.linalg.vector_norm(quaternion, dim=1, keepdim=True)
    return torch.mm((quaternion * quaternion.mT).flatten(1), terms.T).view(-1, 3, 3)


@functools.cache
def _constants(device: torch.device) -> tuple[Tensor, Tensor]:
    """A rotation's nine entries as quadratic forms in its quaternion, and a shift that leaves
    every eigenvalue between 0 and 4."""
    with torch.inference_mode(False):
        same = torch.eye(3, dtype=torch.float64, device="cpu")
        cross = torch.linalg.cross(same[:, None], same[None])
        terms = same.new_zeros(3, 3, 4, 4)
        terms[..., 0, 0] = same
        terms[..., 0, 1:] = terms[..., 1:, 0] = cross
        outer = torch.einsum("ik,jl->ijkl", same, same)
        terms[..., 1:, 1:] = outer + outer.mT - torch.einsum("ij,kl->ijkl", same, same)
        shift = 2 * torch.eye(4, dtype=torch.float64, device="cpu")
        return terms.view(9, 16).to(device), shift.flatten().to(device)


def _fits(tensors: tuple[Any, ...]) -> bool:
    if len(tensors) != 4 or not all(type(t) is Tensor and not t.requires_grad for t in tensors):
        return False
    moving, fixed, weights, mask = tensors
    is_plain = (
        moving.dtype == fixed.dtype == torch.float32 and moving.device.type in prediction.DEVICES
    )
    shapes = {moving.shape, fixed.shape, (*weights.shape, 3), (*mask.shape, 3)}
    return is_plain and moving.dim() == 3 and len(shapes) == 1 and moving.numel() > 0

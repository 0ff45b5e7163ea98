"""How a denoiser scales its network's input and output for the noise level, in six kernels.

A model's own code takes 16 or more, and even in a graph each costs over a microsecond.
"""

from collections.abc import Callable

import torch
from torch import Tensor


def denoised(
    network: Callable[[Tensor], Tensor],
    x: Tensor,
    level: Tensor,
    sigma: float,
    real: Tensor | None = None,
) -> Tensor:
    """`sigma` is the data's deviation. Atoms that are not `real` go in and come out as zeros."""
    level, zero = level[..., None, None], torch.zeros((), dtype=x.dtype, device=x.device)
    variance = torch.addcmul(zero + sigma**2, level, level)
    variance = variance if real is None else variance / real[..., None]
    deviation = variance.sqrt()
    update = network(x / deviation)
    kept = torch.addcdiv(zero, x, variance, value=sigma**2)
    return torch.addcmul(kept, level / deviation, update, value=sigma)

"""The outer product mean as two large matrix products. It has no kernel of its own."""

from typing import Any

import torch
from torch import Tensor

# Of the outer products that exist at one time, where no gradient keeps them.
CHUNK_ELEMENTS = 2**27


def projected_mean(left: Tensor, right: Tensor, mask: Tensor, linear: Any) -> Tensor:
    """`left` and `right` are [B, S, N, C], and zero where the mask, [B, S, N], is.

    The projection is linear, so the sums are divided after it, when they are far smaller.
    """
    batch, _, tokens, channels = left.shape
    rows = max(CHUNK_ELEMENTS // (batch * tokens * channels**2), 1)
    columns, parts = right.flatten(2), []
    for part in left.split(rows, 2):
        sums = (part.flatten(2).mT @ columns).view(batch, -1, channels, tokens, channels)
        parts.append(torch.nn.functional.linear(sums.transpose(2, 3).flatten(3), linear.weight))
    with torch.autocast(mask.device.type, enabled=False):
        counts = (mask.float().mT @ mask.float()).clamp(min=1).unsqueeze(-1)
        mean = torch.addcdiv(linear.bias, torch.cat(parts, 1), counts)
    return mean.to(torch.promote_types(parts[0].dtype, linear.bias.dtype))

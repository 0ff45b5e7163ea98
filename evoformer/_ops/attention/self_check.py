"""The calls with which the doctor checks attention on a GPU."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from evoformer._ops.attention.api import attention
from evoformer._ops.attention.units import WIDTHS
from evoformer._torch.trial import Trial

# Rows and lengths. Each spans several tiles and ends in a partial one. An odd length misaligns the
# pair bias, and a single row can have kernels of its own.
SHAPES = ((3, 136), (3, 77), (1, 70))
_HEADS = 2


def trials(dtype: torch.dtype, is_brief: bool) -> Iterator[Trial]:
    for width in (32,) if is_brief else WIDTHS:
        for rows, length in SHAPES:
            generator = torch.Generator().manual_seed(width * length)
            q, k, v = torch.randn(3, 1, rows, length, _HEADS, width, generator=generator).to(dtype)
            bias = torch.randn(1, 1, _HEADS, length, length, generator=generator).to(dtype)
            is_masked = torch.rand(1, rows, 1, 1, length, generator=generator) < 0.2
            yield Trial(
                where=f"width {width} and length {length}",
                function=attention,
                reference=_plain_attention,
                learned={"q": q, "k": k, "v": v, "bias": bias},
                fixed={"mask": (is_masked * -1e9).to(dtype)},
            )


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor) -> Tensor:
    logits = torch.einsum("bnqhd,bnkhd->bnhqk", q, k) / math.sqrt(q.shape[-1]) + bias + mask
    return torch.einsum("bnhqk,bnkhd->bnqhd", logits.softmax(-1), v)

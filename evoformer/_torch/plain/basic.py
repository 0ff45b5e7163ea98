"""Copies, fills, sums and matrix products."""

from torch import Tensor

from evoformer._program.abi import Product, ProductFlag, Reduction, ReductionFlag
from evoformer._torch.precision import wide


def reduce(problem: Reduction, result: Tensor, source: Tensor | None = None) -> None:
    if source is None:
        result.fill_(problem.initial)
        return
    total = source[..., 0] if problem.terms == 1 else source.sum(-1, dtype=wide(source.dtype))
    result.add_(total) if problem.flags & ReductionFlag.ADDS else result.copy_(total)


def multiply(problem: Product, a: Tensor, b: Tensor, result: Tensor) -> None:
    """Most CPUs multiply 16-bit matrices slowly, and old versions of torch cannot at all."""
    total = a.to(wide(a.dtype)) @ b.to(wide(a.dtype))
    if problem.halvings:
        total /= 2**problem.halvings
    result.add_(total) if problem.flags & ProductFlag.ADDS else result.copy_(total)

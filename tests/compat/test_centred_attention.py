"""Attention between a model's own projections trains as exactly as the model's code does."""

import pytest
import torch

from evoformer.compat.models import fused
from tests.ops.attention.reference import plain
from tests.ops.common import BF16, F64, normal
from tests.ops.conftest import one_family

__all__ = ["one_family"]


@pytest.mark.parametrize("real_keys", [48, 20])
def test_keys_and_values_that_share_a_large_part(one_family, real_keys):
    shape, is_real = (3, 48, 2, 16), torch.arange(48) < real_keys
    q, k, v = (normal(shape, seed=n) / 30 + normal(shape[-2:], seed=n + 3) for n in range(3))
    inputs = [t.to(BF16) for t in (q, k, v * is_real[:, None, None], normal((1, 2, 48, 48)))]
    mask, dout = (is_real.float().expand(3, 1, 1, 48) - 1) * 1e9, normal(shape, BF16, seed=7)

    def results(call, dtype, device="cpu"):
        leaves = [tensor.to(device, dtype).requires_grad_() for tensor in inputs]
        out = call(*leaves, mask.to(device))
        return [t.cpu() for t in (out, *torch.autograd.grad(out, leaves, dout.to(out)))]

    truths, pytorchs = (results(lambda *a: plain(*a, None), dtype) for dtype in (F64, BF16))
    ours = results(lambda q, k, v, b, m: fused.attend(q, k, v, [m, b], 16), BF16, one_family.device)
    for got, theirs, truth in zip(ours, pytorchs, truths, strict=True):
        assert (got - truth).norm() <= 2 * (theirs - truth).norm()

"""The samplers' rigid alignment, against an SVD in float64."""

import warnings

import pytest
import torch

from evoformer.compat.models.alignment import aligned

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def by_svd(moving, fixed, shares):
    moving, fixed, shares = moving.double(), fixed.double(), shares.double()[..., None]
    start, end = ((x * shares).sum(1, keepdim=True) / shares.sum(1, True) for x in (moving, fixed))
    left, _, right = torch.linalg.svd((moving - start).mT @ ((fixed - end) * shares))
    left[..., -1] *= torch.linalg.det(left @ right)[:, None]
    return (moving - start) @ left @ right + end


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("scale", [1e-4, 1, 4000])
@pytest.mark.parametrize("noise", [0, 0.1, 100])
@pytest.mark.parametrize("thickness", [1, 0], ids=["solid", "flat"])
def test_it_is_the_best_proper_rotation(device, scale, noise, thickness):
    """The linear maps include mirrors and half turns."""
    torch.manual_seed(0)
    moving = torch.randn(64, 200, 3) * torch.tensor([3, 1, thickness])
    maps = torch.randn(64, 3, 3)
    maps[:3] = torch.diag_embed(2 * torch.eye(3) - 1)
    fixed = 10 * (moving @ maps + noise * torch.randn(64, 200, 3)) + 500
    moving = scale * (moving - 20)
    weights, mask = torch.rand(64, 200), (torch.rand(64, 200) > 0.2).float()
    found = aligned(*(t.to(device) for t in (moving, fixed, weights, mask))).cpu()
    expected = by_svd(moving, fixed, weights * mask)
    assert found.dtype == torch.float32
    assert (found - expected).abs().max() < 2e-7 * expected.abs().max()


@pytest.mark.parametrize("direction", [[1.0, 2, 3], [0.0, 0, 0]], ids=["a line", "a point"])
def test_with_no_single_best_rotation_it_keeps_every_distance(direction):
    moving = torch.randn(4, 30, 3, generator=torch.Generator().manual_seed(0))
    fixed, ones = torch.arange(30.0)[:, None] * torch.tensor(direction), torch.ones(4, 30)
    found = aligned(moving, fixed.expand(4, -1, -1), ones, ones)
    distances = [(x[:, None] - x[:, :, None]).norm(dim=-1) for x in (found, moving)]
    torch.testing.assert_close(*distances, rtol=0, atol=2e-5)


@pytest.mark.gpu
def test_it_does_not_wait_for_the_gpu():
    tensors = *torch.rand(2, 3, 9, 3, device="cuda"), *torch.ones(2, 3, 9, device="cuda")
    first = aligned(*tensors)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
    try:
        second = aligned(*tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second)

"""The samplers' rigid alignment, against an SVD in float64."""

import math
import warnings

import pytest
import torch

from evoformer._ops.rigid_alignment import OP
from evoformer._torch import dispatch
from tests.ops.common import normal
from tests.ops.conftest import CPU, CUDA, EMULATED, backend_fixture

backend = backend_fixture([*CPU, EMULATED[-1], *CUDA], "Every family has the same code.")


def aligned(backend, *tensors):
    return dispatch.call(OP, [tensor.to(backend.device) for tensor in tensors], ()).cpu()


def by_svd(moving, fixed, shares):
    moving, fixed, shares = moving.double(), fixed.double(), shares.double()[..., None]
    start, end = ((x * shares).sum(1, keepdim=True) / shares.sum(1, True) for x in (moving, fixed))
    left, _, right = torch.linalg.svd((moving - start).mT @ ((fixed - end) * shares))
    left[..., -1] *= torch.linalg.det(left @ right)[:, None]
    return (moving - start) @ left @ right + end


@pytest.mark.parametrize("scale", [1e-4, 1, 4000])
@pytest.mark.parametrize("noise", [0, 0.1, 100])
@pytest.mark.parametrize("thickness", [1, 0], ids=["solid", "flat"])
def test_it_is_the_best_proper_rotation(backend, scale, noise, thickness):
    """The linear maps include mirrors and half turns."""
    torch.manual_seed(0)
    samples = 8 if backend.is_emulated else 64
    moving = torch.randn(samples, 200, 3) * torch.tensor([3, 1, thickness])
    maps = torch.randn(samples, 3, 3)
    maps[:3] = torch.diag_embed(2 * torch.eye(3) - 1)
    fixed = 10 * (moving @ maps + noise * torch.randn(samples, 200, 3)) + 500
    moving = scale * (moving - 20)
    weights = torch.rand(samples, 200) * (torch.rand(samples, 200) > 0.2)
    found, expected = aligned(backend, moving, fixed, weights), by_svd(moving, fixed, weights)
    assert found.dtype == torch.float32
    assert (found - expected).abs().max() < 2e-7 * expected.abs().max()


@pytest.mark.parametrize("direction", [[1.0, 2, 3], [0.0, 0, 0]], ids=["a line", "a point"])
def test_with_no_single_best_rotation_it_keeps_every_distance(backend, direction):
    moving = torch.randn(4, 30, 3, generator=torch.Generator().manual_seed(0))
    fixed, ones = torch.arange(30.0)[:, None] * torch.tensor(direction), torch.ones(4, 30)
    found = aligned(backend, moving, fixed.expand(4, -1, -1), ones)
    distances = [(x[:, None] - x[:, :, None]).norm(dim=-1) for x in (found, moving)]
    torch.testing.assert_close(*distances, rtol=0, atol=2e-5)


@pytest.mark.parametrize("atoms", [4, 511, 513, 2100])
def test_any_length_and_layout(backend, atoms):
    moving, fixed = normal((3, 2, atoms)).permute(1, 2, 0), normal((2, atoms, 5), seed=1)[..., 1:4]
    weights = normal((atoms,), seed=2).abs().expand(2, -1)
    found, expected = aligned(backend, moving, fixed, weights), by_svd(moving, fixed, weights)
    assert (found - expected).abs().max() < 2e-7 * expected.abs().max()


@pytest.mark.parametrize("spoilt", range(3), ids=OP.inputs)
def test_a_nan_spoils_its_own_sample_alone(backend, spoilt):
    inputs = [normal((2, 9, 3)), normal((2, 9, 3), seed=1), torch.ones(2, 9)]
    expected = by_svd(*inputs)[1].float()
    inputs[spoilt][0, 4] = math.nan
    found = aligned(backend, *inputs)
    assert found[0].isnan().all()
    torch.testing.assert_close(found[1], expected)


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_nothing_gives_nothing(backend, shape):
    points = torch.ones(*shape, 3)
    assert aligned(backend, points, points, torch.ones(shape)).shape == points.shape


def test_what_it_cannot_do_is_refused():
    points, weights = normal((2, 9, 3)), torch.ones(2, 9)
    with pytest.raises(TypeError, match=r"fixed is torch\.float64"):
        dispatch.call(OP, [points, points.double(), weights], ())
    with pytest.raises(ValueError, match=r"\[2, 9, 3\], \[2, 9, 3\] and \[9\]"):
        dispatch.call(OP, [points, points, weights[0]], ())
    with pytest.raises(NotImplementedError, match="has no gradient"):
        dispatch.call(OP, [points.requires_grad_(), points, weights], ()).sum().backward()


def test_it_does_not_wait_for_the_gpu(cuda):
    tensors = [*torch.rand(2, 3, 9, 3, device="cuda"), torch.ones(3, 9, device="cuda")]
    first = dispatch.call(OP, tensors, ())
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.cuda.set_sync_debug_mode("error")
    try:
        second = dispatch.call(OP, tensors, ())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(first, second)

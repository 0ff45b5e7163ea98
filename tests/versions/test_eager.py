"""What must hold on every torch. ci/torches runs this beside each op's test_tracing.py."""

import contextlib

import pytest
import torch

import evoformer
from tests.ops.attention.cases import draw, run, via_attention, via_deepspeed, via_triangle
from tests.ops.attention.reference import assert_right, plain
from tests.ops.common import F32
from tests.standin.emulation import emulated

CALLS = [via_attention, via_deepspeed, via_triangle]


def _train(call):
    """The loss at each of a few steps, and the weights after them."""
    case = draw(dtype=F32, mask="bool" if call is via_triangle else "-1e9")
    projection = torch.eye(32).repeat(1, 3).requires_grad_()
    bias = case.bias.requires_grad_()
    losses = []
    for _ in range(3):
        out = call(*(case.q @ projection).chunk(3, -1), bias, case.mask, None)
        losses.append((out - case.dout).square().mean())
        losses[-1].backward()
        for weight in (projection, bias):
            weight.data -= weight.grad
            weight.grad = None
    return losses, projection, bias


@pytest.mark.parametrize("call", CALLS)
def test_a_layer_trains_as_it_does_in_plain_pytorch(call):
    got = _train(call)
    assert got[0][-1] < got[0][0]
    torch.testing.assert_close(got, _train(plain))


@pytest.mark.slow
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("call", CALLS)
def test_the_host_code_of_the_kernels(call, autocast):
    """Has no `emulated` mark, since this is the one such test that every torch must run."""
    case = draw(mask="bool" if call is via_triangle else "-1e9")
    given = case.but(q=case.q.float()) if autocast else case
    context = torch.autocast("cpu", case.q.dtype) if autocast else contextlib.nullcontext()
    with emulated("sm80") as driver:
        with context:
            got = run(given, call)
        assert driver.launches
    assert_right(got | {"dq": got["dq"].to(case.q.dtype)}, case)


@pytest.mark.skipif(torch.__version__ >= "2.4", reason="this torch can trace the ops")
def test_a_torch_too_old_to_trace_says_so():
    from torch.fx.experimental.proxy_tensor import make_fx

    with pytest.raises(NotImplementedError, match=r"needs torch 2\.4 or later to be traced"):
        make_fx(lambda q: evoformer.attention(q, q, q))(draw().q)


@pytest.mark.skipif(not "2.4" <= torch.__version__ < "2.5", reason="only torch 2.4 differs")
def test_a_torch_too_old_for_dtensors_says_so(tmp_path):
    from torch import distributed
    from torch.distributed._tensor import DTensor, Replicate, init_device_mesh

    distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        q = DTensor.from_local(draw().q, init_device_mesh("cpu", (1,)), [Replicate()])
        with pytest.raises(NotImplementedError, match=r"needs torch 2\.5 or later to take"):
            evoformer.attention(q, q, q)
    finally:
        distributed.destroy_process_group()

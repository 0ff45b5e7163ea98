"""What the front end asks of the launcher, seen by a device that only takes notes."""

import collections

import pytest
import torch

import evoformer
from evoformer._ops.attention.abi import AttentionFlag
from evoformer._torch import cache, placement, precision, programs
from evoformer._torch.plain import attention as cpu
from evoformer.errors import UnsupportedDeviceError
from evoformer.runtime import devices
from evoformer.runtime.abi import Flag, Type
from tests.ops.attention.cases import (
    INPUTS,
    arrange,
    draw,
    run,
    via_attention,
    via_deepspeed,
    via_triangle,
)
from tests.ops.common import F32, F64, matmul_precision
from tests.standin.notes import STREAM, Notes


class Gpu(Notes):
    @property
    def launches(self):
        return [step for step in self.steps if step.problem.step == "attention"]

    @property
    def problems(self):
        return [problem for problem in self.linked if problem.step == "attention"]

    def have(self, flag):
        return [bool(launch.problem.flags & flag) for launch in self.launches]


@pytest.fixture
def gpu():
    with Gpu().active() as notes:
        yield notes


@pytest.mark.parametrize("call", [via_attention, via_triangle])
@pytest.mark.parametrize("layout", ["contiguous", "heads first", "packed", "odd offset", "gaps"])
def test_no_input_is_copied(gpu, call, layout):
    case = draw(mask="bool", batch=(2, 2))
    case = case.but(**{name: arrange(t, layout) for name, t in case.tensors().items()})
    run(case, call)
    forward, backward = gpu.launches
    for launch in (forward, backward):
        assert (launch.stream, launch.workspace % 16, launch.problem.batch) == (STREAM, 0, 4)
        assert all(getattr(launch, name) == getattr(case, name).data_ptr() for name in INPUTS)
    assert (backward.dout == case.dout.data_ptr()) == (layout not in ("odd offset", "gaps"))


@pytest.mark.parametrize("axes", [(1,), (2,), (4,), (0, 1, 2, 3, 4)], ids=str)
def test_the_gradient_of_a_sum_reaches_the_launcher_like_any_other(gpu, axes):
    case = draw()
    run(case)
    out = evoformer.attention(case.q.requires_grad_(), case.k, case.v, case.bias, case.mask)
    total = out.sum(axes)
    total.backward(torch.ones_like(total))
    dense, summed = gpu.launches[1].problem, gpu.launches[3].problem
    assert (bytes(summed.dout), summed.flags) == (bytes(dense.dout), dense.flags)


@pytest.mark.parametrize("rank", [4, 5, 6])
@pytest.mark.parametrize("triangle", [False, True])
def test_a_repeated_call_only_allocates(gpu, rank, triangle):
    case = draw(batch=(2,) * (rank - 4), mask="bool")
    op = evoformer.triangle_attention if triangle else evoformer.attention
    q, k, v = (t.transpose(-2, -3) if triangle else t for t in (case.q, case.k, case.v))
    op(q, k, v, case.bias, case.mask)
    q = q.clone()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        op(q, k, v, case.bias, case.mask)
    counts = collections.Counter(event.name for event in profile.events())
    assert counts == {"aten::empty_strided": 2}  # the output and the workspace
    assert len(gpu.problems) == 1
    assert (gpu.launches[1].q, gpu.launches[1].statistics) == (q.data_ptr(), 0)


def test_the_cache_is_bounded(gpu, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 5)
    for length in range(1, 20):
        run(draw(queries=length))
        assert 0 < len(programs.cache.entries) <= 5


def test_each_gpu_has_its_own_programs(gpu, monkeypatch):
    other, allocate = Gpu(), placement.allocator(torch.device("cpu"))
    monkeypatch.setattr(devices, "device", [gpu, other].__getitem__)
    for ordinal in (0, 1, 0):
        monkeypatch.setattr(placement, "locate", lambda tensor, place=(ordinal, 0, allocate): place)
        run(draw(), wanted=())
    assert (len(gpu.launches), len(other.launches)) == (2, 1)


@pytest.mark.parametrize("name", [*INPUTS, "dout"])
def test_the_aligned_flag_is_truthful(gpu, name):
    run(draw())
    run(draw(), layouts={name: "odd offset"})
    assert gpu.have(Flag.ALIGNED) == [True, True, name not in "qkv", name not in "qkv"]
    assert gpu.launches[3].dout % 16 == 0


def test_the_aligned_flag_covers_every_launch_of_a_loop(gpu):
    case = draw(batch=(2, 2))
    size = case.q[0].numel()
    q = case.q.new_zeros(2, size + 1)[:, :size].view(case.q.shape)
    run(case.but(q=q), wanted=())
    assert [launch.q for launch in gpu.launches] == [q[0].data_ptr(), q[1].data_ptr()]
    assert gpu.have(Flag.ALIGNED) == [False, False]


def test_an_expanded_bias_is_shared_unless_it_needs_a_gradient(gpu):
    case = draw()
    case = case.but(bias=case.bias.expand(1, 3, 2, 21, 21))
    run(case, wanted=("q",))
    run(case, wanted=("bias",))
    assert gpu.have(AttentionFlag.BIAS_PER_ROW) == [False, False, False, True]
    assert [launch.problem.dbias_type for launch in gpu.launches[1::2]] == [Type.ABSENT, Type.BF16]


def test_a_bias_gradient_to_be_summed_is_float32(gpu):
    case = draw(batch=(2,))
    run(case.but(bias=case.bias[:1]))
    assert gpu.problems[1].dbias_type == Type.F32


def test_deterministic_mode_is_read_at_each_call(gpu, request):
    run(draw())
    request.getfixturevalue("deterministic")
    run(draw())
    assert gpu.have(Flag.DETERMINISTIC)[1::2] == [False, True]


@pytest.mark.parametrize("api", ["set_float32_matmul_precision", "allow_tf32", "fp32_precision"])
def test_tf32_needs_torchs_permission(gpu, api):
    matmul = torch.backends.cuda.matmul
    if api == "fp32_precision" and not precision.HAS_FP32_PRECISION:
        pytest.skip("needs torch 2.9")
    case = draw(dtype=F32)
    with matmul_precision("highest"):
        run(case)
        if api == "set_float32_matmul_precision":
            torch.set_float32_matmul_precision("high")
        else:
            setattr(matmul, api, True if api == "allow_tf32" else "tf32")
        run(case)
        run(draw())
    run(case)
    assert gpu.have(Flag.ALLOW_TF32) == [False, False, True, True, False, False, False, False]


def test_float64_is_refused(gpu):
    with pytest.raises(TypeError, match="only the CPU path"):
        run(draw(dtype=F64))


@pytest.mark.parametrize(
    ("shape", "message"),
    [((1, 2**24, 1, 8), "16777216 tokens"), ((2**20, 1, 2**9, 8), "Split the call")],
)
def test_sizes_past_the_limits_are_refused_before_any_allocation(gpu, shape, message):
    q = torch.zeros(8).expand(shape)
    with pytest.raises(ValueError, match=message):
        evoformer.attention(q, q, q)


def test_an_uncovered_gpu_never_falls_back(gpu, monkeypatch):
    def refuse():
        raise UnsupportedDeviceError("no module")

    monkeypatch.setattr(gpu, "family", refuse)
    monkeypatch.delattr(cpu, "forward")
    with pytest.raises(UnsupportedDeviceError):
        run(draw(), via_deepspeed)

"""Streams, graphs, threads, several GPUs and very large tensors."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import evoformer
from evoformer._torch.plain import attention as cpu
from tests.ops.attention.cases import INPUTS, Case, draw, run
from tests.ops.attention.reference import assert_right, check, exact
from tests.ops.common import BF16, F32, matmul_precision, normal


def _overwrite(case, source):
    for name, tensor in case.tensors().items():
        tensor.copy_(getattr(source, name))


def test_the_kernels_are_what_runs(cuda, monkeypatch):
    monkeypatch.delattr(cpu, "forward")
    monkeypatch.delattr(cpu, "backward")
    check(cuda, draw())


def test_a_side_stream(cuda):
    """The inputs arrive late on the side stream, so a launch on any other reads stale ones."""
    case, fresh = draw(seed=1).to("cuda"), draw(seed=2).to("cuda")
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run(case, wanted=INPUTS)  # a first call loads code and allocates, which may synchronise
        torch.cuda._sleep(100_000_000)
        _overwrite(case, fresh)
        got = run(case, wanted=INPUTS)
    torch.cuda.synchronize()
    assert_right(got, fresh)


def test_a_green_context(cuda):
    """Its default stream is not the primary context's, where a launch would read stale inputs."""
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    if not contexts.SUPPORTED:
        pytest.skip("this torch was built without green contexts")
    case, fresh = draw(40, 140, seed=1).to("cuda"), draw(40, 140, seed=2).to("cuda")
    green = contexts.GreenContext.create(16, 0)
    torch.cuda.synchronize()
    green.set_context()
    try:
        run(case)
        torch.cuda._sleep(100_000_000)
        _overwrite(case, fresh)
        # A context belongs to a thread. In autograd's, torch's own ops use the primary one too.
        with torch.autograd.set_multithreading_enabled(False):
            got = run(case)
        torch.cuda.synchronize()
    finally:
        green.pop_context()
    assert_right(got, fresh)


def test_two_streams_at_once(cuda):
    cases = [draw(40, 70, seed=seed).to("cuda") for seed in (1, 2)]
    streams = [torch.cuda.Stream() for _ in cases]
    results = {}
    torch.cuda.synchronize()
    for index in [0, 1] * 5:
        with torch.cuda.stream(streams[index]):
            results[index] = run(cases[index])
    torch.cuda.synchronize()
    for index, case in enumerate(cases):
        assert_right(results[index], case)


@pytest.mark.parametrize("warm", [True, False], ids=["seen shape", "new shape"])
def test_graph_capture(cuda, warm):
    length = 83 if warm else 84
    case = draw(5, length).to("cuda")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(draw(5, 83).to("cuda"), wanted=INPUTS)
    torch.cuda.synchronize()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        got = run(case, wanted=INPUTS)
    for seed in (1, 2):
        fresh = draw(5, length, seed=seed)
        _overwrite(case, fresh)
        graph.replay()
        assert_right(got, fresh)


def test_fresh_threads_at_once(fast_backend):
    cases = [draw(3, 90 + index % 2, seed=index).to(fast_backend.device) for index in range(4)]
    with ThreadPoolExecutor(len(cases)) as threads:
        results = list(threads.map(run, cases))
    for got, case in zip(results, cases, strict=True):
        assert_right(got, case)


def test_a_tensor_on_the_second_gpu(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for device in ("cuda:1", "cuda:0", "cuda:1"):
        case = draw().to(device)
        got = run(case)
        assert {str(result.device) for result in got.values()} == {device}
        assert torch.cuda.current_device() == 0
        assert_right(got, case)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_nothing_synchronises(cuda):
    case = draw().to("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = run(case, wanted=INPUTS)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_right(got, case)


def test_float32_is_exact_again_after_tf32(cuda):
    case = draw(3, 70, dtype=F32).to("cuda")
    with matmul_precision("high"):
        run(case)
    check(cuda, case)


def test_the_logits_never_reach_memory(cuda):
    case = draw(256, 512, 4, 32, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run(case)
    extra = torch.cuda.max_memory_allocated() - before
    results = 4 * case.q.numel() * case.q.element_size()  # out, dq, dk and dv
    logits = 256 * 4 * 512 * 512 * case.q.element_size()
    assert results <= extra < logits / 2


def _need_memory(gibibytes):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of free GPU memory")


@pytest.mark.slow
def test_more_than_2_to_the_31_elements(cuda):
    """q, k, v and dout are overlapping windows of one tensor, which keeps this to 22 GiB."""
    _need_memory(23)
    rows, length, heads, width = 2**17 + 6, 64, 4, 64
    source = torch.empty(1, rows + 3, length, heads, width, dtype=BF16, device="cuda")
    for seed, part in enumerate(source.split(2**13, dim=1)):
        part.copy_(normal(part.shape, BF16, seed, "cuda"))
    q, k, v, dout = (source[:, start : start + rows] for start in range(4))
    assert q.numel() > 2**31
    bias = normal((1, 1, heads, length, length), F32, 100, "cuda")
    keep = normal((1, rows, 1, 1, length), F32, 101, "cuda") > -1
    case = Case(q, k, v, bias, keep, dout)

    got = run(case)
    dbias = got.pop("dbias")
    for result in got.values():
        assert all(part.isfinite().all() for part in result.split(2**13, dim=1))
    for start in (0, 2**16 - 4, rows - 8):  # across 2^31 bytes, then across 2^31 elements
        span = slice(start, start + 8)
        assert_right({name: result[:, span] for name, result in got.items()}, case.rows(span))
    del got
    spans = [slice(start, start + 2**11) for start in range(0, rows, 2**11)]
    truth = sum(exact(case.rows(span), ["bias"])["dbias"] for span in spans)
    assert (dbias - truth).norm() < torch.finfo(BF16).eps * truth.norm()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*INPUTS, "dout"])
def test_strides_that_reach_past_2_to_the_31(cuda, name):
    _need_memory(6)
    case = draw(3, 21, 3)
    tensor = getattr(case, name)
    memory = torch.empty(2**31 + 2**20, dtype=BF16, device="cuda")
    for axis in (axis for axis in range(1, 5) if tensor.shape[axis] > 1):
        strides = list(tensor.stride())
        strides[axis] = (2**31 // (tensor.shape[axis] - 1) // 8 + 1024 // 8) * 8
        spread = memory.as_strided(tensor.shape, strides).copy_(tensor)
        assert_right(run(case.to("cuda").but(**{name: spread})), case)


@pytest.mark.slow
def test_a_bias_of_more_than_2_to_the_31_elements(cuda):
    _need_memory(16)
    rows, length = 2**11 + 2, 512
    case = draw(rows, length, 4, 8, device="cuda")
    bias = torch.empty(1, rows, 4, length, length, dtype=BF16, device="cuda")
    for seed, part in enumerate(bias.split(128, dim=1)):
        part.copy_(normal(part.shape, BF16, seed, "cuda"))
    out = evoformer.attention(case.q, case.k, case.v, bias, case.mask)
    for span in (slice(0, 2), slice(rows - 4, rows)):
        assert_right({"out": out[:, span]}, case.rows(span).but(bias=bias[:, span]))

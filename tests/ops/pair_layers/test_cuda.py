"""Streams, graphs, repeatability and very large tensors."""

import pytest
import torch

from evoformer._torch import plain as plain_steps
from tests.ops.common import BF16, F32, fresh_python, normal
from tests.ops.pair_layers.cases import LAYERS, MIXED, ONE_OF_EACH, Precision, draw, predict, run
from tests.ops.pair_layers.reference import assert_right, assert_same_bits, check, plain

each_layer = pytest.mark.parametrize("layer", ONE_OF_EACH)


def _overwrite(case, source):
    for name in "x", "mask", "dout":
        if getattr(case, name) is not None:
            getattr(case, name).copy_(getattr(source, name))
    for name, weight in case.weights.items():
        weight.copy_(source.weights[name])


@each_layer
def test_the_kernels_are_what_runs(cuda, monkeypatch, layer):
    monkeypatch.delattr(plain_steps, "STEPS")
    check(cuda, draw(layer))


@each_layer
def test_a_side_stream(cuda, layer):
    """The inputs arrive late on the side stream, so a launch on any other reads stale ones."""
    case, fresh = (draw(layer, seed=seed).to("cuda") for seed in (1, 2))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run(case)  # a first call loads code and allocates, which may synchronise
        torch.cuda._sleep(100_000_000)
        _overwrite(case, fresh)
        got = run(case)
    torch.cuda.synchronize()
    assert_right(got, fresh)


@pytest.mark.parametrize("channels", [24, 64], ids=["general", "fused"])
@pytest.mark.parametrize("is_warm", [True, False], ids=["repeated", "first"])
@each_layer
def test_a_graph_replays_on_new_inputs_and_weights(cuda, layer, is_warm, channels):
    sizes = 21, channels, channels, MIXED
    case, fresh = (draw(layer, *sizes, seed=seed).to("cuda") for seed in (1, 2))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run(case if is_warm else draw(layer).to("cuda"))  # torch makes cuBLAS's handles
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        got = run(case)
    _overwrite(case, fresh)
    graph.replay()
    assert_right(got, fresh)


@pytest.mark.parametrize("layer", LAYERS)
def test_gradients_repeat_to_the_bit_on_request(cuda, deterministic, layer):
    case = draw(layer, 150, 64, 64, MIXED).to("cuda")
    assert_same_bits(run(case), run(case))


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["incoming", "swiglu"])
def test_offsets_past_32_bits(cuda, layer):
    """The multiplication's projections have 2.5 billion elements, as has the transition's x."""
    side, batch = 32, 19_000 if layer == "incoming" else 38_000
    small = draw(layer, side, 64, 64, Precision(BF16, F32), mask=None, batch=(2,)).to("cuda")
    x = normal(small.x.shape[1:], BF16, device="cuda").repeat(batch, 1, 1, 1)
    x[-2:] = small.x
    out = predict(small.but(x=x))
    assert_right({"out": out[-2:]}, small)
    expected = plain(small, x[0], small.weights)
    assert (out[batch // 2] - expected).norm() < 0.02 * expected.norm()


def test_autograds_thread_may_start_with_a_product_and_nothing_warns(cuda):
    program = """
import warnings, torch, evoformer
warnings.filterwarnings("error", ".*cuBLAS.*")
x, w = (torch.ones(64, 64, device="cuda", requires_grad=True) for _ in range(2))
dout = torch.ones_like(x)
out = evoformer.transition(x, norm_weight=None, up_weight=w, down_weight=w, residual=True)
print(torch.autograd.grad(out, x, dout)[0].sum().item())
"""
    assert fresh_python(program) == ["4096.0"]


@each_layer
def test_two_streams_at_once_share_no_workspace(cuda, deterministic, layer):
    cases = [draw(layer, 150, 64, 64, MIXED, seed=seed).to("cuda") for seed in (1, 2)]
    expected, streams, got = list(map(run, cases)), [torch.cuda.Stream() for _ in cases], []
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
    for turn in range(8):
        with torch.cuda.stream(streams[turn % 2]):
            got.append(run(cases[turn % 2]))
    torch.cuda.synchronize()
    for turn, results in enumerate(got):
        assert_same_bits(results, expected[turn % 2])

"""Streams, graphs, repeatability and very large tensors."""

import pytest
import torch

from evoformer._ops.pair_layers import passes
from tests.ops.common import BF16, F32, normal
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
    monkeypatch.delattr(passes, "TorchStages")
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


@each_layer
def test_a_graph_replays_on_new_inputs_and_weights(cuda, layer):
    case, fresh = (draw(layer, 21, precision=MIXED, seed=seed).to("cuda") for seed in (1, 2))
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        run(case)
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

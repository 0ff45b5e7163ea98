"""Peak memory, in tensors of x's size, counted as the kernels' host code allocates and frees."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from evoformer._ops.layers import transition
from evoformer._torch import placement, plans
from tests.ops.common import F32
from tests.ops.layers.cases import draw, predict, run
from tests.standin.driver import A10
from tests.standin.machine import Machine

SIDE, CHANNELS = 96, 128


@pytest.fixture
def idle_gpu(tmp_path, monkeypatch):
    """Launches do nothing here, so tensors on the CPU come and go as they would on a GPU."""
    monkeypatch.setattr(placement, "locate", lambda t: (0, 0, placement.allocator(t.device)))
    monkeypatch.setattr(plans, "cache", {})
    with Machine(tmp_path, [A10]).active():
        yield


def peak_tensors(function, case):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function(case)
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return torch.tensor(changes).cumsum(0).max().item() / (SIDE * SIDE * CHANNELS * F32.itemsize)


@pytest.mark.skipif(torch.__version__ < "2.4", reason="needs the profiler's nanoseconds")
@pytest.mark.parametrize(
    ("layer", "hidden", "forward", "training"),
    [
        ("outgoing", 128, 4, 8),
        ("incoming", 128, 4, 8),
        ("ending", 128, 5, 13.5),
        ("swiglu", 512, 2, 4),
    ],
)
def test_the_peak_is_what_the_docs_give(idle_gpu, monkeypatch, layer, hidden, forward, training):
    monkeypatch.setattr(transition, "CHUNK_ELEMENTS", SIDE * SIDE * CHANNELS // 2)
    case = draw(layer, SIDE, CHANNELS, hidden, heads=4, residual=True)
    # With room for the weights, the mask and the kernels' workspace.
    assert 1 < peak_tensors(predict, case) < forward + 0.4
    assert forward < peak_tensors(run, case) < training + 0.4

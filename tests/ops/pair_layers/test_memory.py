"""Peak memory, in tensors of x's size, counted as the programs allocate and free."""

import contextlib

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from evoformer._ops.layer import call as layer_call
from evoformer._ops.transition import fused
from evoformer._ops.transition import general as transition
from evoformer._torch import programs
from tests.ops.common import BF16, F16, F32
from tests.ops.pair_layers.cases import ONE_OF_EACH, Precision, draw, predict, run
from tests.standin.driver import A10, H100
from tests.standin.emulation import cpu_as_gpu
from tests.standin.machine import Machine

pytestmark = pytest.mark.skipif(torch.__version__ < "2.4", reason="needs a newer profiler")

SIDE, CHANNELS = 96, 128


@contextlib.contextmanager
def on_an_idle_gpu(folder, model=A10):
    """Launches do nothing here, so tensors on the CPU come and go as they would on a GPU."""
    with Machine(folder, [model]).active(), cpu_as_gpu():
        yield


@pytest.fixture
def idle_gpu(tmp_path):
    with on_an_idle_gpu(tmp_path):
        yield


def events_of(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    return sorted(profiler.profiler.kineto_results.events(), key=lambda event: event.start_ns())


def peak_tensors(function, case):
    changes = [event.nbytes() for event in events_of(lambda: function(case))]
    return torch.tensor(changes).cumsum(0).max().item() / (case.x.numel() * case.x.element_size())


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


@pytest.mark.parametrize(
    ("layer", "hidden", "forward", "training"),
    [("incoming", 128, 3, 12), ("ending", 128, 4, 13), ("swiglu", 512, 1, 4)],
)
def test_the_fused_peak_is_what_the_docs_give(
    idle_gpu, monkeypatch, layer, hidden, forward, training
):
    monkeypatch.setattr(fused, "CHUNK_ELEMENTS", (2 * SIDE) ** 2 * CHANNELS)
    options = {"heads": 4, "biases": False, "residual": True}
    case = draw(layer, 2 * SIDE, CHANNELS, hidden, Precision(BF16, BF16), **options)
    assert forward <= peak_tensors(predict, case) < forward + 0.4
    assert training - 1 < peak_tensors(run, case) < training + 0.4


def test_an_adder_spares_the_multiplication_a_tensor(tmp_path):
    case = draw("outgoing", 4 * SIDE, CHANNELS, CHANNELS, Precision(BF16, BF16), residual=True)
    with on_an_idle_gpu(tmp_path, H100):
        assert 11 < peak_tensors(run, case) < 11.4


@pytest.mark.parametrize(("channels", "side"), [(64, 513), (128, 369), (256, 257)])
@pytest.mark.parametrize("layer", ONE_OF_EACH[:2])
def test_a_fused_call_in_place_is_lean(idle_gpu, layer, channels, side):
    case = draw(layer, 1, channels, channels, heads=4)
    case = case.but(x=torch.empty(side, side, channels, dtype=BF16))
    assert 0.5 < peak_tensors(lambda case: predict(case, inplace=True), case) <= 1.3


@pytest.mark.parametrize("side", [365, 513])
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_a_call_in_place_is_lean(idle_gpu, layer, side):
    case = draw(layer, 1, CHANNELS, 512 if layer == "swiglu" else 128, heads=4)
    case = case.but(x=torch.empty(side, side, CHANNELS))
    assert 0.5 < peak_tensors(lambda case: predict(case, inplace=True), case) <= 1.3


@pytest.mark.parametrize("precision", [Precision(F32, BF16), Precision(F16, F32)], ids=str)
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_a_lean_pass_allocates_nothing_once_it_has_written_to_x(
    idle_gpu, monkeypatch, layer, precision
):
    monkeypatch.setattr(layer_call, "SMALLEST_LEAN_IN_PLACE", 0)
    predict(draw(layer, 150, 64, 64, precision, batch=(2,), dropout="rows"), inplace=True)
    (program,) = (bound.program for bound in programs.cache.entries.values())
    writing = [
        part
        for part in program.parts
        for step in part.steps
        if any(program.place(view)[0] == 0 for view in step.writes.values())
    ]
    assert writing and all(part is program.parts[-1] for part in writing)

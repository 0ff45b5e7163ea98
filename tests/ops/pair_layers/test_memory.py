"""Peak memory, in tensors of x's size, counted as the kernels' host code allocates and frees."""

import contextlib

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from evoformer._ops.pair_layers import fused, gpu, passes, transition
from evoformer._ops.pair_layers.fused.stages import FusedStages
from evoformer._torch import placement, plans
from tests.ops.common import BF16, F16, F32
from tests.ops.pair_layers.cases import ONE_OF_EACH, Precision, draw, predict, run
from tests.standin.driver import A10, H100
from tests.standin.machine import Machine

pytestmark = pytest.mark.skipif(torch.__version__ < "2.4", reason="needs a newer profiler")

SIDE, CHANNELS = 96, 128


@contextlib.contextmanager
def on_an_idle_gpu(folder, model=A10):
    """Launches do nothing here, so tensors on the CPU come and go as they would on a GPU."""
    with pytest.MonkeyPatch.context() as patch, Machine(folder, [model]).active():
        patch.setattr(placement, "locate", lambda t: (0, 0, placement.allocator(t.device)))
        patch.setattr(plans, "cache", {})
        yield


@pytest.fixture
def idle_gpu(tmp_path):
    with on_an_idle_gpu(tmp_path):
        yield


def _no_sum(stages, a, b, out=None):
    return a.new_empty(len(a.T), len(b.T), dtype=F32) if out is None else out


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
    monkeypatch.setattr(fused.transition, "CHUNK_ELEMENTS", (2 * SIDE) ** 2 * CHANNELS)
    # On a CPU, these would widen their operands.
    monkeypatch.setattr(gpu.KernelStages, "batched_product", lambda *_: None)
    monkeypatch.setattr(gpu.KernelStages, "sum_over_tokens", _no_sum)
    options = {"heads": 4, "biases": False, "residual": True}
    case = draw(layer, 2 * SIDE, CHANNELS, hidden, Precision(BF16, BF16), **options)
    assert forward <= peak_tensors(predict, case) < forward + 0.4
    assert training - 1 < peak_tensors(run, case) < training + 0.4


def test_an_adder_spares_the_multiplication_a_tensor(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu.KernelStages, "batched_product", lambda *_: None)
    monkeypatch.setattr(gpu.KernelStages, "sum_over_tokens", _no_sum)
    case = draw("outgoing", 4 * SIDE, CHANNELS, CHANNELS, Precision(BF16, BF16), residual=True)
    with on_an_idle_gpu(tmp_path, H100):
        assert 11 < peak_tensors(run, case) < 11.4


@pytest.mark.parametrize(("channels", "side"), [(64, 513), (128, 369), (256, 257)])
@pytest.mark.parametrize("layer", ONE_OF_EACH[:2])
def test_a_fused_call_in_place_is_lean(idle_gpu, monkeypatch, layer, channels, side):
    monkeypatch.setattr(gpu.KernelStages, "batched_product", lambda *_: None)
    case = draw(layer, 1, channels, channels, heads=4)
    case = case.but(x=torch.empty(side, side, channels, dtype=BF16))
    assert 0.5 < peak_tensors(lambda case: predict(case, inplace=True), case) <= 1.3


@pytest.mark.parametrize("side", [365, 513])
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_a_call_in_place_is_lean(idle_gpu, monkeypatch, layer, side):
    monkeypatch.setattr(torch, "mm", lambda a, b, out: out)  # only memory is at issue
    monkeypatch.setattr(gpu.KernelStages, "batched_product", lambda *_: None)
    case = draw(layer, 1, CHANNELS, 512 if layer == "swiglu" else 128, heads=4)
    case = case.but(x=torch.empty(side, side, CHANNELS))
    assert 0.5 < peak_tensors(lambda case: predict(case, inplace=True), case) <= 1.3


@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_a_lean_pass_allocates_nothing_once_it_has_written_to_x(idle_gpu, monkeypatch, layer):
    monkeypatch.setattr(passes, "SMALLEST_LEAN_IN_PLACE", 0)
    finish = gpu.KernelStages.finish

    def marked(stages, *arguments):
        with torch.profiler.record_function("" if type(stages) is gpu.Rehearsal else "finish"):
            finish(stages, *arguments)

    monkeypatch.setattr(gpu.KernelStages, "finish", marked)
    case = draw(layer, 50, precision=Precision(F32, BF16), batch=(2,), dropout="rows")
    events = events_of(lambda: predict(case, inplace=True))
    writes = [index for index, event in enumerate(events) if event.name() == "finish"]
    assert len(writes) > 2
    assert [event.nbytes() for event in events[writes[0] :] if event.nbytes() > 0] == []


@pytest.mark.parametrize("layer", ONE_OF_EACH[:2])
def test_nor_does_a_fused_one(idle_gpu, monkeypatch, layer):
    monkeypatch.setattr(passes, "SMALLEST_LEAN_IN_PLACE", 0)
    # On a CPU it copies its operands.
    monkeypatch.setattr(gpu.KernelStages, "batched_product", lambda *_: None)
    launch = FusedStages.launch

    def marked(fused, *arguments, **operands):
        launch(fused, *arguments, **operands)
        writes = "result" in operands and type(fused.stages) is not gpu.Rehearsal
        with torch.profiler.record_function("written" if writes else ""):
            pass

    monkeypatch.setattr(FusedStages, "launch", marked)
    case = draw(layer, 50, 64, 64, Precision(F16, F32), batch=(2,), dropout="rows")
    events = events_of(lambda: predict(case, inplace=True))
    writes = [index for index, event in enumerate(events) if event.name() == "written"]
    assert len(writes) >= 2
    assert [event.nbytes() for event in events[writes[0] :] if event.nbytes() > 0] == []

"""A replayed prediction is the model's own, to the bit, or else is not replayed."""

import copy
import gc
import itertools
import random
import threading
import warnings
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import evoformer.compat
from evoformer import _usage
from evoformer._torch.routing import HAS_CUSTOM_OPS
from evoformer.compat import collector
from evoformer.compat.models import fused
from evoformer.compat.replay import VARIABLE, capture, loop, prediction, recording, sampler, tape
from evoformer.errors import EvoformerError
from tests.compat.replayed_model import (
    BLOCKS,
    STEPS,
    WIDTH,
    LoopingModel,
    Model,
    usual_block,
    usual_step,
)

pytestmark = pytest.mark.skipif(not HAS_CUSTOM_OPS, reason="replay needs torch 2.4")

ALL = {"steps": STEPS - 2, "blocks": 2 * BLOCKS - 2}
NO_STEPS, NO_BLOCKS = {"blocks": ALL["blocks"]}, {"steps": ALL["steps"]}


class Bench:
    def __init__(self, device, monkeypatch, capsys):
        self.device, self._patch, self._capsys = device, monkeypatch, capsys
        self.mode = torch.inference_mode

    def model(self, *bodies, kind=Model, **named):
        torch.manual_seed(0)
        return kind(*bodies, **named).to(self.device).eval()

    def templates(self, seed=0, tokens=7):
        generator = torch.Generator().manual_seed(seed)
        return torch.randn(4, tokens, tokens, WIDTH, generator=generator).to(self.device)

    def predict(self, model, is_replayed, templates=None, **options):
        self._patch.setenv(VARIABLE, str(int(is_replayed)))
        torch.manual_seed(1)
        random.seed(1)
        with self.mode():
            results = model(self.templates() if templates is None else templates, **options)
        return [*results, torch.rand(3, device=self.device), torch.rand(3), random.random()]

    def compare(self, model, templates=None, **options):
        """Gives what was replayed, and what was said."""
        expected = self.predict(copy.deepcopy(model), False, templates, **options)
        _usage.replayed.clear()
        found = self.predict(model, True, templates, **options)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
        return dict(_usage.replayed), self._capsys.readouterr().err


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def bench(request, monkeypatch, capsys):
    for module in prediction, sampler:
        monkeypatch.setattr(module, "DEVICES", {request.param})
    monkeypatch.setattr(prediction, "_refusals", Counter())
    monkeypatch.setattr(evoformer.compat, "_said", set())
    yield Bench(request.param, monkeypatch, capsys)
    _usage.replayed.clear()


on_a_gpu = pytest.mark.parametrize(
    "bench", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def sums_into_a_constant(self, x, t, conditioning):
    total = self.condition(conditioning["single"]).repeat(3, 1, 1)
    row = total[1]  # a view from before it changes
    total[:, 2:] += x[:, 2:]
    return total + row * t


def changes_a_constant_after_reading_it(self, x, t, conditioning):
    constant = self.condition(conditioning["single"])
    x = x * constant
    constant.mul_(2)
    return (x + constant).tanh()


def overwrites_its_input(self, x, t, conditioning):
    return x.mul_(t).add_(self.condition(conditioning["single"])).tanh_()


def returns_a_constant(self, x, t, conditioning):
    return self.condition(conditioning["single"]).repeat(3, 1, 1)


def draws(self, x, t, conditioning):
    return functional.dropout(x, 0.3) + torch.randn(WIDTH, device=x.device) * t


def indexes_by_constants(self, x, t, conditioning):
    chosen = conditioning["single"][:, 0] > conditioning["single"][:, 0].mean()
    count, x = int(chosen.sum()), x.clone()
    x[:, chosen] = x[:, chosen].cos() * count
    x[:, [0, 2]] = 0.5
    return x[..., torch.arange(WIDTH).flip(0)] + torch.tensor([1.0], device=x.device)


def sums_segments(self, x, t, conditioning):
    lengths = torch.tensor([[2, 5]] * 3, device=x.device)
    sums = torch.segment_reduce(x, "mean", lengths=lengths, axis=1)
    return x - sums.repeat_interleave(lengths[0], 1) * t


def changes_shapes_and_types(self, x, t, conditioning):
    y = (x * t).unsqueeze_(0).transpose_(1, 2).contiguous().view(torch.int32).bitwise_and(-256)
    low, high = y.view(torch.float32)[0].transpose(0, 1).sort(-1).values.chunk(2, -1)
    return torch.cat([high, low], -1).tanh()


def under_autocast(self, x, t, conditioning):
    with torch.autocast(x.device.type, torch.bfloat16):
        return usual_step(self, x, t, conditioning).square().float().sin()


def calls_our_ops(self, x, t, conditioning):
    q = self.update(x).unflatten(-1, (2, 8))
    bias = (conditioning["single"] @ conditioning["single"].T).expand(1, 2, -1, -1)
    with torch.autocast(x.device.type, torch.bfloat16):
        attended = fused.attend(q, q, q, [None, bias], 8).flatten(-2)
    return (attended + evoformer.attention(*[q[None]] * 3)[0].flatten(-2)).tanh()


def gives_nans(self, x, t, conditioning):
    return x.log()


REPLAYED = [
    *(usual_step, sums_into_a_constant, changes_a_constant_after_reading_it),
    *(overwrites_its_input, returns_a_constant, draws, indexes_by_constants, sums_segments),
    *(changes_shapes_and_types, under_autocast, calls_our_ops, gives_nans),
]


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("step", REPLAYED)
def test_a_step_is_replayed(bench, step, mode):
    bench.mode = mode
    assert bench.compare(bench.model(step)) == (ALL, "")


def test_what_does_not_depend_on_the_step_is_done_once(bench):
    with mock.patch.object(tape.Tape, "run", autospec=True, side_effect=tape.Tape.run) as run:
        bench.compare(bench.model())
    names = [str(step.function) for step in run.call_args.args[0].steps]
    assert [name.split(".")[1] for name in names] == ["mul", "addmm", "sin", "sqrt", "mul", "add"]


def reads_a_value(self, x, t, conditioning):
    return x.sin() if t[0] > 1 else x.cos()


def reads_a_list(self, x, t, conditioning):
    return x.sin() * t.flatten().tolist()[0]


def catches_everything(self, x, t, conditioning):
    try:
        return x.sin() * t[0].item()
    except Exception:
        return x


def selects_by_value(self, x, t, conditioning):
    return x - x[x > 0].mean()


def counts_its_calls(self, x, t, conditioning):
    self.calls = getattr(self, "calls", 0) + 1
    return x.sin() * (1 + (self.calls > 8))


def keeps_a_history(self, x, t, conditioning):
    vars(self).setdefault("history", []).append(x.sin())
    return self.history[-1] + (len(self.history) > 8)


_kept = []


def keeps_a_tensor_elsewhere(self, x, t, conditioning):
    _kept[:] = [x.sin()]
    return _kept[0] + 1


def writes_to_a_weight(self, x, t, conditioning):
    self.update.bias.add_(0.1)
    return self.update(x).sin()


def writes_to_its_conditioning(self, x, t, conditioning):
    return x.sin() * conditioning["single"].add_(x[0]).sin_()


def draws_in_python(self, x, t, conditioning):
    return x.sin() * (1 + (random.random() > 0.9))


_generator = torch.Generator()


def draws_from_its_own_generator(self, x, t, conditioning):
    return x.sin() + torch.rand(WIDTH, generator=_generator.manual_seed(0)).to(x.device)


def runs_a_kernel_unseen(self, x, t, conditioning):
    out = torch.zeros(x.shape, device=x.device)
    with torch._C._DisableTorchDispatch():
        torch.sin(x, out=out)
    return out + t


REFUSED = [
    (reads_a_value, "reads a changing value on the host"),
    (catches_everything, "reads a changing value on the host"),
    (reads_a_list, "no replay"),
    (selects_by_value, "depends on a changing value"),
    (counts_its_calls, "changes its own state"),
    (keeps_a_history, "changes its own state"),
    (keeps_a_tensor_elsewhere, "keeps a tensor"),
    (writes_to_a_weight, "outlives the call"),
    (writes_to_its_conditioning, "outlives the call"),
    (draws_in_python, "random numbers on the host"),
    (draws_from_its_own_generator, "generator of its own"),
    (runs_a_kernel_unseen, "differed from its code"),
]


@pytest.mark.parametrize(("step", "reason"), REFUSED)
def test_a_step_that_cannot_be_replayed_runs_as_it_is(bench, step, reason):
    replayed, said = bench.compare(bench.model(step))
    assert replayed == NO_STEPS
    assert reason in said and said.startswith("evoformer: ran tests's Denoiser as it is")
    assert bench.compare(bench.model(step)) == (NO_STEPS, ""), "it is said once"


LONG = loop._MOST_UNCHECKED + 4


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("step", REPLAYED)
def test_a_loop_replays_all_but_its_first_step(bench, step, mode):
    bench.mode = mode
    assert bench.compare(bench.model(step, kind=LoopingModel)) == (ALL | {"steps": STEPS - 1}, "")


def test_a_loop_runs_its_code_twice_and_the_gpu_has_work_for_the_second(bench):
    events = mock.Mock()

    def noted(note, function):
        return lambda *given: (note(), function(*given))[1]

    model = bench.model(noted(events.code, usual_step), kind=LoopingModel)
    model.blocks, replay = nn.ModuleList(), noted(events.replay, recording.Recording.replay)
    with mock.patch.object(recording.Recording, "replay", replay):
        bench.predict(model, True, steps=LONG)
    expected = ["code", *["replay"] * loop._MOST_UNCHECKED, "code", *["replay"] * 3]
    assert [call[0] for call in events.mock_calls] == expected


def counts_and_reads(self, x, t, conditioning):
    """As a cache of steps would."""
    return reads_a_value(self, counts_its_calls(self, x, t, conditioning), t, conditioning)


@pytest.mark.parametrize("steps", [STEPS, LONG])
@pytest.mark.parametrize(("step", "reason"), [*REFUSED, (counts_and_reads, "its own state")])
def test_a_loop_that_cannot_be_replayed_takes_its_steps_again(bench, step, reason, steps):
    replayed, said = bench.compare(bench.model(step, kind=LoopingModel), steps=steps)
    assert replayed == NO_STEPS and reason in said


def starts_otherwise(self, x, t, conditioning):
    is_first = conditioning.setdefault("is_first", [True])
    x, is_first[0] = x.cos() if is_first[0] else x.sin(), False
    return x


def test_a_loop_whose_first_step_differs_is_recorded_again(bench):
    model = bench.model(starts_otherwise, kind=LoopingModel)
    assert bench.compare(model, steps=LONG) == (ALL | {"steps": LONG - 3}, "")


@pytest.mark.parametrize("failing", [1, 2, 6, LONG - 1])
@pytest.mark.parametrize("step", [draws, runs_a_kernel_unseen])
def test_a_loop_that_runs_out_of_memory_still_checks_its_replays(bench, step, failing):
    replay, count = recording.Recording.replay, itertools.count(1)

    def fails_once(*given):
        return out_of_memory() if next(count) == failing else replay(*given)

    model = bench.model(step, kind=LoopingModel)
    model.blocks = nn.ModuleList()
    with mock.patch.object(recording.Recording, "replay", fails_once):
        replayed, said = bench.compare(model, steps=LONG)
    assert replayed.get("steps", 0) == (failing - 1 if step is draws else 0) and "no replay" in said


@pytest.mark.parametrize(
    ("kind", "step", "recordings"),
    [(Model, reads_a_value, 3), (LoopingModel, runs_a_kernel_unseen, 6)],
)
def test_a_model_that_is_always_refused_stops_paying_for_recordings(bench, kind, step, recordings):
    model = bench.model(step, kind=kind)
    model.blocks = nn.ModuleList()
    with mock.patch.object(prediction, "Recording", side_effect=recording.Recording) as record:
        for _ in range(5):
            bench.predict(model, True)
    assert record.call_count == recordings


@pytest.mark.parametrize("part", ["denoiser.update", "denoiser"])
def test_a_hook_sees_every_step(bench, part):
    model, seen = bench.model(), []
    model.get_submodule(part).register_forward_hook(lambda *_: seen.append(None))
    replayed, said = bench.compare(model)
    assert replayed == NO_STEPS and "has a hook" in said and len(seen) == 2 * STEPS


@pytest.mark.parametrize("kind", [Model, LoopingModel])
def test_nothing_is_stale_from_one_prediction_to_the_next(bench, kind):
    model, expected = bench.model(kind=kind), (ALL | {"steps": STEPS - 1 - (kind is Model)}, "")
    checkpoint = copy.deepcopy(model.state_dict())
    templates = bench.templates(1)
    assert bench.compare(model, templates) == expected
    assert bench.compare(model, templates.copy_(bench.templates(2))) == expected
    for weight in model.parameters():
        weight.data.mul_(1.5)
    assert bench.compare(model, templates) == expected
    model.load_state_dict(checkpoint)
    assert bench.compare(model, templates) == expected
    assert bench.compare(model, bench.templates(3, tokens=12)) == expected


def halved(module):
    return {name: value / 2 for name, value in module.state_dict().items()}


CHANGES = {
    "data in place": lambda model, _: model.denoiser.condition.weight.data.mul_(2),
    "data replaced": lambda m, _: setattr(w := m.denoiser.condition.weight, "data", w.data * 2),
    "a checkpoint": lambda model, _: model.load_state_dict(halved(model)),
    "a checkpoint assigned": lambda model, _: model.load_state_dict(halved(model), assign=True),
    "an initialiser": lambda model, _: nn.init.ones_(model.denoiser.condition.weight),
    "a foreach op": lambda model, _: torch._foreach_mul_(list(model.denoiser.parameters()), 2),
    "a setting": lambda model, _: setattr(model.denoiser, "body", sums_into_a_constant),
    "conditioning in place": lambda _, given: given["single"][2:].neg_(),
    "conditioning by index": lambda _, given: given["single"].__setitem__(0, 1),
    "conditioning by an operator": lambda _, given: given["single"].__imul__(2),
    "conditioning as a result": lambda _, given: torch.sin(given["single"], out=given["single"]),
    "conditioning by a flag": lambda _, given: functional.relu(given["single"], True),
    "conditioning replaced": lambda _, given: given.update(single=-given["single"]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps_is_seen(bench, change):
    def between(step, model, conditioning):
        if step == 6:
            CHANGES[change](model, conditioning)

    replayed, said = bench.compare(bench.model(), between=between)
    assert replayed["steps"] == STEPS - 4 and not said


@pytest.mark.parametrize("change", ["conditioning replaced", "data in place"])
@pytest.mark.parametrize("period", [1, 3])
def test_changes_that_never_stop_are_said(bench, change, period):
    def between(step, model, conditioning):
        vars(model).setdefault("kept", []).append(conditioning["single"])
        if step % period == 0:
            CHANGES[change](model, conditioning)

    _, said = bench.compare(bench.model(), between=between, steps=40)
    assert "chang" in said


def test_a_schedule_that_is_changed_is_read_again(bench):
    schedule = torch.arange(5.0, device=bench.device)
    with prediction.predicting() as current, sampler.SamplerMode(current):
        before = schedule[1].item(), bool(schedule[1] > 1)
        schedule[:2] += 1
        assert before == (1, False) and (float(schedule[1]), bool(schedule[1] > 1)) == (2, True)


def in_place_block(self, z, mask):
    return z.add_(self.update(z).relu() * torch.rand_like(mask))


def autocast_block(self, z, mask):
    with torch.autocast(z.device.type, torch.bfloat16):
        return usual_block(self, z, mask).float()


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
@pytest.mark.parametrize("block", [in_place_block, autocast_block])
def test_blocks_share_a_recording(bench, block, mode):
    bench.mode = mode
    with torch.autocast(bench.device, enabled=False):  # an outer one keeps the cache of casts
        assert bench.compare(bench.model(block=block)) == (ALL, "")


@pytest.mark.parametrize(
    "alter",
    [
        lambda block: setattr(block, "scale", 2),
        lambda block: setattr(block, "body", in_place_block),
        lambda block: setattr(block.update, "bias", None),
        lambda block: block.update.register_forward_hook(lambda *call: -call[-1]),
        lambda block: block.train(),
    ],
)
def test_a_block_that_differs_does_not_share(bench, alter):
    alter((model := bench.model()).blocks[4])
    replayed, _ = bench.compare(model)
    assert replayed["blocks"] == ALL["blocks"] - 2


def test_a_block_that_reads_another_tensor_sees_it_change(bench):
    scale = torch.ones(1, device=bench.device)

    def block(self, z, mask):
        return usual_block(self, z, mask) * scale.cos()

    model = bench.model(block=block)
    model.blocks[4].register_forward_hook(lambda *_: scale.fill_(2) and None)
    model.templates.register_forward_hook(lambda *_: scale.fill_(1) and None)
    replayed, said = bench.compare(model)
    assert replayed == NO_BLOCKS and "neither an input nor a weight" in said


def test_large_blocks_few_steps_and_training_are_not_replayed(bench, monkeypatch):
    model = bench.model()
    assert bench.compare(model, steps=STEPS - 1) == (NO_STEPS, "")
    monkeypatch.setattr(prediction, "_MOST_PAIRS", 48)
    assert bench.compare(model) == (NO_BLOCKS, "")
    assert bench.compare(model.train()) == ({}, "")
    bench.mode = torch.enable_grad
    assert bench.compare(model.eval()) == ({}, "")


def test_equal_templates_are_computed_once(bench):
    model, templates = bench.model(), bench.templates()
    templates[2:] = templates[1]
    with mock.patch.object(functional, "linear", side_effect=functional.linear) as linear:
        bench.compare(model, templates)
    assert sum(call.args[1] is model.templates.embed.weight for call in linear.mock_calls) == 2


def test_templates_that_draw_are_each_computed(bench):
    model = bench.model()
    model.templates.embed = nn.Sequential(model.templates.embed, nn.Dropout())
    model.templates.embed.train()
    bench.compare(model, bench.templates()[:1].repeat(4, 1, 1, 1))


def out_of_memory(*_, **__):
    raise torch.cuda.OutOfMemoryError("no room")


@pytest.mark.parametrize("where", ["__init__", "check", "replay"])
def test_running_out_of_memory_leaves_the_models_code(bench, monkeypatch, where):
    monkeypatch.setattr(prediction, "_MOST_PAIRS", 0)
    if where == "replay":
        monkeypatch.setattr(recording.Recording, "check", lambda *_: None)
    monkeypatch.setattr(recording.Recording, where, out_of_memory)
    replayed, said = bench.compare(bench.model())
    assert not replayed and "short of memory" in said


@on_a_gpu
def test_a_sampler_that_needs_our_memory_gets_it(bench):
    def step(self, x, t, conditioning):
        return x.sin() * torch.ones(2**26, device=x.device)[:WIDTH]

    def between(step, model, _):
        if step == 6:
            torch.empty(3 * 2**26 + 2**25, device="cuda")

    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 2**30 + 2**26
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        replayed, said = bench.compare(bench.model(step), between=between)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert replayed["steps"] == 4 and "short of memory" in said


@on_a_gpu
def test_constants_that_would_fill_the_gpu_are_not_kept(bench, monkeypatch):
    monkeypatch.setattr(capture, "available_memory", lambda _: 64)
    replayed, said = bench.compare(bench.model())
    assert not replayed and "short of memory" in said


@pytest.mark.parametrize("kind", [Model, LoopingModel])
def test_nothing_outlives_a_prediction(bench, kind):
    references, start = [], recording.Recording.__init__

    def noted(self, *arguments, **named):
        references.append(weakref.ref(self))
        start(self, *arguments, **named)

    gc.disable()
    try:
        with mock.patch.object(recording.Recording, "__init__", noted):
            bench.predict(bench.model(kind=kind), True)
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()


@on_a_gpu
def test_a_screen_of_many_sizes_stays_flat(bench):
    model, held = bench.model(), []
    for index in range(200):
        bench.predict(model, True, bench.templates(index, tokens=20 + index * 37 % 200))
        gc.collect(0)
        torch.cuda.synchronize()
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert _usage.replayed["steps"] == 200 * ALL["steps"]
    assert held[-1][0] == held[0][0]
    assert max(reserved for _, reserved in held) <= held[0][1] + 2**25


@on_a_gpu
def test_the_sampler_does_not_wait_between_replayed_steps(bench):
    def between(step, *_):
        torch.cuda.set_sync_debug_mode(2 if step > 2 else 0)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            bench.predict(bench.model(), True, between=between)
    finally:
        torch.cuda.set_sync_debug_mode(0)
    assert _usage.replayed == ALL


@on_a_gpu
def test_an_op_that_waits_is_not_captured(bench):
    def step(self, x, t, conditioning):
        return x.sin() + torch.linalg.inv(x[..., :3, :3]).sum().sin()

    replayed, said = bench.compare(bench.model(step))
    assert replayed == NO_STEPS and "waits for the GPU" in said


@on_a_gpu
def test_a_capture_that_fails_leaves_the_gpu_usable(bench):
    @torch.library.custom_op("evoformer_tests::wait", mutates_args=())
    def wait(x: torch.Tensor) -> torch.Tensor:
        torch.cuda.synchronize()
        return x.sin()

    replayed, said = bench.compare(bench.model(lambda self, x, *_: wait(x)))
    assert replayed == NO_STEPS and "no replay" in said
    torch.cuda.empty_cache()
    assert bench.compare(bench.model(draws)) == (ALL, "")


def test_nothing_is_captured_while_another_thread_predicts(bench):
    has_started, may_end = threading.Event(), threading.Event()

    def other():
        with prediction.predicting():
            has_started.set()
            may_end.wait()

    (thread := threading.Thread(target=other)).start()
    try:
        has_started.wait()
        replayed, said = bench.compare(bench.model())
    finally:
        may_end.set()
        thread.join()
    assert not replayed and "another thread" in said


def test_a_compiled_model_is_left_to_its_compiler(bench):
    model = bench.model()
    expected = bench.predict(model, False)
    model.denoiser.compile(backend="eager", fullgraph=True)
    torch.testing.assert_close(bench.predict(model, True), expected, rtol=0, atol=0)
    assert _usage.replayed == NO_STEPS


@pytest.mark.parametrize("value", ["off", "no", "2"])
def test_an_unclear_switch_is_an_error(monkeypatch, value):
    monkeypatch.setenv(VARIABLE, value)
    with pytest.raises(EvoformerError, match="Set it to 0 or 1"):
        Model().eval()(torch.ones(1, 2, 2, WIDTH))


def test_a_prediction_gets_the_programs_own_collector(bench):
    own = gc.get_threshold()
    collector.slow_down()
    assert gc.get_threshold() != own
    bench.predict(bench.model(), True)
    assert gc.get_threshold() == own

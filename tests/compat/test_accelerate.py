"""Which layers are replaced, and that the rest are left alone. tests/clients has real models."""

import copy
import gc
import pickle
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import evoformer
from benchmarks.client_layer import randomise
from evoformer import _usage
from evoformer.compat.models import probe
from tests.compat.small_models import MASK, ONE_OF_EACH, Z, block, fork  # noqa: F401
from tests.ops.common import BF16, F16, normal

# ruff: noqa: F811


def results(block, call=None):
    block.zero_grad()
    z = Z.clone().requires_grad_()
    out = block(z, MASK) if call is None else call(z)
    out.backward(normal(out.shape, out.dtype, 2))
    return [out, z.grad, *(parameter.grad for parameter in block.parameters())]


def assert_as_before(block, expected):
    torch.testing.assert_close(results(block), expected, rtol=1e-4, atol=1e-4)


def test_a_model_computes_what_it_did_and_keeps_its_parameters(block):
    expected, other = results(randomise(block)), copy.deepcopy(block)
    before = {name: (id(p), p.detach().clone()) for name, p in block.named_parameters()}
    state = torch.get_rng_state()
    report = evoformer.accelerate(block)
    assert report.replaced == ("multiply", "attend", "attend.mha", "transition")
    assert str(report) == "Replaced 4 layers, and left 0."
    assert not _usage.calls

    assert_as_before(block, expected)
    assert _usage.calls == ONE_OF_EACH
    assert torch.equal(torch.get_rng_state(), state)
    assert list(block.state_dict()) == list(before)
    for name, parameter in block.named_parameters():
        assert id(parameter) == before[name][0] and torch.equal(parameter, before[name][1])

    other(Z, MASK)
    assert _usage.calls == ONE_OF_EACH, "another model of the same classes changed"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_stays_accelerated_on_its_own_weights(block, duplicate):
    evoformer.accelerate(block)
    twin = randomise(duplicate(block))
    assert not torch.allclose(twin(Z, MASK), block(Z, MASK))
    assert _usage.calls["transition"] == 2


class Adapted(nn.Linear):
    """As LoRA starts: equal to the layer that it wraps."""


def _subclass(layer):
    layer.__class__ = type("Mine", (type(layer),), {})


def _bias_for_q(layer):
    layer.mha.linear_q.bias = nn.Parameter(torch.ones(16))


def _two_axes(layer):
    layer.layer_norm = nn.LayerNorm((6, 16))


# By a part of the reason: the layer, and what is done to it.
ALTERATIONS = {
    "eps is 0.01": ("multiply", lambda layer: setattr(layer.layer_norm_out, "eps", 1e-2)),
    "a subclass": ("multiply", _subclass),
    "Adapted, which we": ("multiply", lambda layer: setattr(layer, "linear_g", Adapted(16, 16))),
    "has a hook": ("multiply", lambda layer: layer.linear_z.register_forward_hook(lambda *_: None)),
    "forward of its own": ("multiply", lambda layer: setattr(layer.linear_g, "forward", torch.sin)),
    "holds precision": ("multiply", lambda layer: setattr(layer.linear_g, "precision", BF16)),
    "Parametrized": ("multiply", lambda m: nn.utils.parametrizations.weight_norm(m.linear_g)),
    "only one side": ("multiply", lambda layer: setattr(layer.linear_a_p, "bias", None)),
    "has a bias": ("attend", _bias_for_q),
    "c_hidden is 2": ("attend", lambda layer: setattr(layer.mha, "c_hidden", 2)),
    "over 2 axes": ("transition", _two_axes),
}


@pytest.mark.parametrize("reason", ALTERATIONS)
def test_an_altered_layer_is_left_alone_and_that_is_said_once(block, reason, capsys):
    name, alter = ALTERATIONS[reason]
    alter(getattr(randomise(block), name))
    expected = block(Z, MASK)
    report = evoformer.accelerate(block)
    assert list(report.left) == [name] and reason in report.left[name]
    block(Z, MASK)
    torch.testing.assert_close(block(Z, MASK), expected, rtol=1e-4, atol=1e-4)
    assert sum(_usage.calls.get(function, 0) for function in ONE_OF_EACH) == 4
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("evoformer: left ") and reason in line


class LowRank(nn.Module):
    """As LoRA wraps a projection: `weight` is still the base's."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias
        self.down, self.up = nn.Linear(base.in_features, 2), nn.Linear(2, base.out_features)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def _lora(layer):
    layer.mha.linear_q, layer.linear = LowRank(layer.mha.linear_q), LowRank(layer.linear)


def _gathered_for_each_call(layer):
    """As ZeRO-3 does it: a weight is empty but while its own module runs."""
    for module in layer.modules():
        whole = {weight: weight.data for weight in module.parameters(recurse=False)}

        def gather(module, _, whole=whole):
            module.calls_so_far = getattr(module, "calls_so_far", 0) + 1
            for weight, data in whole.items():
                weight.data = data

        def release(*_, whole=whole):
            for weight in whole:
                weight.data = torch.empty(0)

        module.register_forward_pre_hook(gather)
        module.register_forward_hook(release)
        release()


def _dispatched(layer):
    """As device_map does it: each module's forward is wrapped on the instance."""
    for module in layer.modules():
        module._old_forward, module._hf_hook = module.forward, object()
        module.forward = lambda *a, module=module, **k: module._old_forward(*a, **k) * 1.5


@pytest.mark.parametrize("wrap", [_lora, _gathered_for_each_call, _dispatched])
def test_attention_is_served_between_projections_that_are_wrapped(block, wrap, capsys):
    evoformer.accelerate(type(block)())  # as under `evoformer run`, the class is changed first
    wrap(randomise(block).attend)
    with torch.no_grad():
        expected = block(Z, MASK)
        evoformer.accelerate(block)
        for _ in range(2):
            torch.testing.assert_close(block(Z, MASK), expected, rtol=1e-4, atol=1e-4)
    assert _usage.calls == {"attention": 2, "triangle_multiplicative_update": 2, "transition": 2}
    (line,) = capsys.readouterr().err.splitlines()
    assert "only the attention between them is served" in line


def test_a_low_rank_update_gets_its_gradients(block):
    _lora(block.attend)
    expected = results(randomise(block))
    evoformer.accelerate(block)
    assert_as_before(block, expected)
    assert _usage.calls["attention"] == 1


def test_known_code_is_never_run_to_judge_it(block, monkeypatch):
    """So ranks do not wait on CPU threads, and a GPU need not be able to run the model's code."""
    monkeypatch.delattr(probe, "Probe")
    monkeypatch.setenv("EVOFORMER_FORKS", "probe")
    evoformer.accelerate(block)
    with torch.autocast("cpu", BF16):
        block(Z, MASK)
    assert _usage.calls == ONE_OF_EACH


@pytest.mark.parametrize("name", ["multiply", "attend"])
def test_a_repeated_call_is_cheap_to_guard_and_adapt(block, name):
    """In Python calls, which unlike a clock do not vary with the machine's load."""
    evoformer.accelerate(block)
    layer, called = getattr(block, name), []
    layer(Z, MASK)

    def count(frame, event, _):
        if event == "call" and "/evoformer/compat/" in frame.f_back.f_code.co_filename:
            called.append(frame.f_code.co_name)

    sys.setprofile(count)
    try:
        layer(Z, MASK)
    finally:
        sys.setprofile(None)
    assert "holds" in called and "__getattr__" not in called and len(called) < 30, called


def test_a_model_that_has_run_is_freed_at_once(block):
    other = type(block)()
    evoformer.accelerate(other)
    other(Z, MASK)
    weights = [weakref.ref(weight) for weight in other.parameters()]
    gc.disable()
    try:
        del other
        assert all(weight() is None for weight in weights)
    finally:
        gc.enable()


def test_a_pickled_model_needs_nothing_of_ours(block):
    evoformer.accelerate(block)
    block(Z, MASK)
    assert b"evoformer.compat" not in pickle.dumps(block)


def test_the_flags_that_frameworks_put_on_every_module_count_for_nothing(block):
    for module in block.modules():
        module._is_hf_initialized = module._is_fsdp_managed_module = True
    assert not evoformer.accelerate(block).left


def test_flash_mask_counts_only_under_use_flash(block, capsys):
    heads, x = randomise(block).attend.mha, Z[0]
    expected = [heads(x, x, use_flash=flag, flash_mask=MASK[0]) for flag in (False, True)]
    evoformer.accelerate(block)
    found = [heads(x, x, use_flash=flag, flash_mask=MASK[0]) for flag in (False, True)]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    assert _usage.calls == {"attention": 1} and not capsys.readouterr().err


@pytest.mark.skipif(torch.__version__ < "2.4", reason="needs float16 on the CPU")
def test_calls_in_which_the_model_keeps_more_precision_go_to_it(block):
    evoformer.accelerate(block)
    block.transition.layer_norm.half()
    with torch.autocast("cpu", BF16):
        assert block.transition(Z.to(F16)).dtype == BF16
    assert not _usage.calls


def test_a_hook_counts_only_while_it_is_there(block):
    evoformer.accelerate(block)
    seen = []
    block.transition(Z)
    with block.transition.linear_1.register_forward_hook(lambda *_: seen.append("part")):
        block.transition(Z)
    with block.transition.register_forward_hook(lambda *_: seen.append("layer")):
        block.transition(Z)
    assert (seen, _usage.calls) == (["part", "layer"], {"transition": 2})


def test_kernel_flags_count_for_nothing_and_unknown_arguments_for_all(block, capsys):
    evoformer.accelerate(randomise(block))
    block.attend(Z, MASK, 2, use_deepspeed_evo_attention=True)
    once, twice = block.multiply(Z, doubled=False), block.multiply(Z, doubled=True)
    torch.testing.assert_close(2 * once, twice, rtol=1e-4, atol=1e-4)
    assert _usage.calls == {"triangle_self_attention": 1, "triangle_multiplicative_update": 1}
    assert "it was given doubled" in capsys.readouterr().err


def test_the_convention_for_updates_in_place(block):
    expected = Z + randomise(block).multiply(Z, MASK)
    evoformer.accelerate(block)
    z = Z.clone()
    with torch.inference_mode():
        assert block.multiply(z, MASK, inplace_safe=True, _add_with_inplace=True) is z
    torch.testing.assert_close(z, expected.detach(), rtol=1e-4, atol=1e-4)
    assert _usage.calls == {"triangle_multiplicative_update": 1}


def test_calls_that_we_do_not_take_go_to_the_model(block):
    evoformer.accelerate(block)
    assert block.multiply(Z[0], MASK).shape == Z.shape  # the mask has more axes than z
    assert block.transition(Z, MASK.clone().requires_grad_()).shape == Z.shape
    assert not _usage.calls


def test_a_width_past_the_limits(block):
    report = evoformer.accelerate(type(block)(12))
    assert report.replaced == ("attend.mha",)
    assert "multiply and 1 more: C, the last axis of x, is 12" in str(report)


def test_a_transition_past_the_limits_is_left_without_a_word(block, capsys):
    wide = type(block.transition)(768)
    assert "C, the last axis of x, is 768" in evoformer.accelerate(wide).left[""]
    wide(normal((2, 768)))
    assert not (_usage.calls or _usage.left_alone or capsys.readouterr().err)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_first_call_inside_a_checkpoint(block, reentrant):
    expected = results(randomise(block))
    evoformer.accelerate(block)
    got = results(block, lambda z: checkpoint(block, z, MASK, use_reentrant=reentrant))
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    assert _usage.calls["triangle_multiplicative_update"] == 2


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.4", reason="needs torch 2.4")
def test_a_compiled_model_stays_one_graph(block, capsys):
    expected = results(randomise(block))
    evoformer.accelerate(block)
    compiled = torch.compile(block, backend="aot_eager", fullgraph=True)
    got = results(block, lambda z: compiled(z, MASK))
    torch.compiler.reset()
    torch.testing.assert_close(got, expected, rtol=1e-4, atol=1e-4)
    if torch.__version__ >= "2.13":
        assert _usage.calls == ONE_OF_EACH
    else:
        assert not _usage.calls and "needs torch 2.13" in capsys.readouterr().err


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_torchscript_still_compiles_the_models_own_code(block):
    expected = randomise(block).transition(Z, MASK)
    evoformer.accelerate(block)
    torch.testing.assert_close(torch.jit.script(block.transition)(Z, MASK), expected)


def test_what_is_no_model_of_ours():
    assert "no layer of this Linear" in str(evoformer.accelerate(nn.Linear(8, 8)))
    with pytest.raises(TypeError, match="model is a dict"):
        evoformer.accelerate({})

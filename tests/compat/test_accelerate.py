"""Which layers are replaced, and that the rest are left alone. tests/clients has real models."""

import copy
import importlib
import pickle
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import evoformer
from benchmarks.client_layer import randomise
from evoformer import _usage, compat
from tests.compat.conftest import write
from tests.compat.small_openfold import FILES
from tests.ops.common import BF16, normal

ONE_OF_EACH = {"triangle_multiplicative_update": 1, "triangle_self_attention": 1, "transition": 1}
Z, MASK = normal((2, 6, 6, 16)), (normal((2, 6, 6), seed=1) > -0.5).float()


@pytest.fixture
def block(tmp_path, monkeypatch):
    """Of classes that are new for each test."""
    monkeypatch.syspath_prepend(write(tmp_path, FILES))
    for name, fresh in ("models", {}), ("left_alone", {}), ("calls", type(_usage.calls)(int)):
        monkeypatch.setattr(_usage, name, fresh)
    monkeypatch.setattr(compat, "_said", set())
    yield importlib.import_module("openfold.model.block").Block()
    for name in [name for name in sys.modules if name.partition(".")[0] == "openfold"]:
        del sys.modules[name]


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


def _other_sum(layer):
    # The output's weight is zero, so only other weights can show this.
    type(layer).combine = lambda self, a, b: torch.einsum("...ikc,...kjc->...ijc", a, b)


def _cut_gradient(layer):
    combine = type(layer).combine
    type(layer).combine = lambda self, a, b: combine(self, a.detach(), b)


ALTERATIONS = {
    "another result": _other_sum,
    "gives another": lambda layer: setattr(layer.layer_norm_out, "eps", 1e-2),
    "other gradients": _cut_gradient,
    "a subclass": _subclass,
    "Adapted, which we do not know": lambda layer: setattr(layer, "linear_g", Adapted(16, 16)),
    "linear_z has a hook": lambda layer: layer.linear_z.register_forward_hook(lambda *_: None),
    "forward of its own": lambda layer: setattr(layer.linear_g, "forward", torch.sin),
    "precision of its own": lambda layer: setattr(layer.linear_g, "precision", torch.float32),
    "ParametrizedLinear": lambda layer: nn.utils.parametrizations.weight_norm(layer.linear_g),
}


@pytest.mark.parametrize("reason", ALTERATIONS)
def test_an_altered_layer_is_left_alone_and_that_is_said_once(block, reason, capsys):
    ALTERATIONS[reason](block.multiply)
    report = evoformer.accelerate(block)
    assert list(report.left) == ["multiply"] and reason in report.left["multiply"]
    block(Z, MASK), block(Z, MASK)
    assert _usage.calls == {"triangle_self_attention": 2, "transition": 2}
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("evoformer: left ") and reason in line


def test_a_hook_counts_only_while_it_is_there(block):
    evoformer.accelerate(block)
    seen = []
    block.transition(Z)
    with block.transition.linear_1.register_forward_hook(lambda *_: seen.append("part")):
        block.transition(Z)
    with block.transition.register_forward_hook(lambda *_: seen.append("layer")):
        block.transition(Z)
    assert (seen, _usage.calls) == (["part", "layer"], {"transition": 2})


def test_a_layer_that_keeps_float32_under_autocast_is_left_there(block, capsys):
    layer = type(block.transition)
    inner = layer.forward

    def forward(self, z, mask=None):
        with torch.autocast("cpu", enabled=False):
            return inner(self, z.float(), mask).to(z.dtype)

    layer.forward = forward
    evoformer.accelerate(block)
    with torch.autocast("cpu", BF16):
        block(Z, MASK)
    assert "transition" not in _usage.calls and "keeps more precision" in capsys.readouterr().err
    block(Z, MASK)
    assert _usage.calls["transition"] == 1


def test_kernel_flags_count_for_nothing_and_unknown_arguments_for_all(block, capsys):
    evoformer.accelerate(randomise(block))
    block.attend(Z, MASK, 2, use_deepspeed_evo_attention=True)
    once, twice = block.multiply(Z, doubled=False), block.multiply(Z, doubled=True)
    torch.testing.assert_close(2 * once, twice, rtol=1e-4, atol=1e-4)
    assert _usage.calls == {"triangle_self_attention": 1, "triangle_multiplicative_update": 1}
    assert "it was given doubled" in capsys.readouterr().err


def test_a_version_with_other_arguments_runs_as_it_did(block, capsys):
    type(block.attend.mha).forward = lambda self, q_x, k_x, v_x: q_x + k_x + v_x
    assert list(evoformer.accelerate(block).left) == ["attend", "attend.mha"]
    assert torch.equal(block.attend.mha(Z, Z, -Z), Z)
    assert "left openfold's Attention alone: it was given v_x" in capsys.readouterr().err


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
    assert "multiply and 2 more: C, the last axis of x, is 12" in str(report)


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

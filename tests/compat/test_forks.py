"""Code and state that we do not know run as they are, whenever they come and however they hide."""

import copy
import functools
import sys
import types
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import evoformer
from benchmarks.client_layer import randomise
from evoformer import _usage
from evoformer.compat.models import probe, verdict
from evoformer.errors import EvoformerError
from tests.compat.small_models import MASK, ONE_OF_EACH, Z, block, fork  # noqa: F401
from tests.ops.common import BF16, normal

# ruff: noqa: F811

PRIMITIVES = "openfold.model.primitives"
DOUBLING = "update = update * (1 + doubled)"
MASKING = "update = self.mha(y, y, [(mask[..., None, None, :] - 1) * self.inf, bias])"
WINDOW = "(lambda i: (i[:, None] - i).abs() > 16)(x.new_ones(x.shape[-2]).cumsum(0))"

# Each passes a trial on five tame tokens.
FORKS = {
    "past 32 tokens": (DOUBLING, "update = update * min(1, 32 / z.shape[-2])"),
    "when chunking": (MASKING, f"{MASKING} * (2 if chunk_size else 1)"),
    "under no_grad": (DOUBLING, "update = update * (2 - torch.is_grad_enabled())"),
    "on large values": (DOUBLING, "update = update * (1 + (z.abs() > 99))"),
    "on empty rows": (MASKING, f"{MASKING} * mask.amax(-1)[..., None, None]"),
    "by a local window": ("self.inf, bias])", f"self.inf, bias - 99 * {WINDOW}])"),
    "by stochastic depth": (DOUBLING, "update = update * (torch.rand(()) > 0.5 * self.training)"),
    "by a tiny eps": ("self.combine(a, b)", "self.combine(a, b) / (1 + 1e-7 * z.abs().max()**2)"),
    "in a function that it calls": ("logits * scale,", "logits.clamp(max=30) * scale,"),
    "in a default": ("scale=1)", "scale=1.00001)"),
    "in a part": ("precision = None", "forward = lambda self, x: nn.Linear.forward(self, x * 1)"),
    "by a decorator": (
        "    def combine",
        "    @torch.autocast('cpu', enabled=False)\n    def combine",
    ),
}


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def primitives():
    return sys.modules[PRIMITIVES]


@pytest.mark.parametrize("name", FORKS)
def test_a_fork_runs_as_it_is(fork, name, capsys):
    theirs = randomise(fork(*FORKS[name])())
    ours = copy.deepcopy(theirs)
    left = [name for name in evoformer.accelerate(ours).left if name != "attend.mha"]
    z, mask = 100 * normal((1, 40, 40, 16)), torch.ones(1, 40, 40)
    mask[:, -2:] = 0
    assert left
    for name in left:
        outputs = []
        for model in theirs, ours:
            torch.manual_seed(3)
            with torch.no_grad():
                outputs.append(getattr(model, name)(z, mask, *[4] * (name == "attend")))
        close(*outputs)
    assert not _usage.calls.keys() & ONE_OF_EACH.keys()
    (line,) = capsys.readouterr().err.splitlines()
    assert "no version that we know" in line and "EVOFORMER_FORKS=probe" in line


def test_comments_docstrings_annotations_layout_and_other_methods_count_for_nothing(fork):
    block = fork(
        "def combine(self, a, b):",
        "def unused(self): return 1\n\n    def combine(\n self, a: 'A',\n b,\n) -> 'B':\n"
        '        """Said at length."""  # and again',
        'sides = "...ikc,...jkc"',
        "sides: str = ('...ikc,'   '...jkc')",
        "scale, LAST)",
        "(scale),\n LAST,\n)",
    )()
    assert not evoformer.accelerate(block).left


def test_a_fork_is_not_hidden_by_known_source_on_disk(fork):
    block = fork("(1 + doubled)", "(2 + doubled)")()
    path = Path(sys.modules[type(block.multiply).__module__].__file__)
    path.write_text(path.read_text().replace("(2 + doubled)", "(1 + doubled)"))
    assert list(evoformer.accelerate(block).left) == ["multiply"]


def test_known_code_stays_known_if_its_lines_move_on_disk(block):
    path = Path(primitives().__file__)
    path.write_text(f"# A licence.\n\n{path.read_text()}")
    assert not evoformer.accelerate(block).left


def _doubled(owner, name):
    def patch(block, monkeypatch):
        target = owner(block)
        function = getattr(target, name)
        twice = functools.wraps(function)(lambda *given, **named: 2 * function(*given, **named))
        monkeypatch.setattr(target, name, twice, raising=False)

    return patch


def _knock_out_a_head(block, _):
    heads = block.attend.mha
    keep = torch.arange(2)[:, None]
    heads._wrap_up = types.MethodType(
        lambda self, o, x: type(self)._wrap_up(self, o * keep, x), heads
    )


def _other_code(_, monkeypatch):
    other = (lambda logits, scale=1: logits.tanh()).__code__
    monkeypatch.setattr(primitives().softmax, "__code__", other)


def _hook_on_all(_, monkeypatch):
    hooks = nn.modules.module._global_forward_hooks
    monkeypatch.setitem(hooks, -1, lambda module, _, out: out * (1 + (type(module) is nn.ReLU)))


def _hook_in_a_new_dictionary(block, _):
    block.multiply.linear_g._forward_hooks = type(block._forward_hooks)()
    block(Z, MASK)
    block.multiply.linear_g.register_forward_hook(lambda *given: -given[-1])


def _in_front_of(module, name, value):
    """Python finds this, though torch's own dictionaries still hold the old one."""
    vars(module)[name] = value


def _negated_weights(_, monkeypatch):
    negated = property(lambda self: -self._parameters["weight"])
    monkeypatch.setattr(primitives().Linear, "weight", negated, raising=False)


CHANGES = {
    "a method": _doubled(lambda block: type(block.attend.mha), "_wrap_up"),
    "a part's forward": _doubled(lambda _: primitives().Linear, "forward"),
    "an inherited forward": _doubled(lambda _: nn.Linear, "forward"),
    "a forward on an instance": _doubled(lambda block: block.transition.linear_1, "forward"),
    "a function": _doubled(lambda _: primitives(), "softmax"),
    "one of torch's for another": lambda _, patch: patch.setattr(
        functional, "relu", functional.elu
    ),
    "a constant": lambda _, patch: patch.setattr(primitives(), "LAST", -2),
    "a built-in": lambda _, patch: patch.setattr(primitives(), "sum", lambda _, x: x, False),
    "a bound method": _knock_out_a_head,
    "a child": lambda block, _: setattr(block.transition, "relu", nn.SiLU()),
    "an eps": lambda block, _: setattr(block.multiply.layer_norm_out, "eps", 1.0),
    "a bias": lambda b, _: setattr(b.attend.mha.linear_v, "bias", nn.Parameter(torch.ones(16))),
    "a hook": lambda b, _: b.multiply.linear_g.register_forward_hook(lambda *given: -given[-1]),
    "a hook before": lambda b, _: b.attend.linear.register_forward_pre_hook(lambda _, x: -x[0]),
    "a hook in a new dictionary": _hook_in_a_new_dictionary,
}
# Dynamo does not follow these in a model without us either.
EAGER_CHANGES = {
    "torch's function": _doubled(lambda _: functional, "relu"),
    "a tensor's method": _doubled(lambda _: torch.Tensor, "sigmoid"),
    "a function's code": _other_code,
    "a default": lambda _, patch: patch.setattr(primitives().softmax, "__defaults__", (3,)),
    "a hook on every module": _hook_on_all,
    "a weight in front of a parameter": lambda b, _: _in_front_of(
        b.multiply.linear_g, "weight", normal((16, 16))
    ),
    "a module in front of a child": lambda b, _: _in_front_of(
        b.attend.mha, "linear_g", b.attend.mha.linear_q
    ),
    "a property in front of a parameter": _negated_weights,
}


def own_result(block, *arguments):
    probe.thread.wants_own_code = True
    try:
        return block(*arguments)
    finally:
        probe.thread.wants_own_code = False


@pytest.mark.parametrize("change", CHANGES | EAGER_CHANGES)
def test_a_change_after_the_first_call_is_seen(block, change, monkeypatch):
    evoformer.accelerate(randomise(block))
    before = block(Z, MASK)
    assert _usage.calls == ONE_OF_EACH
    (CHANGES | EAGER_CHANGES)[change](block, monkeypatch)
    expected = own_result(block, Z, MASK)
    assert (expected - before).abs().max() > 0.01
    close(block(Z, MASK), expected)


@pytest.mark.parametrize("data", [torch.ones(12, 16), torch.ones(16, 16, dtype=torch.int8)])
def test_a_weight_whose_data_changes_its_shape_or_dtype_is_seen(block, data):
    evoformer.accelerate(block.requires_grad_(False))
    block(Z, MASK)
    block.multiply.linear_g.weight.data = data
    assert list(evoformer.accelerate(block).left) == ["multiply"]


def test_a_patch_that_is_taken_back_gives_the_layer_back(block):
    evoformer.accelerate(block)
    with pytest.MonkeyPatch.context() as patch:
        CHANGES["a function"](block, patch)
        block(Z, MASK)
    block(Z, MASK)
    assert _usage.calls["triangle_self_attention"] == 1


def test_a_forward_that_is_inherited_and_then_patched_runs(fork, monkeypatch):
    block = fork("class PairTransition(nn.Module):", "class Base(nn.Module):", "(mask, -1)\n",
                 "(mask, -1)\n\nclass PairTransition(Base): pass")()  # fmt: skip
    assert not evoformer.accelerate(block).left
    before = block.transition(Z)
    _doubled(lambda block: type(block.transition).__base__, "forward")(block, monkeypatch)
    close(block.transition(Z), 2 * before)


def test_a_class_whose_forward_was_put_back_is_served_again(block):
    kind = type(block.multiply)
    own = kind.forward
    kind.forward = lambda self, z, mask=None: 2 * own(self, z, mask)
    assert list(evoformer.accelerate(block).left) == ["multiply"]
    kind.forward = own
    assert not evoformer.accelerate(block).left
    block(Z, MASK)
    assert _usage.calls == ONE_OF_EACH


@pytest.fixture
def compiler():
    if torch.__version__ < "2.13":
        pytest.skip("before torch 2.13, compiled layers keep their own code")
    from torch._dynamo import symbolic_convert

    # It remembers modules by name, and ours are new for each test.
    getattr(symbolic_convert._import_module, "cache_clear", tuple)()
    yield functools.partial(torch.compile, backend="eager", fullgraph=True)
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        "a method",
        "a function",
        "a built-in",
        "a bound method",
        "a child",
        "an eps",
        "a bias",
        "a hook",
    ],
)
def test_a_change_after_compiling_is_seen(block, change, compiler, monkeypatch):
    evoformer.accelerate(randomise(block))
    compiled = compiler(block)
    compiled(Z, MASK)
    assert _usage.calls == ONE_OF_EACH
    CHANGES[change](block, monkeypatch)
    close(compiled(Z, MASK), own_result(block, Z, MASK))


@pytest.mark.slow
def test_a_new_global_that_no_layer_reads_is_no_change(block, compiler, monkeypatch):
    """Dynamo adds some itself while it compiles, and raises if its new guards fail."""
    evoformer.accelerate(block)
    compiled = compiler(block.attend)
    compiled(Z, MASK)
    monkeypatch.setattr(primitives(), "unread", 1, raising=False)
    with torch.compiler.set_stance("fail_on_recompile"):
        compiled(Z, MASK)
    assert _usage.calls == {"triangle_self_attention": 2}


@pytest.mark.slow
def test_layers_that_are_compiled_one_by_one_are_judged_one_by_one(block, compiler):
    layers = nn.ModuleList(randomise(type(block.attend)(16)) for _ in range(3))
    _knock_out_a_head(types.SimpleNamespace(attend=layers[2]), None)
    evoformer.accelerate(layers)
    run = compiler(lambda layer: layer(Z, MASK))
    for layer in layers:
        close(run(layer), own_result(layer, Z, MASK))
    assert _usage.calls == {"triangle_self_attention": 2}


STATE = {
    "a buffer": (lambda layer, keep: layer.register_buffer("keep", keep), "self.keep"),
    "a tensor": (lambda layer, keep: setattr(layer, "keep", keep), "self.keep"),
    "a dictionary": (lambda layer, keep: setattr(layer, "keep", {0: keep}), "self.keep[0]"),
    "a list": (lambda layer, keep: setattr(layer, "keep", [float(keep[0])]), "self.keep[0]"),
    "a number": (lambda layer, keep: setattr(layer, "keep", float(keep[0])), "self.keep"),
    "a bound method": (lambda layer, keep: setattr(layer, "keep", keep.clone), "self.keep()"),
    "a child": (
        lambda layer, keep: setattr(layer, "keep", nn.ReLU() if keep[0] else nn.Sigmoid()),
        "(self.keep(-torch.ones(1)) == 0)",
    ),
}


@pytest.mark.parametrize("state", STATE)
def test_state_that_we_do_not_know_leaves_known_code_alone(block, state):
    STATE[state][0](block.multiply, torch.ones(16))
    assert "holds keep" in evoformer.accelerate(block).left["multiply"]


@pytest.fixture
def probing(fork, monkeypatch):
    monkeypatch.setenv("EVOFORMER_FORKS", "probe")
    return fork


def test_the_probe_replaces_a_fork_that_passes_it_and_tries_like_layers_once(probing, monkeypatch):
    kind, trials = probing("(1 + doubled)", "(doubled + 1)"), []
    blocks = nn.ModuleList(kind() for _ in range(3))
    monkeypatch.setattr(probe, "Probe", lambda *a, own=probe.Probe: trials.append(a) or own(*a))
    assert not evoformer.accelerate(blocks).left and len(trials) == 1
    blocks[2](Z, MASK)
    assert _usage.calls == ONE_OF_EACH


@pytest.mark.parametrize(
    ("reason", "edit"),
    [
        # The output's weight is zero, so only other weights can show this.
        ("another result", ("...kic,...kjc", "...ikc,...kjc")),
        ("other gradients", ("self.combine(a, b)", "self.combine(a.detach(), b)")),
        ("another result", FORKS["under no_grad"]),
    ],
)
def test_the_probe_leaves_a_fork_that_fails_it(probing, reason, edit, capsys):
    block = probing(*edit)()
    assert reason in evoformer.accelerate(block).left["multiply"]
    block(Z, MASK), block(Z, MASK)
    (line,) = capsys.readouterr().err.splitlines()
    assert reason in line and "triangle_multiplicative_update" not in _usage.calls


@pytest.mark.parametrize("state", STATE)
def test_one_verdict_of_the_probe_does_not_serve_a_layer_that_differs(probing, state):
    give, read = STATE[state]
    kind = probing(DOUBLING, f"update = update * {read}")
    layers = nn.ModuleList(randomise(kind()).multiply for _ in range(2))
    give(layers[0], torch.ones(16)), give(layers[1], torch.zeros(16))
    report = evoformer.accelerate(layers)
    assert (report.replaced, list(report.left)) == (("0",), ["1"])
    assert not layers[1](Z, MASK).any()


def test_the_probe_sees_a_buffer_that_is_written_later(probing):
    layer = randomise(probing(DOUBLING, "update = update * self.keep")()).multiply
    layer.register_buffer("keep", torch.ones(16))
    evoformer.accelerate(layer)
    assert layer(Z, MASK).any() and _usage.calls
    layer.keep.zero_()
    assert not layer(Z, MASK).any()


@pytest.mark.parametrize("forks", ["", "probe"])
def test_a_list_that_a_layer_fills_holds_only_what_the_program_gave_it(fork, forks, monkeypatch):
    monkeypatch.setenv("EVOFORMER_FORKS", forks)
    layer = fork(DOUBLING, "self.seen.append(z)")().multiply
    layer.seen = []
    evoformer.accelerate(layer)
    layer(Z, MASK), layer(Z, MASK)
    assert [id(z) for z in layer.seen] == [id(Z)] * 2


def test_a_fork_that_counts_its_calls_is_not_judged_on_each(fork, monkeypatch):
    layer, verdicts = fork(DOUBLING, "self.calls += 1")().multiply, []
    layer.calls = 0
    evoformer.accelerate(layer)
    monkeypatch.setattr(
        verdict, "judge", lambda *a, own=verdict.judge: verdicts.append(a) or own(*a)
    )
    for _ in range(100):
        layer(Z)
    assert layer.calls == 100 and len(verdicts) < 20


def test_the_probe_takes_one_thread_and_gives_the_rest_back(probing):
    block = probing(DOUBLING, "THREADS.add(torch.get_num_threads())", "\nclass TriangleMul",
                    "\nTHREADS = set()\nclass TriangleMul")()  # fmt: skip
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert not evoformer.accelerate(block).left
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(before)
    assert {1} == sys.modules[type(block.multiply).__module__].THREADS


def test_the_probe_serves_a_call_that_the_forks_own_code_cannot_make(probing):
    """As on a P100, where cuBLAS refuses a batched product in bfloat16."""
    refusal = "if a.dtype == torch.bfloat16: raise RuntimeError('CUBLAS_STATUS_NOT_SUPPORTED')"
    block = probing("        sides = ", f"        {refusal}\n        sides = ")()
    with torch.autocast("cpu", BF16):
        with pytest.raises(RuntimeError, match="CUBLAS"):
            block.multiply(Z)
        evoformer.accelerate(block)
        block.multiply(Z)
    assert _usage.calls == {"triangle_multiplicative_update": 1}


def test_the_probe_leaves_a_fork_where_it_keeps_float32_under_autocast(probing, capsys):
    wide = "    @autocast('cpu', enabled=False)\n    def forward(self, z, mask: "
    block = probing(
        "    def forward(self, z, mask: ", wide, "Tensor, nn,", "Tensor, autocast, nn,"
    )()
    evoformer.accelerate(block)
    with torch.autocast("cpu", BF16):
        block.transition(Z)
    assert not _usage.calls and "keeps more precision" in capsys.readouterr().err
    block.transition(Z)
    assert _usage.calls == {"transition": 1}


@pytest.mark.slow
@pytest.mark.parametrize("forks", ["", "probe"])
def test_a_compiled_fork_that_is_put_into_training(fork, forks, compiler, monkeypatch):
    monkeypatch.setenv("EVOFORMER_FORKS", forks)
    layer = randomise(fork(DOUBLING, "update = update * (not self.training)")()).multiply.eval()
    evoformer.accelerate(layer)
    compiled = compiler(layer)
    assert compiled(Z, MASK).any() and bool(_usage.calls) == bool(forks)
    layer.train()
    assert not compiled(Z, MASK).any()


@pytest.mark.parametrize("forks", ["", "probe"])
def test_a_version_with_other_arguments_runs_as_it_did(block, forks, monkeypatch):
    monkeypatch.setenv("EVOFORMER_FORKS", forks)
    type(block.attend.mha).forward = lambda self, q_x, k_x, v_x: q_x + k_x + v_x
    assert list(evoformer.accelerate(block).left) == ["attend", "attend.mha"]
    assert torch.equal(block.attend.mha(Z, Z, -Z), Z)


def test_a_misspelt_value(block, monkeypatch):
    monkeypatch.setenv("EVOFORMER_FORKS", "prob")
    with pytest.raises(EvoformerError, match=r"EVOFORMER_FORKS is 'prob'\. Set it to probe"):
        evoformer.accelerate(block)

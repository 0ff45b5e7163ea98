"""What is left to a program's own code, and what is said of it."""

import subprocess
import sys

import haiku as hk
import jax
import pytest

from evoformer import _usage, compat
from evoformer.compat.haiku import install
from tests.alphafolds import specimens
from tests.alphafolds.specimens import Trial, errors, own_code

pytestmark = pytest.mark.parametrize("program", specimens.PROGRAMS)


@pytest.fixture
def modules(program, monkeypatch):
    specimens.of(program)
    monkeypatch.setattr(compat, "_said", set())
    (name,) = (n for n in install.guards if n.startswith(f"{program}.") and "Multiplication" in n)
    return sys.modules[name.rpartition(".")[0]]


def outgoing(program):
    return Trial(program, "outgoing" if program == "alphafold3" else "outgoing, merged")


def assert_left_alone(apply, capsys, reason):
    _usage.calls.clear()
    found = apply(), apply()
    with own_code():
        expected = apply()
    assert not _usage.calls and not any(errors(found[0], expected).values())
    (line,) = capsys.readouterr().err.splitlines()
    assert f"is left alone: {reason}" in line


def applying(trial, dtype="float32"):
    return lambda: trial.model(dtype).apply(trial.weights, trial.key, trial.x)[0]


def test_a_patched_child(program, modules, monkeypatch, capsys):
    trial = outgoing(program)
    linear = (modules.hm if program == "alphafold3" else modules.common_modules).Linear
    applying(trial)()  # so the verdict on the code as it was is kept
    own = linear.__call__
    monkeypatch.setattr(linear, "__call__", lambda layer, x: 2 * own(layer, x))
    assert_left_alone(applying(trial), capsys, "its code is no version that we know")


def test_a_patched_library(program, modules, monkeypatch, capsys):
    monkeypatch.setattr(jax.nn, "sigmoid", jax.numpy.tanh)
    assert_left_alone(applying(outgoing(program)), capsys, "its code is no version that we know")


def test_a_subclass(program, modules, monkeypatch, capsys):
    class Mine(modules.TriangleMultiplication):
        pass

    monkeypatch.setattr(modules, "TriangleMultiplication", Mine)
    assert_left_alone(applying(outgoing(program)), capsys, "Mine is a subclass")


def test_an_interceptor(program, modules, capsys):
    def double(method, arguments, keywords, context):
        out = method(*arguments, **keywords)
        return 2 * out if type(context.module).__name__ == "Linear" and out is not None else out

    trial = outgoing(program)
    with hk.intercept_methods(double):
        assert_left_alone(applying(trial), capsys, "Haiku's methods are being intercepted")


def test_a_getter_is_obeyed(program, modules):
    def halve(following, value, context):
        return following(value / 2 if context.full_name.endswith("gate/weights") else value)

    trial = outgoing(program)
    run = trial.specimen.run

    def with_getter(x, masks):
        with hk.custom_getter(halve):
            return run(x, masks)

    plain = applying(trial)()
    trial.specimen = trial.specimen._replace(run=with_getter)
    assert min(errors(applying(trial)(), plain).values()) > 0.01
    with jax.default_matmul_precision("float32"):
        assert trial.faults() == []


def test_parameters_that_widen_the_result(program, modules, capsys):
    trial = outgoing(program)
    trial._in_bfloat16 = lambda: hk.custom_getter(lambda following, value, _: following(value))
    assert_left_alone(applying(trial, "bfloat16"), capsys, "its parameters are wider")


def test_a_mask_that_widens_the_result(program, modules, capsys):
    trial = outgoing(program)
    run = trial.specimen.run
    trial.specimen = trial.specimen._replace(
        run=lambda x, masks: run(x, {"pair": masks["pair"].astype("float32")})
    )
    assert_left_alone(applying(trial, "bfloat16"), capsys, "it mixes float32 with bfloat16")


def test_a_width_past_our_limits(program, modules, monkeypatch, capsys):
    monkeypatch.setitem(specimens.SHAPES, "pair", (5, 5, 20))
    trial = Trial(program, "transition")
    assert_left_alone(applying(trial), capsys, "C, the last axis of x, is 20")


def test_the_choice_of_their_kernels_changes_no_verdict(program, modules, monkeypatch):
    """ColabFold sets these globals as it starts, to what it finds of the GPU."""
    trial = outgoing(program)
    for module in (modules, getattr(modules, "common_modules", modules)):
        for name, value in (("_compute_capability", 90), ("TRIMUL_KERNELS", print)):
            monkeypatch.setattr(module, name, value, raising=False)
    _usage.calls.clear()
    applying(trial)()
    assert _usage.calls == {"triangle_multiplicative_update": 1}


def test_too_old_a_jax_stops_no_program(program, modules):
    if program == "alphafold3":
        pytest.skip("it has never run on so old a JAX")
    code = f"""import haiku, jax
jax.__version_info__ = 0, 4, 20
from {modules.__name__} import Transition
assert Transition.__base__ is haiku.Module"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "layers are left alone: evoformer.jax needs jax 0.4.25 or later" in done.stderr

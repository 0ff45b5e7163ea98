"""The doctor in an environment that has JAX and no torch."""

import importlib.util
import json
import sys
import types

import jax
import pytest

from evoformer._ops.attention import passes, trials
from evoformer.cli import main
from evoformer.doctor import jax_builds, jax_checks, node
from evoformer.doctor.builds import parse_build
from evoformer.jax import functions
from evoformer.runtime.abi import Type
from tests.standin.driver import A100, V100
from tests.standin.machine import Machine

CUDA_12 = parse_build("0.6.2", "12.3", "sm_60 sm_70 sm_80 sm_90")
CUDA_13 = parse_build("0.11.2", "13.0", "sm_75 sm_80 sm_90 compute_120")


@pytest.fixture
def doctor(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)

    def run():
        status = main(["doctor", "--json"])
        report = json.loads(capsys.readouterr().out)
        assert (status, report["ok"]) == ((1, False) if report["problems"] else (0, True))
        return report

    return run


@pytest.fixture
def use_jax(monkeypatch):
    return lambda build: monkeypatch.setattr(jax_builds, "installed_jax", lambda: build)


@pytest.fixture
def emulated_node(use_jax, monkeypatch):
    from tests.jax.emulation import emulated

    use_jax(CUDA_12)
    monkeypatch.setattr(jax_checks, "jax_device", lambda ordinal: jax.devices("cpu")[0])
    monkeypatch.setattr(trials, "WIDTHS", (32,))
    monkeypatch.setattr(trials, "SHAPES", ((3, 21),))
    with emulated("sm80") as driver:
        yield driver


@pytest.mark.gpu
def test_a_real_node_passes(doctor):
    report = doctor()
    assert report["problems"] == [] and report["jax"]["targets"]


@pytest.mark.emulated
@pytest.mark.slow
def test_a_sound_node_runs_every_op_in_each_dtype(emulated_node, doctor):
    report = doctor()
    assert (report["problems"], report["torch"], report["jax"]["cuda"]) == ([], None, "12.3")
    found = report["gpus"][0]["op_checks"]
    assert [check["op"] for check in found] == [op.name for op in functions.OPS for _ in range(4)]
    assert all(check["framework"] == "jax" and check["error"] > 0 for check in found)
    launched = {launch.function.name for launch in emulated_node.launches}
    for element in "f16", "bf16", "f32", "tf32":
        assert f"evoformer_backward_keys_{element}_d32" in launched


@pytest.mark.emulated
def test_one_wrong_element_is_found(emulated_node, doctor, monkeypatch):
    backward = passes.backward

    def spoil(r, *arguments):
        gradients = backward(r, *arguments)
        if gradients.q.type is Type.BF16:
            r.fill(gradients.k.view(-1)[-1:], float("nan"))
        return gradients

    monkeypatch.setattr(passes, "backward", spoil)
    monkeypatch.setattr(functions, "OPS", functions.OPS[:1])
    report = doctor()
    (problem,) = report["problems"]
    assert "wrong results in bfloat16 attention under jax (dk at width 32" in problem
    assert [check["error"] is None for check in report["gpus"][0]["checks"]] == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("gpu", "driver", "build", "cause", "cure"),
    [
        (V100, 13000, CUDA_13, "jax 0.11.2 has no code for 7.0", "jax[cuda12]"),
        (A100, 12040, CUDA_13, "needs a driver for CUDA 13.0", "jax[cuda12]"),
        (A100, 13000, parse_build("0.6.2", None, ""), "without CUDA", "jax[cuda13]"),
    ],
)
def test_a_jax_that_does_not_fit(tmp_path, use_jax, doctor, gpu, driver, build, cause, cure):
    use_jax(build)
    with Machine(tmp_path, [gpu], version=driver).active():
        (problem,) = doctor()["problems"]
    assert cause in problem and cure in problem


def test_a_jax_that_is_kept_from_the_gpu(tmp_path, use_jax, doctor, monkeypatch):
    use_jax(CUDA_12)
    monkeypatch.setattr(jax_checks.jax, "config", types.SimpleNamespace(jax_platforms="cpu"))
    with Machine(tmp_path, [A100]).active():
        (problem,) = doctor()["problems"]
    assert "JAX_PLATFORMS is 'cpu'" in problem


@pytest.mark.parametrize("has_its_model", [False, True])
def test_a_torch_for_the_cpu_matters_only_beside_its_model(
    tmp_path, use_jax, doctor, monkeypatch, has_its_model
):
    use_jax(CUDA_12)
    monkeypatch.setattr(node, "installed_torch", lambda: parse_build("2.9.1+cpu", None, ""))
    monkeypatch.setattr(node, "_exercise", lambda *_: [])
    (tmp_path / ("boltz.py" if has_its_model else "other.py")).touch()
    monkeypatch.syspath_prepend(tmp_path)
    with Machine(tmp_path, [A100]).active():
        problems = doctor()["problems"]
    assert ["torch 2.9.1+cpu is built without CUDA" in p for p in problems] == [1] * has_its_model


@pytest.mark.parametrize(("model", "problems"), [("alphafold", 0), ("other", 1)])
def test_a_broken_torch_is_passed_over_beside_a_known_jax_model(
    tmp_path, use_jax, doctor, monkeypatch, model, problems
):
    use_jax(CUDA_12)
    monkeypatch.setattr(node, "installed_torch", lambda: 1 / 0)
    monkeypatch.setattr(node, "_exercise", lambda *_: [])
    (tmp_path / f"{model}.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with Machine(tmp_path, [A100]).active():
        found = doctor()["problems"]
    assert ["torch cannot be imported" in problem for problem in found] == [True] * problems


def test_the_build_is_read_from_its_files():
    """In ci/jaxes, 0.4.33 has a CUDA plugin."""
    build = jax_builds.installed_jax()
    assert build.version == jax.__version__
    if importlib.util.find_spec("jax_plugins"):
        assert {"sm_80", "sm_90"} <= set(map(str, build.targets))
        assert ("sm_70" in map(str, build.targets)) == (build.cuda.major == 12)
    else:
        assert build.cuda is None

"""What is lowered for a GPU, and how the handler finds and runs it."""

import ctypes
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

from evoformer._ops.passes import PREDICTING, SAVING
from evoformer.errors import UnsupportedDeviceError
from evoformer.jax import foreign, passes, versions
from tests.jax import emulation
from tests.jax.common import Case, assert_close, with_gradients
from tests.standin import driver
from tests.standin.machine import Machine

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
CPU_ONLY = {"JAX_PLATFORMS": "cpu"}


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def lowered(monkeypatch):
    """The passes that are lowered, as they are."""
    calls, lower = [], foreign.lower
    monkeypatch.setattr(
        foreign, "lower", lambda *a, call: calls.append(call) or lower(*a, call=call)
    )
    with emulation.emulated("sm80"):
        yield calls


def test_only_what_is_used_is_computed(lowered):
    case = Case("self_attention-starting")

    def stack(x):
        block = jax.checkpoint(lambda x, _: (x + case.ours({"x": x}), None))
        return jax.lax.scan(block, x, None, 2)[0].sum()

    jax.jit(jax.grad(stack)).lower(case.learned["x"])
    assert [(call.which, call.results) for call in lowered[:2]] == [
        (PREDICTING, ("out",)),
        (SAVING, ("out", "attended", "statistics")),
    ]
    assert [call.results for call in lowered[2:]] == [("x",)]


def test_in_place_takes_no_second_pair_tensor(lowered):
    case = Case("transition-swiglu")
    text = jax.jit(lambda own: case.ours(own, inplace=True)).lower(case.learned).as_text()
    assert re.search(r"output_tuple_indices = \[0\],\s+operand_index = 0", text)


def test_float32_follows_jaxs_precision(lowered, monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    case = Case("attention")
    for setting in (None, "float32", "tensorfloat32"):
        with jax.default_matmul_precision(setting):
            jax.jit(case.ours).lower(case.learned)
    assert [call.allows_tf32 for call in lowered] == [True, False, True]
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert not passes.allows_tf32()


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", False),
        ("--xla_gpu_deterministic_ops=true", True),
        ("--xla_gpu_exclude_nondeterministic_ops --xla_dump_to=a", True),
        ("--xla_gpu_deterministic_ops=false", False),
    ],
)
def test_determinism_follows_xlas_flags(monkeypatch, flags, expected):
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert passes.is_deterministic() == expected


def test_kernels_start_on_xlas_stream_and_can_be_captured():
    case = Case("multiplication-outgoing")
    with emulation.emulated("sm80") as stand_in:
        run = jax.jit(case.ours).lower(case.learned).compile()
        stand_in.calls.clear()
        jax.block_until_ready(run(case.learned))
        assert {launch.stream for launch in stand_in.launches} == {emulation.STREAM}
        assert set(stand_in.calls) == {"cuCtxGetDevice", "cuCtxGetCurrent", "cuLaunchKernelEx"}
        if not versions.IS_LEGACY:
            assert ctypes.c_uint.in_dll(emulation.bridge().shim, "traits").value == 1


def test_threads_share_one_cublas():
    case = Case("multiplication-incoming", side=5)
    inputs = [{"x": case.learned["x"] + shift * case.learned["x"][0]} for shift in range(6)]
    with emulation.emulated("sm80"), ThreadPoolExecutor(3) as pool:
        run = jax.jit(case.ours).lower(inputs[0]).compile()
        found = list(pool.map(lambda own: jax.block_until_ready(run(own)), inputs))
    assert_close(found, list(map(case.expected, inputs)), 2e-2)


def test_each_gpu_has_a_program_for_its_own_family(tmp_path, monkeypatch):
    """One that no module covers is passed over. None of these runs its kernels."""
    gpus = [driver.H100, driver.P100, driver.V100]
    machine, case = (
        Machine(tmp_path, gpus, ["sm_70", "sm_90a"]),
        Case("transition-swiglu", "float16"),
    )
    with emulation.as_gpu(machine) as stand_in:
        run = jax.jit(with_gradients(case.ours)).lower(case.learned).compile()
        for ordinal, family in ((0, "sm90"), (2, "sm70")):
            monkeypatch.setattr(emulation.bridge(), "ordinal", ordinal)
            stand_in.launches.clear()
            jax.block_until_ready(run(case.learned))
            assert {launch.function.module.family for launch in stand_in.launches} == {family}
        if not versions.IS_LEGACY:
            monkeypatch.setattr(emulation.bridge(), "ordinal", 1)
            with pytest.raises(Exception, match=r"no such program for GPU 1.*evoformer doctor"):
                jax.block_until_ready(run(case.learned))


def test_a_gpu_with_no_module_raises(tmp_path):
    case = Case("attention")
    with (
        emulation.as_gpu(Machine(tmp_path, [driver.V100], ["sm_80"])),
        pytest.raises(UnsupportedDeviceError, match="V100"),
    ):
        case.ours({})


def test_a_refused_module_gives_way_to_the_next(tmp_path):
    machine, case = Machine(tmp_path, [driver.A100], ["sm_80", "compute_70"]), Case("attention")
    machine.refuse("sm_80")
    with emulation.as_gpu(machine) as stand_in, pytest.warns(RuntimeWarning, match="refused sm_80"):
        jax.block_until_ready(case.ours({}))
    assert {launch.function.module.target for launch in stand_in.launches} == {"compute_70"}


def test_float64_is_refused_on_a_gpu(lowered):
    jax.config.update("jax_enable_x64", True)
    try:
        case = Case("transition-relu")
        with pytest.raises(TypeError, match="only the CPU path takes"):
            case.ours({"x": case.learned["x"].astype("float64")})
    finally:
        jax.config.update("jax_enable_x64", False)


def _python(code, **variables):
    start = "import jax\nfrom tests.jax import common, emulation\n"
    return subprocess.run(
        [sys.executable, "-c", start + code],
        env=os.environ | variables,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )


def test_a_failed_launch_is_never_silent():
    done = _python(
        """
with emulation.emulated("sm80") as stand_in:
    stand_in.failures["cuLaunchKernelEx"] = 700
    jax.block_until_ready(common.Case("attention").ours({}))
""",
        **CPU_ONLY,
    )
    assert done.returncode == (-signal.SIGABRT if versions.IS_LEGACY else 1)
    assert "evoformer cannot run a compiled call: CUDA_ERROR_ILLEGAL_ADDRESS" in done.stderr


@pytest.mark.parametrize("place", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_compilation_cache_serves_another_process(tmp_path, place):
    if versions.IS_LEGACY and place == "emulated":
        pytest.skip("this jaxlib caches nothing for the CPU")
    code = f"""
import contextlib, sys
jax.config.update("jax_compilation_cache_dir", {str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
case, events = common.Case("multiplication-outgoing", "bfloat16"), []
with emulation.emulated("sm80") if {place == "emulated"} else contextlib.nullcontext():
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    found = jax.block_until_ready(jax.jit(case.ours)(case.learned))
print(sum(event.endswith("cache_hits") for event in events), "torch" in sys.modules)
common.assert_close(found, case.expected({{}}), case.limit)
"""
    for hits in (0, 1):
        done = _python(code, **CPU_ONLY if place == "emulated" else {})
        assert (done.returncode, done.stdout) == (0, f"{hits} False\n"), done.stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    "variables",
    [
        {"XLA_FLAGS": "--xla_gpu_graph_min_graph_size=1"},
        {"TF_FORCE_UNIFIED_MEMORY": "1", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.02"},
    ],
    ids=["graphs", "unified memory"],
)
def test_calls_in_a_row(variables):
    code = """
for name in common.ONE_OF_EACH:
    case = common.Case(name, "bfloat16", side=77, channels=128)
    ours, theirs = (jax.jit(common.with_gradients(f)) for f in (case.ours, case.expected))
    for shift in range(4):
        own = case.learned | {case.lead: jax.numpy.roll(case.learned[case.lead], shift, 1)}
        common.assert_close(ours(own), theirs(own), case.limit)
"""
    done = _python(code, **variables)
    assert done.returncode == 0, done.stderr

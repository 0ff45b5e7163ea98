"""The doctor on the stand-in driver. Its checks run the real kernel sources, in the emulator."""

import json
import math
import os
import platform
import sys

import pytest
import torch

from evoformer._ops.attention import passes, trials
from evoformer._ops.attention.units import units_of
from evoformer._ops.registry import UNITS, ops
from evoformer.archs.families import FAMILIES
from evoformer.archs.gpus import Version
from evoformer.cli import main
from evoformer.doctor import checks, node, torch_builds
from evoformer.doctor.report import Check
from evoformer.doctor.torch_builds import parse_build
from evoformer.runtime.abi import Type
from evoformer.runtime.manifest import load_manifest, write_manifest
from tests.standin.driver import A100, P100, V100, Gpu, Result
from tests.standin.emulation import emulated
from tests.standin.machine import Machine

CUDA_12 = parse_build("2.7.1", "12.6", "sm_60 sm_70 sm_80 sm_90")
CUDA_13 = parse_build("2.14.1", "13.0", "sm_75 sm_80 sm_90 compute_120")


@pytest.fixture
def use_torch(monkeypatch):
    """Describes torch as a CUDA build, while its tensors stay on the CPU."""

    def use(build):
        monkeypatch.setattr(node, "installed_torch", lambda: build)

    use(CUDA_12)
    monkeypatch.setattr(checks, "torch_device", lambda ordinal: torch.device("cpu"))
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setattr(trials, "WIDTHS", (32,))
    monkeypatch.setattr(trials, "SHAPES", ((3, 21),))
    return use


@pytest.fixture
def doctor(capsys):
    def run():
        status = main(["doctor", "--json"])
        (line,) = capsys.readouterr().out.splitlines()
        report = json.loads(line)
        assert (status, report["ok"]) == ((1, False) if report["problems"] else (0, True))
        assert report["host"] == platform.node()
        return report

    return run


@pytest.mark.gpu
def test_a_real_node_passes(doctor):
    assert doctor()["problems"] == []


@pytest.mark.emulated
def test_a_sound_node_runs_both_passes_in_each_dtype(use_torch, doctor):
    with emulated("sm80") as driver:
        report = doctor()
        launched = {launch.function.name for launch in driver.launches}
    (gpu,) = report["gpus"]
    assert (report["problems"], report["driver"]) == ([], "12.9")
    assert (gpu["capability"], gpu["module"], gpu["ok"]) == ("8.6", "sm_80", True)
    assert gpu["passed_over"]["sm_70"] == "is for 7.x GPUs"
    assert [check["dtype"] for check in gpu["checks"]] == ["float16", "bfloat16", "float32", "tf32"]
    assert all(0 < check["error"] < check["limit"] for check in gpu["checks"])
    in_each_dtype = sorted(4 * [op.name for op in ops()[:4]])
    in_float32 = sorted(2 * ["diffusion_transformer", "rigid_alignment"]) + 2 * ["atom_sums"]
    assert [check["op"] for check in gpu["op_checks"]] == in_each_dtype + in_float32
    of_attention = {unit.name for unit in units_of(FAMILIES["sm80"])}
    assert {
        k for unit in UNITS["sm80"] if unit.name not in of_attention for k in unit.kernels
    } <= launched
    for element in "f16", "bf16", "f32", "tf32":
        for step in "forward", "backward_keys":
            assert f"evoformer_{step}_{element}_d32" in launched
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.emulated
def test_the_text_explains_the_choice_and_warns_of_ptx(use_torch, capsys, monkeypatch):
    with emulated("sm80"), monkeypatch.context() as patch:
        patch.setenv("EVOFORMER_TARGET", "compute_80")
        assert main(["doctor"]) == 0
    output = capsys.readouterr()
    assert "Loads compute_80 (PTX)" in output.out
    assert "sm_80 is ruled out by EVOFORMER_TARGET" in output.out
    assert output.out.count(" passed") == 23
    assert "the driver must compile" in output.err


@pytest.mark.emulated
@pytest.mark.parametrize(("index", "name", "value"), [(1, "dk", math.nan), (3, "dbias", 9)])
def test_one_wrong_element_is_found(use_torch, doctor, monkeypatch, index, name, value):
    backward = passes.backward

    def spoil(r, *arguments):
        gradients = backward(r, *arguments)
        if gradients.q.type is Type.BF16:
            r.fill(gradients[index].view(-1)[-1:], value)
        return gradients

    monkeypatch.setattr(passes, "backward", spoil)
    monkeypatch.setattr(node, "ops", lambda: ops()[:1])  # the layers take long to emulate
    with emulated("sm80"):
        report = doctor()
    assert [check["ok"] for check in report["gpus"][0]["checks"]] == [True, False, True, True]
    (problem,) = report["problems"]
    assert f"wrong results in bfloat16 attention ({name} at width 32" in problem


@pytest.mark.emulated
def test_a_failed_launch_is_a_problem(use_torch, doctor, monkeypatch):
    with emulated("sm80") as driver:
        monkeypatch.setitem(driver.failures, "cuLaunchKernelEx", Result.OUT_OF_MEMORY)
        (problem,) = doctor()["problems"]
    assert "Free some GPU memory" in problem


@pytest.mark.parametrize(("gpus", "cure"), [(None, "--nv"), ([], "CUDA_VISIBLE_DEVICES")])
def test_no_driver_and_no_gpu(tmp_path, doctor, gpus, cure):
    with Machine(tmp_path, gpus).active():
        report = doctor()
    assert report["gpus"] == []
    assert cure in report["problems"][0]


def test_no_modules(tmp_path, doctor, monkeypatch):
    monkeypatch.setenv("_EVOFORMER_NATIVE_DIR", str(tmp_path))
    assert "Install a wheel" in doctor()["problems"][0]


def test_each_gpu_of_a_mixed_node_gets_its_own_cure(tmp_path, use_torch, doctor):
    use_torch(CUDA_13)
    with Machine(tmp_path, [V100, A100], targets=["sm_70"], version=13000).active():
        report = doctor()
    assert [(gpu["covered"], gpu["ok"], gpu["checks"]) for gpu in report["gpus"]] == [
        (True, False, []),
        (False, False, []),
    ]
    volta, ampere = report["problems"]
    assert "GPU 0" in volta and "torch 2.14.1 has no code for 7.0" in volta
    assert "torch==2.10.0" in volta
    assert "GPU 1" in ampere and "EVOFORMER_ARCHS='7.0;8.0'" in ampere


@pytest.mark.parametrize(
    ("gpu", "driver", "build", "cause", "cure"),
    [
        (P100, 13000, CUDA_13, "no code for 6.0", "torch==2.7.1"),
        (A100, 12040, CUDA_13, "needs a driver for CUDA 13.0", "torch==2.10.0"),
        (A100, 13000, parse_build("2.13.0+cpu", None, ""), "without CUDA", "torch==2.14.1"),
        (Gpu("Future", (15, 0), 99 << 10, 1), 15000, CUDA_12, "no code", "ARCH_LIST='15.0'"),
    ],
)
def test_a_torch_that_does_not_fit(tmp_path, use_torch, doctor, gpu, driver, build, cause, cure):
    use_torch(build)
    with Machine(tmp_path, [gpu], version=driver).active():
        (problem,) = doctor()["problems"]
    assert cause in problem and cure in problem


@pytest.mark.parametrize(
    ("gpu", "driver", "said"),
    [(V100, 13020, "R580"), (Gpu("B300", (10, 3), 227 << 10, 1), 12080, "CUDA 12.9 or later")],
)
def test_a_driver_that_does_not_support_the_gpu(tmp_path, use_torch, doctor, gpu, driver, said):
    use_torch(parse_build("2.10.0", "12.8", "sm_70 sm_100"))
    with Machine(tmp_path, [gpu], targets=["sm_70", "sm_100"], version=driver).active():
        report = doctor()
    (problem,) = report["problems"]
    assert said in problem and not report["gpus"][0]["covered"]


def test_the_module_that_stands_in_is_the_one_checked(tmp_path, use_torch, doctor, monkeypatch):
    were_brief = set()

    def check_dtype(ordinal, op, name, is_brief):
        were_brief.add(is_brief)
        return Check(op.name, name, 0, 1, "")

    monkeypatch.setattr(checks, "check_dtype", check_dtype)
    with Machine(tmp_path, [Gpu("Orin", (8, 7), 163 << 10, 16)]).active() as machine:
        machine.refuse("sm_80")
        with pytest.warns(RuntimeWarning, match="refused sm_80"):
            (gpu,) = doctor()["gpus"]
    assert (gpu["ok"], gpu["module"], were_brief) == (True, "compute_80", {True})
    assert "refused by the driver" in gpu["passed_over"]["sm_80"]


def test_no_x86_wheel_is_recommended_on_arm():
    assert "torch==" not in torch_builds.recommend([Version(9, 0)], Version(13, 0), "aarch64")


def test_a_cuda_build_describes_itself(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch._C, "_cuda_getArchFlags", lambda: "sm_90a compute_120", raising=False)
    assert node.installed_torch() == parse_build(torch.__version__, "13.0", "sm_90a compute_120")


def test_no_torch_still_describes_the_gpus(tmp_path, doctor, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with Machine(tmp_path, [V100]).active():
        report = doctor()
    assert (report["torch"], report["gpus"][0]["module"]) == (None, "sm_70")
    assert "torch cannot be imported" in report["problems"][0]


def test_a_fault_in_torch_is_not_blamed_on_the_kernels(tmp_path, use_torch, doctor, monkeypatch):
    monkeypatch.setattr(checks, "torch_device", lambda ordinal: torch.device("meta"))
    with Machine(tmp_path, [V100]).active():
        (problem,) = doctor()["problems"]
    assert "torch cannot run its own kernels" in problem


def test_a_damaged_file_that_no_check_loads(tmp_path, use_torch, doctor):
    with Machine(tmp_path, [V100]).active():
        (tmp_path / "sm_70-f16_d128").write_bytes(b"damaged")
        (problem,) = doctor()["problems"]
    assert "f16_d128 is damaged" in problem


def test_a_unit_that_the_manifest_leaves_out(tmp_path, use_torch, doctor):
    with Machine(tmp_path, [V100]).active():
        contents = load_manifest(tmp_path)
        del contents.modules[1].units["f16_d128"]
        write_manifest(contents)
        (problem,) = doctor()["problems"]
    assert "it lacks f16_d128" in problem


def test_a_fifo_as_a_unit(tmp_path, use_torch, capsys):
    with Machine(tmp_path, [V100]).active():
        (tmp_path / "sm_70-f16_d128").unlink()
        os.mkfifo(tmp_path / "sm_70-f16_d128")
        assert main(["doctor"]) == 2
    assert "f16_d128 is not a regular file" in capsys.readouterr().err

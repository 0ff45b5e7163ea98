"""Each GPU gets its own module, and each thing that can be wrong with a node is named."""

import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from evoformer.errors import DriverError, InstallationError, UnsupportedDeviceError
from evoformer.runtime import devices, manifest
from tests.ops.attention.problems import backward_problem, problem, run
from tests.standin import driver as standin
from tests.standin.compiler import ROOT
from tests.standin.driver import A10, A100, P100, T4, V100, Gpu, Result
from tests.standin.machine import TARGETS, install, launcher_library

FUTURE_GPU = Gpu("NVIDIA X900", (15, 0), 99 << 10, 200)
KEPLER = Gpu("Tesla K80", (3, 7), 48 << 10, 13)


def targets_launched(machine):
    modules = [launch.function.module for launch in machine.driver.launches]
    return {(module.ordinal, module.target) for module in modules}


def test_different_gpus_in_one_process_each_run_their_own_module(boot):
    gpus = [A100, V100, T4, P100, A10]
    machine = boot(gpus)
    passes = [devices.device(i).prepare(problem()) for i in range(devices.device_count())]
    for prepared in passes + passes[::-1]:
        run(prepared)
    assert targets_launched(machine) == set(
        enumerate(["sm_80", "sm_70", "sm_75", "sm_60", "sm_80"])
    )
    described = [(devices.device(i).name, devices.device(i).capability) for i in range(len(gpus))]
    assert described == [(gpu.name, gpu.capability) for gpu in gpus]


def test_a_gpu_newer_than_the_package_takes_the_best_ptx(boot):
    machine = boot([FUTURE_GPU], version=14000)
    run(devices.device(0).prepare(problem()))
    assert targets_launched(machine) == {(0, "compute_80")}


@pytest.mark.parametrize(
    ("gpu", "cure"),
    [(V100, "EVOFORMER_ARCHS=.*7.0"), (FUTURE_GPU, "EVOFORMER_ARCHS=.*PTX"), (KEPLER, "newer")],
)
def test_an_uncovered_gpu_is_refused_by_name_and_spares_the_others(boot, gpu, cure):
    machine = boot([gpu, A100], targets=["sm_80"])
    assert devices.device(0).selection.module is None
    with pytest.raises(UnsupportedDeviceError, match=rf"(?s)GPU 0 \({gpu.name}\).*{cure}"):
        devices.device(0).prepare(problem())
    run(devices.device(1).prepare(problem()))
    assert targets_launched(machine) == {(1, "sm_80")}


def test_an_old_driver_runs_machine_code_but_not_newer_ptx(boot):
    machine = boot([A100, V100], targets=["sm_80", "compute_70"], version=12020)
    assert devices.device(0).driver == (12, 2)
    run(devices.device(0).prepare(problem()))
    with pytest.raises(UnsupportedDeviceError, match=r"(?s)for CUDA 12\.2.*Update the NVIDIA"):
        devices.device(1).prepare(problem())
    assert targets_launched(machine) == {(0, "sm_80")}


def test_a_driver_from_before_cuda_12_is_refused(boot):
    boot([A100], version=11080)
    with pytest.raises(UnsupportedDeviceError, match=r"Update the NVIDIA driver .* CUDA 12\.0"):
        devices.device(0).prepare(problem())


def test_a_driver_that_lacks_a_function(boot):
    boot([A100], without=("cuThreadExchangeStreamCaptureMode",))
    with pytest.raises(DriverError, match=r"has no cuThreadExchange.*driver for CUDA 12 or later"):
        devices.device(0)


def test_no_driver_is_reported_on_every_call(boot):
    machine = boot(None)
    for attempt in (devices.device_count, lambda: devices.device(0), lambda: devices.device(0)):
        with pytest.raises(DriverError, match=rf"{machine.driver_name}.*--gpus all"):
            attempt()


def test_no_visible_gpu(boot):
    boot([])
    with pytest.raises(DriverError, match=r"NO_DEVICE.*CUDA_VISIBLE_DEVICES"):
        devices.device_count()


@pytest.mark.parametrize("ordinal", [1, -1])
def test_a_gpu_that_is_not_there(boot, ordinal):
    boot([A100])
    with pytest.raises(DriverError, match=rf"GPU {ordinal}.*INVALID_DEVICE.*device index"):
        devices.device(ordinal)


@pytest.mark.parametrize(
    ("function", "result", "cure"),
    [
        ("cuInit", Result.NOT_INITIALIZED, "spawn"),
        ("cuInit", Result.STUB_LIBRARY, "stubs"),
        ("cuInit", Result.SYSTEM_DRIVER_MISMATCH, "Reboot"),
        ("cuDevicePrimaryCtxRetain", Result.OUT_OF_MEMORY, "Free some GPU memory"),
        ("cuModuleLoadDataEx", Result.OUT_OF_MEMORY, "Free some GPU memory"),
        ("cuModuleLoadDataEx", Result.UNSUPPORTED_PTX_VERSION, "Update the NVIDIA driver"),
        ("cuModuleGetFunction", Result.OUT_OF_MEMORY, "Free some GPU memory"),
        ("cuFuncSetAttribute", Result.INVALID_VALUE, "evoformer doctor"),
    ],
)
def test_a_driver_failure_names_its_cure_and_is_not_remembered(boot, function, result, cure):
    driver = boot([A100]).driver
    driver.failures[function] = result
    with pytest.raises(DriverError, match=rf"{result.name}.*{cure}"):
        devices.device(0).prepare(problem())
    driver.failures.clear()
    run(devices.device(0).prepare(problem()))
    assert sorted(module.unit for module in driver.modules.values()) == ["bf16_d32", "staging"]


def test_a_forced_target(boot, monkeypatch):
    machine = boot([A100, P100])
    with monkeypatch.context() as patch:
        patch.setenv("EVOFORMER_TARGET", "compute_70")
        run(devices.device(0).prepare(problem()))
        with pytest.raises(UnsupportedDeviceError, match=r"EVOFORMER_TARGET=compute_70.*Unset it"):
            devices.device(1).prepare(problem())
    assert targets_launched(machine) == {(0, "compute_70")}


def test_units_are_loaded_on_first_use_and_once(boot):
    driver = boot([A100]).driver
    devices.device(0)
    assert not driver.modules
    for each in (problem(), problem(rows=9), backward_problem(), problem(width=64)):
        devices.device(0).prepare(each)
    assert [module.unit for module in driver.modules.values()] == [
        "staging",
        "bf16_d32",
        "bf16_d64",
    ]


def test_threads_that_race_to_a_gpu_share_one_load(boot):
    driver = boot([A100]).driver
    start = threading.Barrier(8, timeout=60)

    def first_call(_):
        start.wait()
        device = devices.device(0)
        run(device.prepare(problem()))
        return device

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(first_call, range(8)))) == 1
    assert (driver.calls.count("cuModuleLoadDataEx"), len(driver.launches)) == (2, 16)


def test_a_pass_keeps_its_problem_whatever_the_caller_does_with_it(boot):
    driver = boot([A100]).driver
    reused = problem()
    prepared = devices.device(0).prepare(reused)
    run(prepared)
    reused.rows = 1000
    run(prepared)
    assert driver.launches[:2] == driver.launches[2:]


def test_a_damaged_unit_never_reaches_the_driver(boot):
    machine = boot([A100])
    (machine.directory / "sm_80-staging").write_bytes(b"cut short")
    with pytest.raises(InstallationError, match=r"sm_80-staging is damaged.*Reinstall"):
        devices.device(0).prepare(problem())
    assert "cuModuleLoadDataEx" not in machine.driver.calls


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (b"not code", "INVALID_IMAGE"),
        (standin.image("sm_70", "sm70", "bf16_d32", []), "NO_BINARY_FOR_GPU"),
    ],
    ids=["not code", "another GPU's"],
)
def test_a_refused_image_is_not_blamed_on_the_install(boot, image, cause):
    boot([A100], targets=["sm_80"]).replace_unit("sm_80", "bf16_d32", image)
    with pytest.raises(DriverError, match=rf"bf16_d32 of sm_80 .*{cause}.*Rebuild") as caught:
        devices.device(0).prepare(problem())
    assert "Reinstall" not in str(caught.value)


def test_a_unit_that_lacks_a_kernel_is_refused_before_any_launch(boot):
    machine = boot([A100])
    image = standin.image("sm_80", "sm80", "bf16_d32", ["evoformer_forward_bf16_d32"])
    machine.replace_unit("sm_80", "bf16_d32", image)
    cause = "NOT_FOUND.*evoformer_backward_queries_bf16_d32"
    with pytest.raises(InstallationError, match=rf"bf16_d32 of sm_80 .*{cause}.*Reinstall"):
        run(devices.device(0).prepare(backward_problem()))
    assert not machine.driver.launches


def test_a_launcher_from_another_build_is_refused(boot):
    machine = boot([A100])
    manifest.write_manifest(replace(manifest.load_manifest(machine.directory), abi_hash="older"))
    with pytest.raises(InstallationError, match=r"different builds.*older.*Reinstall"):
        devices.device(0)
    assert not machine.driver.calls


def test_a_launcher_for_another_cpu_is_refused(boot):
    path = boot([A100]).directory / manifest.LAUNCHER_NAME
    image = bytearray(path.read_bytes())
    image[18:20] = (21).to_bytes(2, "little")  # e_machine: 64-bit PowerPC
    path.write_bytes(image)
    with pytest.raises(InstallationError, match="wheel made for this CPU type"):
        devices.device(0)


IMPORT_THEN_FORK = """
import os, sys
import evoformer
from evoformer.runtime import devices

assert "torch" not in sys.modules
mapped = open("/proc/self/maps").read()
assert "libcuda" not in mapped and "libevoformer" not in mapped

if child := os.fork():
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
from tests.ops.attention import problems
from tests.standin import driver
standin = driver.Driver([driver.V100])
standin.attach(driver.SONAME)
problems.run(devices.device(0).prepare(problems.problem()))
print(*{launch.function.module.target for launch in standin.launches})
"""


def test_import_then_fork_with_the_launcher_unaltered(tmp_path):
    install(tmp_path, TARGETS, launcher_library().read_bytes())
    shutil.copy(standin.forwarding_library(), tmp_path / standin.SONAME)
    search_path = os.pathsep.join(filter(None, [str(tmp_path), os.getenv("LD_LIBRARY_PATH")]))
    environment = os.environ | {
        "_EVOFORMER_NATIVE_DIR": str(tmp_path),
        "EVOFORMER_TARGET": "",
        "LD_LIBRARY_PATH": search_path,
    }
    command = [sys.executable, "-c", IMPORT_THEN_FORK]
    assert subprocess.check_output(command, cwd=ROOT, env=environment, text=True) == "sm_70\n"

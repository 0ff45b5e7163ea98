"""The real NVRTC, ninja and C++ compiler, on tiny sources."""

import ctypes
import os
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from evoformer.archs.parser import parse_targets
from evoformer.build.pipeline import build_native
from evoformer.build.plan import make_plan
from evoformer.build.readback import read_modules
from evoformer.build.toolchain import find_device_compiler
from evoformer.cli import main
from evoformer.errors import BuildError
from evoformer.runtime.manifest import load_manifest, read_unit, verify_launcher
from tests.build.tiny_tree import build, contents, edit, write_tiny_tree


def test_the_release_set_makes_a_complete_native_directory(tree):
    manifest = build(tree, "all")
    assert load_manifest(tree / "out") == manifest
    assert len(manifest.modules) == 8
    for module in manifest.modules:
        image = read_unit(manifest, module, "f16_d16")
        assert image.startswith(b"//" if module.target == "compute_80" else b"\x7fELF")
        kernel = module.units["f16_d16"].kernels["evoformer_backward_keys_f16_d16"]
        assert kernel.shared_bytes == 2048 + 1024
        assert kernel.registers > 0

    abi_hash = ctypes.CDLL(str(verify_launcher(manifest))).evo_abi_hash
    abi_hash.restype = ctypes.c_char_p
    assert abi_hash().decode() == manifest.abi_hash


def test_order_spelling_and_folder_change_no_byte(tree, tmp_path, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-g")
    other = write_tiny_tree(tmp_path / "it's a $folder: #2")
    build(tree, "8.0+PTX;7.0")
    build(other, "V100, compute_80, sm_80")
    assert contents(tree / "out") == contents(other / "out")


def test_only_what_read_a_changed_file_is_rebuilt(tree, compiled):
    first = build(tree, "7.0;8.0+PTX")
    assert len(compiled()) == 5  # compute_80 comes out of sm_80's compilation

    for path in (tree / "csrc").rglob("*"):
        path.touch()
    build(tree, "7.0;8.0+PTX")
    assert compiled() == set()

    edit(tree, "ops/attention/warp_mma/kernels.cu", "#include", "\n#include")
    second = build(tree, "7.0;8.0+PTX")
    assert compiled() == {"sm_70 f16_d16", "sm_80 f16_d16", "launcher"}
    assert (second.abi_hash, second.source_hash != first.source_hash) == (first.abi_hash, True)

    edit(tree, "common/sizes.h", "2048", "4096")
    os.utime(tree / "csrc/common/sizes.h", (0, 0))
    third = build(tree, "7.0;8.0+PTX")
    assert compiled() == {"sm_70 f16_d16", "sm_80 f16_d16", "launcher"}
    assert third.abi_hash != first.abi_hash


def test_builds_that_share_a_folder_take_turns(tree):
    with ThreadPoolExecutor() as pool:
        built = list(pool.map(lambda archs: build(tree, archs, out=archs), ["7.0", "7.5", "8.0"]))
    assert [manifest.modules[0].target for manifest in built] == ["sm_70", "sm_75", "sm_80"]


def test_a_shorter_list_removes_old_modules_and_nothing_else(tree):
    build(tree, "7.0;8.0")
    (tree / "out/notes.txt").write_text("mine")
    build(tree, "8.0")
    kept = {path.name for path in (tree / "out").iterdir()}
    assert kept == {"sm_80", "libevoformer.so", "manifest.json", "notes.txt"}


def test_other_peoples_files_are_never_overwritten(tree):
    before = contents(tree / "csrc")
    with pytest.raises(BuildError, match="holds other files"):
        build_native("8.0", tree, tree / "out", build_dir=tree)
    assert contents(tree / "csrc") == before

    (tree / "manifest.json").write_text("{}")
    with pytest.raises(BuildError, match="not a manifest that this build can replace"):
        build(tree, out=".")
    with pytest.raises(BuildError, match="not a folder"):
        build(tree, out="manifest.json")


def test_a_compile_error_is_shown_and_leaves_the_last_output_alone(tree, capfd):
    build(tree)
    before = contents(tree / "out")
    edit(tree, "device/unit.cuh", "__syncthreads", "misspelt")
    with pytest.raises(BuildError, match="A compiler failed") as failure:
        build(tree)
    assert "MAX_JOBS" not in str(failure.value)
    assert re.search(r"device/unit.cuh\(\d+\).*misspelt", capfd.readouterr().out)
    assert contents(tree / "out") == before


KEYS = "KERNEL(evoformer_backward_keys_)"
ON_AMPERE = "#if __CUDA_ARCH__ >= 800\n{}\n#endif"
STORE = "out[threadIdx.x] = tile[threadIdx.x ^ 1] * EVO_WIDTH + __FILE__[blockIdx.x];"


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (KEYS, ON_AMPERE.format(KEYS), "it lacks evoformer_backward_keys_f16_d16"),
        (STORE, ON_AMPERE.format(STORE), "evoformer_forward_f16_d16 compiled to nothing"),
        ("= DYNAMIC", "= 64 * 1024", "needs 66560 bytes of shared memory, but 7.5 GPUs"),
    ],
)
def test_a_fault_in_the_older_gpus_code_alone_fails_the_build(tree, old, new, fault):
    edit(tree, "device/unit.cuh", old, new)
    with pytest.raises(BuildError) as failure:
        build(tree, "8.0;7.0+PTX")
    faulty = re.findall(rf"(\S+): .*{fault}", str(failure.value))
    assert faulty == ["sm_70/f16_d16.cubin", "compute_70/f16_d16.ptx"]
    assert not (tree / "out").exists()


@pytest.mark.parametrize(
    ("file", "old", "new", "fault"),
    [
        ("device/unit.cuh", "_shared_bytes", "_bytes", "lacks the constant"),
        ("device/unit.cuh", KEYS, f"{KEYS} KERNEL(stray_)", "holds stray_f16_d16"),
        ("launcher/launcher.cpp", "evo_abi_hash", "other", "does not export evo_abi_hash"),
        ("ops/basic/host/op.cpp", "plan_product", "other", "export evo_plan_product"),
        ("launcher/launcher.cpp", "EVO_ABI_HASH", '""', "does not hold the ABI hash"),
    ],
)
def test_other_breaches_of_the_contract(tree, file, old, new, fault):
    edit(tree, file, old, new)
    with pytest.raises(BuildError, match=fault):
        build(tree)


def test_ptx_that_no_driver_could_assemble_fails_the_build(tree):
    edit(tree, "device/unit.cuh", "__syncthreads()", 'asm volatile("cp.async.commit_group;")')
    with pytest.raises(BuildError, match="A compiler failed"):
        build(tree, "compute_70")


@pytest.mark.parametrize(
    ("file", "step"),
    [
        *((f"sm_80/f16_d16.{kind}", "sm_80 f16_d16") for kind in ("ptx", "cubin", "log")),
        ("sm_80/f16_d16.receipt", "sm_80 f16_d16"),
        ("libevoformer.so", "launcher"),
    ],
)
def test_a_damaged_output_in_the_build_folder_is_built_again(tree, compiled, file, step):
    build(tree, "8.0+PTX")
    sound, path = contents(tree / "out"), tree / "work" / file
    whole = path.read_bytes()
    compiled()
    for damaged in (whole[:-8], whole[:20] + bytes([whole[20] ^ 1]) + whole[21:]):
        path.write_bytes(damaged)
        build(tree, "8.0+PTX")
        assert compiled() == {step}
        assert contents(tree / "out") == sound


def test_reading_back_refuses_a_cubin_that_is_cut_short_or_for_another_gpu(tree):
    build(tree, "7.0;8.0")
    old, new = (tree / "work" / target / "staging.cubin" for target in ("sm_70", "sm_80"))
    old.write_bytes(new.read_bytes())
    new.write_bytes(new.read_bytes()[:200])
    device = find_device_compiler()
    with pytest.raises(BuildError, match=r"(?s)holds code for 8.0.*cut off"):
        read_modules(make_plan(parse_targets("7.0;8.0"), device), device.version, tree / "work")


def test_spills_are_reported(tree, capfd):
    hoard = """float kept[96];
    _Pragma("unroll") for (int i = 0; i < 96; ++i) kept[i] = ((volatile float*)out)[i];
    _Pragma("unroll") for (int i = 0; i < 96; ++i) ((volatile float*)out)[i] = kept[95 - i];"""
    edit(tree, "device/unit.cuh", "__syncthreads();", hoard)
    edit(tree, "device/unit.cuh", "__global__ void", "__global__ void __launch_bounds__(1024, 2)")
    (module,) = build(tree).modules
    kernel = module.units["f16_d16"].kernels["evoformer_forward_f16_d16"]
    assert (kernel.registers, kernel.spill_bytes > 0) == (32, True)
    assert f"in 3; at most {kernel.spill_bytes} bytes" in capfd.readouterr().out


def test_the_hosts_compiler_flags_are_honoured(tree, monkeypatch):
    edit(tree, "launcher/launcher.cpp", "const char*", "static_assert(SITE == 7);\nconst char*")
    monkeypatch.setenv("CXX", "env c++")
    monkeypatch.setenv("CXXFLAGS", "'-DSITE=3 + 4'")
    monkeypatch.setenv("LDFLAGS", "-Wl,-rpath,$ORIGIN/site")
    dynamic = subprocess.check_output(["readelf", "-d", build(tree).launcher], text=True)
    assert "$ORIGIN/site" in dynamic
    assert "libstdc++" not in dynamic


@pytest.mark.parametrize(
    ("variable", "value", "said"),
    [
        ("MAX_JOBS", "0", "MAX_JOBS is '0'"),
        ("MAX_JOBS", "many", "MAX_JOBS is 'many'"),
        ("CXX", "no-such-compiler", "`no-such-compiler` does not run"),
        ("CXXFLAGS", "'-O2", "Cannot read CXXFLAGS"),
        ("EVOFORMER_CUDA_HOME", "no-such-toolkit", "no-such-toolkit, but there is no libnvrtc"),
        ("EVOFORMER_ARCHS", "3.7;8.0", "too old"),
    ],
)
def test_a_bad_setting_stops_the_build_before_any_compiling(
    tree, monkeypatch, compiled, variable, value, said
):
    monkeypatch.setenv(variable, value)
    with pytest.raises(BuildError, match=said):
        build(tree, archs=None)
    assert compiled() == set()


def test_max_jobs_of_one_runs_one_step_at_a_time(tree, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "1")
    build(tree)
    log = (tree / "work/.ninja_log").read_text().splitlines()[1:]
    spans = sorted({tuple(map(int, line.split()[:2])) for line in log})
    assert len(spans) == 3
    assert spans[0][1] <= spans[1][0] and spans[1][1] <= spans[2][0]


def test_the_command_builds_what_targets_then_reports(tree, monkeypatch, capfd):
    monkeypatch.chdir(tree)
    monkeypatch.setenv("_EVOFORMER_NATIVE_DIR", "out")
    monkeypatch.delenv("EVOFORMER_TARGET", raising=False)
    assert main(["build", "--archs", "8.0", "V100", "--out", "out"]) == 0
    assert re.search(r"CUDA compiler: NVRTC \d+\.\d", capfd.readouterr().out)
    assert (main(["targets", "7.0;8.6"]), main(["targets", "9.0"])) == (0, 1)
    assert main(["build", "--archs", "8.5", "--out", "out"]) == 2
    assert "--archs: '8.5'" in capfd.readouterr().err

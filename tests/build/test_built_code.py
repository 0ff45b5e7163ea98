"""Reads the real kernels and launcher of this install, which ci/test builds first."""

import os
import re
import shutil
import subprocess

import pytest

from evoformer.errors import InstallationError
from evoformer.runtime.manifest import load_manifest, native_dir, read_unit

# By family, then element type: the instruction in machine code, and in PTX. Others have none.
_AMPERE = {
    "f16": (r"HMMA\.16816\.F32$", r"m16n8k16.*\.f16\.f16"),
    "bf16": (r"HMMA\.16816\.F32\.BF16", r"m16n8k16.*\.bf16\.bf16"),
    "tf32": (r"HMMA\.1688\.F32\.TF32", r"m16n8k8.*\.tf32\.tf32"),
}
TENSOR_CORES = {
    "sm70": {"f16": (r"HMMA\.884\.", r"m8n8k4")},
    "sm75": {"f16": (r"HMMA\.1688\.F32", r"m16n8k8")},
    "sm80": _AMPERE,
    "sm90": _AMPERE,
}


def installed_modules():
    try:
        return [module.target for module in load_manifest(native_dir()).modules]
    except InstallationError:
        return ["unbuilt"]


def unavailable(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@pytest.fixture
def manifest():
    try:
        return load_manifest(native_dir())
    except InstallationError as error:
        unavailable(str(error))


def disassemble(path):
    nvdisasm = shutil.which(os.environ.get("NVDISASM", "nvdisasm"))
    if not nvdisasm:
        unavailable("needs nvdisasm on PATH, or named by NVDISASM")
    command = [nvdisasm, "--print-code", "--no-dataflow", path]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        unavailable(f"needs nvdisasm 12.9, named by NVDISASM: {result.stderr.strip()}")
    return result.stdout


def matrix_instructions(manifest, module, name):
    """By kernel."""
    if module.target.startswith("compute"):
        text = read_unit(manifest, module, name).decode()
        heading, instruction = r"\.entry (\w+)", r"\b(?:wg)?mma\.(?:sync|mma_async)[\w.]*"
    else:
        text = disassemble(manifest.directory / module.units[name].file)
        heading, instruction = r"\.section\s+\.text\.(\w+)", r"\b[A-Z]+MMA\.[\w.]+"
    _, *parts = re.split(heading, text)
    bodies = zip(parts[::2], parts[1::2], strict=True)
    return {kernel: set(re.findall(instruction, body)) for kernel, body in bodies}


@pytest.mark.slow
@pytest.mark.parametrize("target", installed_modules())
def test_each_kernel_holds_its_familys_tensor_core_instruction_or_none(manifest, target):
    (module,) = (module for module in manifest.modules if module.target == target)
    for name, unit in module.units.items():
        # Disassembling is slow, and the type and the family choose the instruction, not the width.
        if target.startswith("sm") and re.search(r"_(d16|d64|d128)(_|$)", name):
            continue
        found = matrix_instructions(manifest, module, name)
        expected = TENSOR_CORES.get(module.family, {}).get(name.split("_")[0])
        if is_fused := re.fullmatch(r"\w+_([a-z]+\d+)_c\d+", name):
            expected = TENSOR_CORES[module.family][is_fused[1]]
        is_wgmma = name.endswith(("_tma", "_sm90")) or (is_fused and module.family == "sm90")
        assert found.keys() == unit.kernels.keys()
        for kernel, instructions in found.items():
            if name.startswith("diffusion"):  # in float32 too, its attention is on float16 parts
                multiplies = kernel.split("_")[1] in ("attend", "project", "update")
                expected = multiplies and TENSOR_CORES.get(module.family, {}).get("f16")
            if expected:
                pattern = r"HGMMA\." if is_wgmma else expected["compute" in target]
                assert any(re.search(pattern, each) for each in instructions), (
                    kernel,
                    instructions,
                )
            else:
                assert not instructions, kernel


@pytest.mark.slow
def test_ptxas_has_not_serialised_hoppers_products(manifest):
    """When it cannot follow the waits it adds one after every product, and only remarks on it."""
    modules = [module for module in manifest.modules if module.family == "sm90"]
    if not modules:
        pytest.skip("needs the sm_90a module")
    layers = "multiplication", "self_attention", "transition"
    fused = [f"{layer}_bf16_c{channels}" for layer in layers for channels in (128, 256)]
    for name in ("bf16_d32_tma", "f16_d64_tma", *fused):
        text = disassemble(manifest.directory / modules[0].units[name].file)
        for body in re.split(r"\.section\s+\.text\.", text)[1:]:
            assert 0 < 2 * body.count("WARPGROUP.DEPBAR") < body.count("HGMMA"), body.split()[0]


def test_the_launcher_links_only_glibc_and_exports_only_its_abi(manifest):
    def readelf(option):
        return subprocess.check_output(["readelf", "--wide", option, manifest.launcher], text=True)

    needed = set(re.findall(r"\(NEEDED\).*\[(lib[^.]+)\.so", readelf("--dynamic")))
    assert needed <= {"libc", "libm", "libdl", "libpthread"}
    exported = re.findall(r"FUNC +(?:GLOBAL|WEAK) +DEFAULT +\d+ (\S+)", readelf("--dyn-syms"))
    assert "evo_run" in exported
    assert [name for name in exported if not name.startswith(("evo_", "_init", "_fini"))] == []

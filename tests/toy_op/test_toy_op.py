"""A new op takes its own folders and one line of the registry. CONTRIBUTING.md walks through it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.standin.compiler import CACHE, ROOT

pytestmark = pytest.mark.slow

TOY = Path(__file__).parent
MODULE = "sm_75"
KERNELS = {"evoformer_forward_squares_f16", "evoformer_backward_squares_f16"}


def python(tree, *arguments, status=0):
    environment = {**os.environ, "PYTHONPATH": str(tree)}
    environment.pop("_EVOFORMER_NATIVE_DIR", None)
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=tree, env=environment, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def add_the_op(tree):
    shutil.copytree(TOY / "csrc", tree / "csrc/ops/squares")
    shutil.copytree(TOY / "python", tree / "evoformer/_ops/squares")
    registry = tree / "evoformer/_ops/registry.py"
    registry.write_text(
        registry.read_text().replace("_NAMES = [\n", '_NAMES = [\n    "squares",\n')
    )


def share_what_is_compiled(tree):
    """Only to save time: content hashes decide what is used."""
    CACHE.mkdir(parents=True, exist_ok=True)
    (tree / "build/package").mkdir(parents=True)
    (tree / "build/package/.evoformer-build").touch()
    (tree / CACHE.relative_to(ROOT)).symlink_to(CACHE)
    if (compiled := ROOT / "build/package" / MODULE).is_dir():
        shutil.copytree(compiled, tree / "build/package" / MODULE)


def test_a_toy_op_is_built_audited_launched_emulated_compiled_and_checked_by_the_doctor(tmp_path):
    for folder in "csrc", "evoformer", "tests":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("_native"))
    share_what_is_compiled(tmp_path)
    add_the_op(tmp_path)

    native = tmp_path / "evoformer/_native"
    build = ["-m", "evoformer", "build", f"--archs={MODULE}", f"--out={native}"]
    build.append("--build-dir=build/package")
    python(tmp_path, *build)
    manifest = json.loads((native / "manifest.json").read_text())
    (module,) = manifest["modules"]
    assert module["units"]["squares_f16"]["kernels"].keys() == KERNELS
    assert "staging" in module["units"]

    audit = ["-m", "evoformer", "audit", "evoformer", "--require=T4", "--strict", "--json", "-v"]
    ((file,),) = (package["files"] for package in json.loads(python(tmp_path, *audit))["packages"])
    assert KERNELS in [set(fatbin["kernels"]) for fatbin in file["fatbins"]]
    del module["units"]["squares_f16"]
    (native / "manifest.json").write_text(json.dumps(manifest))
    assert "it lacks squares_f16" in python(tmp_path, *audit, status=1)

    found = json.loads(python(tmp_path, "-m", "tests.toy_op.exercise"))
    launch = ["sm_90a", "evoformer_forward_squares_bf16", 8, 7]
    assert found["launch_on_the_stand_in_driver"] == launch
    results = [[[19, 29]], [[2, -20, 18]], [[1, 4, 9], [1, 4, 9]]]
    assert found["train"] == found["emulate"][0] == found["compile_whole"][0] == results
    assert {"evoformer_forward_squares_f32", "evoformer_backward_squares_f32"} <= {
        *found["emulate"][1]
    }
    assert found["compile_whole"][1] == (
        "evoformer::squares(Tensor x, Tensor weight, bool transposed, bool saving=True) "
        "-> (Tensor, Tensor)"
    )
    report = found["call_the_doctor"]
    assert report["problems"] == []
    passed = [check["op"] for check in report["gpus"][0]["op_checks"] if check["ok"]]
    assert passed == ["squares"] * 4

    # The read-back covers the new kernels too.
    source = tmp_path / "csrc/ops/squares/kernels.cu"
    source.write_text(source.read_text().replace("i >= p.count", "true"))
    python(tmp_path, *build, status=2)

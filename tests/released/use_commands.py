"""A script written against 0.1.0, which uses every command, flag and variable.

Run it in a source tree, on an install that holds sm_70, sm_90a and compute_80.
"""

import json
import os
import subprocess
import sys
from pathlib import Path


def evoformer(words, status=0, **variables):
    """Standard output, then standard error."""
    command = [sys.executable, "-m", "evoformer", *words.split()]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == status, done
    return done.stdout, done.stderr


def report(words, status=0, **variables):
    (line,) = evoformer(f"{words} --json", status, **variables)[0].splitlines()
    return json.loads(line)


def use_targets():
    assert "sm_90a" in evoformer("targets")[0]
    assert "sm_70" in evoformer("targets 7.0;8.0+PTX sm_90,gpu:l40s:4 --driver 12.9")[0]
    assert "NOT COVERED" in evoformer("targets P100", 1)[0]
    assert "8.5" in evoformer("targets 8.5", 2)[1]
    forced = report("targets H100", EVOFORMER_TARGET="compute_80")
    assert (forced["forced"], forced["gpus"][0]["module"]) == ("compute_80", "compute_80")
    return forced["directory"]


def use_audit(folder):
    assert report(f"audit {folder} --require V100 --require A100 --driver 12.9")["ok"]
    assert "ptx-only" in evoformer(f"audit {folder} --require A100 --strict", 1)[0]
    assert "Not decoded" in evoformer(f"audit {folder} -v")[0]
    assert report(f"audit {folder} --details")["packages"][0]["files"]


def use_doctor():
    # With the install gone, so that the answer is the same with a GPU and without.
    found = report("doctor", 1, _EVOFORMER_NATIVE_DIR="absent", EVOFORMER_REPLACE="nonsense")
    assert {"host", "ok", "version", "driver", "torch", "gpus", "replaces"} < found.keys()
    assert any("EVOFORMER_REPLACE" in problem for problem in found["problems"])


def use_run():
    Path("probe.py").write_text(
        "import importlib.util, sys\n"
        "print(bool(importlib.util.find_spec('cuequivariance_torch')), *sys.argv[1:])\n"
        "sys.exit(7)\n"
    )
    for program in "probe.py", "-m probe", f"-- {sys.executable} probe.py":
        assert evoformer(f"run {program} --flag", 7)[0] == "True --flag\n"
    assert evoformer("run probe.py", 7, EVOFORMER_REPLACE="deepspeed")[0] == "False\n"


def use_build():
    build = "build --out out --build-dir work"
    assert "TORCH_CUDA_ARCH_LIST" in evoformer(build, 2, TORCH_CUDA_ARCH_LIST="8.5")[1]
    lists = {"TORCH_CUDA_ARCH_LIST": "8.0", "EVOFORMER_ARCHS": "8.5"}
    assert "EVOFORMER_ARCHS" in evoformer(build, 2, **lists)[1]
    build += " --archs P100 6.0"
    for variable in "EVOFORMER_CUDA_HOME", "CXX", "MAX_JOBS":
        assert variable in evoformer(build, 2, **{variable: "/absent"})[1]
    flags = {"CXXFLAGS": "-Wl,-rpath,/from-cxxflags", "LDFLAGS": "-Wl,-rpath,/from-ldflags"}
    evoformer(build, MAX_JOBS="2", **lists, **flags)
    launcher = Path("out/libevoformer.so").read_bytes()
    assert b"/from-cxxflags" in launcher and b"/from-ldflags" in launcher
    assert any(Path("work").iterdir())
    manifest = json.loads(Path("out/manifest.json").read_text())
    assert (manifest["format"], [m["target"] for m in manifest["modules"]]) == (1, ["sm_60"])
    assert {"file", "code_sha256"} <= manifest["launcher"].keys()
    assert report("audit out --require P100 --strict")["ok"]


use_audit(use_targets())
use_doctor()
use_run()
use_build()
print("The commands are as released.")

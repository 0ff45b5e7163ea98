"""Describes the Python and the CUDA toolkit that will build. Usage: probe.py ANSWER PREFIX

It also mirrors the toolkit under PREFIX, by links, with all but nvcc. Builders take the compiler
and the headers from one folder, so there is no other way to put a program in front of it.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path


def _find_nvcc() -> str:
    """In torch's order."""
    for name in "CUDA_HOME", "CUDA_PATH":
        if home := os.environ.get(name):
            if found := shutil.which(os.path.join(home, "bin", "nvcc")):
                return os.path.abspath(found)
            sys.exit(f"{name} is {home}, which has no bin/nvcc. Set it to a CUDA toolkit.")
    if found := shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc"):
        return os.path.abspath(found)
    sys.exit("there is no nvcc on PATH. Load a CUDA module, or set CUDA_HOME to a toolkit.")


def _ask(*command: str) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout.decode()


def _find_root(nvcc: str) -> Path:
    """A wrapper script and conda's nvcc lie apart from the headers, but nvcc tells where."""
    told = re.findall(r"^#\$ TOP=(.*)", _ask(nvcc, "--dryrun", "-E", "none.cu"), re.MULTILINE)
    roots = [Path(nvcc).parents[1], *(Path(top).resolve() for top in told)]
    return next((root for root in roots if (root / "include/cuda_runtime.h").exists()), roots[0])


def _mirror(root: Path, mirror: Path) -> None:
    (mirror / "bin").mkdir(parents=True)
    for path in [*root.iterdir(), *root.glob("bin/*")]:
        if path not in (root / "bin", root / "bin/nvcc"):
            (mirror / path.relative_to(root)).symlink_to(path)


def _version_of(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _find_cutlass() -> str:
    spec = importlib.util.find_spec("cutlass_library")
    return str(Path(spec.origin).with_name("source")) if spec and spec.origin else ""


def main(answer: str, prefix: str) -> None:
    nvcc = _find_nvcc()
    banner = _ask(nvcc, "--version")
    if not (release := re.search(r"release (\d+)\.(\d+)", banner)):
        sys.exit(f"`{nvcc} --version` printed {banner.strip()!r}. Set CUDA_HOME to a CUDA toolkit.")
    root = _find_root(nvcc)
    _mirror(root, Path(f"{prefix}{root}"))
    facts = {
        "nvcc": nvcc,
        "root": str(root),
        "cuda": list(map(int, release.groups())),
        "codes": re.findall(r"sm_\d+", _ask(nvcc, "--list-gpu-code")),
        "python": sys.executable,
        "python_version": sys.version,
        "cpu": platform.machine(),
        "pip": _version_of("pip"),
        "torch": _version_of("torch"),
        "cutlass": _find_cutlass(),
        "environment": dict(os.environ),
    }
    with open(os.open(answer, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        json.dump(facts, file)


if __name__ == "__main__":
    main(*sys.argv[1:])

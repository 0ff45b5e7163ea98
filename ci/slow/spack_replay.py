"""Replays a Spack recipe without Spack: the calls that it makes, and the build that it asks for.

This stands in for the part of Spack's package API that the recipe uses. It concretises nothing.
"""

import argparse
import contextlib
import hashlib
import os
import runpy
import subprocess
import sys
import sysconfig
import tempfile
import urllib.request
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

# As spack-packages has them in build_systems/cuda.py and python.py.
CUDA_ARCH_VALUES = (
    *map(str, (10, 11, 12, 13, 20, 21, 30, 32, 35, 37, 50, 52, 53, 60, 61, 62, 70, 72, 75)),
    *("80", "86", "87", "89", "90", "90a"),
    *(f"{arch}{suffix}" for arch in (100, 101, 103, 110, 120, 121) for suffix in ("", "a", "f")),
)
_PIP_OPTIONS = ("--no-deps", "--ignore-installed", "--no-build-isolation", "--no-index")

_DIRECTIVES = ("conflicts", "depends_on", "license", "requires", "variant", "version")


class Directive(NamedTuple):
    name: str
    subject: str
    options: dict[str, Any]


class _Prefix(str):
    def __getattr__(self, name: str) -> "_Prefix":
        return _Prefix(os.path.join(self, name))


class _Spec(dict[str, SimpleNamespace]):
    variants: dict[str, SimpleNamespace]


class Recipe:
    def __init__(self, path: Path, prefix: Path) -> None:
        self.prefix = prefix
        self.directives: list[Directive] = []
        self._callbacks: list[Callable[[Any], None]] = []
        api = {
            **{name: partial(self._record, name) for name in _DIRECTIVES},
            "EnvironmentModifications": object,
            "Executable": lambda program: partial(self._execute, program),
            "make_jobs": len(os.sched_getaffinity(0)),
            "python": partial(_run, sys.executable),
            "python_platlib": sysconfig.get_path("platlib", "posix_prefix", {"platbase": prefix}),
            "run_after": {"install": self._callbacks.append}.__getitem__,
            "working_dir": contextlib.chdir,
        }
        self._platlib = str(api["python_platlib"])
        modules: dict[str, dict[str, Any]] = {
            "spack.package": api,
            "spack_repo.builtin.build_systems.python": {"PythonPackage": type("Python", (), {})},
            "spack_repo.builtin.build_systems.cuda": {
                "CudaPackage": type("Cuda", (), {"cuda_arch_values": CUDA_ARCH_VALUES})
            },
        }
        with mock.patch.dict(sys.modules, {n: _module(n, names) for n, names in modules.items()}):
            self.package = runpy.run_path(str(path))["PyEvoformer"]()
        self.package.prefix = _Prefix(prefix)

    def calls(self, name: str) -> list[Directive]:
        return [directive for directive in self.directives if directive.name == name]

    def build_environment(self, cuda_arch: list[str], cuda: Path) -> dict[str, str]:
        self.package.spec = spec = _Spec(cuda=SimpleNamespace(prefix=str(cuda)))
        spec.variants = {"cuda_arch": SimpleNamespace(value=tuple(cuda_arch))}
        variables: dict[str, str] = {}
        self.package.setup_build_environment(SimpleNamespace(set=variables.__setitem__))
        return variables

    def fetch(self) -> bytes:
        with urllib.request.urlopen(self.package.url) as response:
            data: bytes = response.read()
        (version,) = self.calls("version")
        if hashlib.sha256(data).hexdigest() != version.options.get("sha256"):
            sys.exit(f"{self.package.url} lacks the recipe's checksum. Use its release's recipe.")
        return data

    def install(self, variables: dict[str, str]) -> None:
        with tempfile.TemporaryDirectory() as stage, contextlib.chdir(stage):
            subprocess.run(["tar", "-xz", "--strip-components=1"], input=self.fetch(), check=True)
            with mock.patch.dict(os.environ, variables):
                pip = [sys.executable, "-m", "pip", "--no-cache-dir", "install", *_PIP_OPTIONS]
                _run(*pip, "--no-warn-script-location", f"--prefix={self.prefix}", ".")
                self.check()

    def check(self) -> None:
        """What Spack runs after the install phase, and then for `spack test run`."""
        for callback in self._callbacks:
            callback(self.package)
        for name in dir(self.package):
            if name.startswith("test_"):
                getattr(self.package, name)()

    def _record(self, name: str, subject: str, **options: Any) -> None:
        self.directives.append(Directive(name, subject, options))

    def _execute(self, *command: str) -> None:
        with mock.patch.dict(os.environ, PYTHONPATH=self._platlib):  # Spack's run environment
            _run(*command)


def _module(name: str, names: dict[str, Any]) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(names)
    return module


def _run(*command: str) -> None:
    if status := subprocess.run(command, check=False).returncode:
        sys.exit(f"`{' '.join(command)}` failed with status {status}; see above.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", type=Path, help="a release's package.py")
    parser.add_argument("phase", choices=["install", "check"])
    parser.add_argument("--prefix", type=Path, required=True)
    parser.add_argument("--cuda", type=Path, required=True, help="the toolkit's folder")
    parser.add_argument("--cuda-arch", required=True, help="such as 70,90a")
    arguments = parser.parse_args()

    recipe = Recipe(arguments.recipe, arguments.prefix.resolve())
    variables = recipe.build_environment(arguments.cuda_arch.split(","), arguments.cuda.resolve())
    if arguments.phase == "install":
        recipe.install(variables)
    else:
        recipe.check()


if __name__ == "__main__":
    main()

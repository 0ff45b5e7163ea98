"""Picks the build for this job's GPU. `evoformer wheel` put this file in the wheel.

Each folder beside it holds the whole package, built for one GPU, so paths from __file__ and $ORIGIN
stay within one build. It never starts CUDA, which would break a later fork.
"""

from __future__ import annotations

import ctypes
import functools
import glob
import importlib
import json
import os
import re
import runpy
import subprocess
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, NamedTuple

_HERE = os.path.dirname(os.path.abspath(__file__))
_OVERRIDE = "EVOFORMER_GPU"
_DEVICE_FILES = "/dev/nvidia[0-9]*"
_NO_PERMISSION = 4  # NVML's answer for a GPU that belongs to another job
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*


class Gpu(NamedTuple):
    name: str
    capability: str
    uuid: str = ""
    slices: tuple[str, ...] = ()  # the UUIDs of its MIG instances


def redirect(name: str, module: str) -> None:
    """A stub for `module` calls this with its __name__, and the real one takes its place."""
    finder = _install_finder()
    if name != module:  # it is run as a program
        spec = finder.find_spec(module)
        assert spec and spec.origin
        vars(sys.modules[name]).update(runpy.run_path(spec.origin, run_name=name))
        return
    stub = sys.modules.pop(name)
    real = importlib.import_module(name)
    # Another thread may have taken the stub, and be waiting for this import to end.
    vars(stub)["__getattr__"] = functools.partial(getattr, real)


class _Finder:
    def __init__(self, folder: str, modules: list[str]) -> None:
        self._folder, self._modules = folder, frozenset(modules)

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        spec = PathFinder.find_spec(name, [os.path.join(self._folder, *name.split(".")[:-1])])
        if not spec or not spec.loader:
            raise ModuleNotFoundError(f"The build in {self._folder} has no {name}", name=name)
        return spec


@functools.cache
def _install_finder() -> _Finder:
    with open(os.path.join(_HERE, "gpu-builds.json")) as file:
        manifest = json.load(file)
    finder = _Finder(os.path.join(_HERE, choose(manifest)), manifest["modules"])
    finders: list[Any] = sys.meta_path
    finders.insert(finders.index(PathFinder) if PathFinder in finders else 0, finder)
    return finder


def choose(manifest: dict[str, Any]) -> str:
    """The folder of the build. Errors are no ImportError, which callers take for "not there"."""

    def build_for(gpu: Gpu) -> str | None:
        build: str | None = manifest["gpus"].get(gpu.capability, manifest["newer_gpus"])
        return build

    def refusal(cause: str, cure: str) -> RuntimeError:
        held = ", ".join(manifest["builds"].values())
        return RuntimeError(f"{manifest['name']} has builds for {held}, but {cause}. {cure}")

    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus: list[Gpu] | None
    if override := os.environ.get(_OVERRIDE, "").strip():
        if not (number := re.fullmatch(r"(?:sm_?)?(\d\d?)\.?(\d)[af]?", override.lower())):
            raise refusal(f"{_OVERRIDE} is {override!r}", "Set it to one of those, or unset it.")
        gpus = [Gpu(f"the GPU in {_OVERRIDE}", f"{int(number[1])}.{number[2]}")]
    elif visible is not None and not re.match(r"\s*(\d|GPU-|MIG-)", visible):
        gpus = []
    else:
        gpus = _ask_nvml()
        builds = set(map(build_for, gpus or ()))
        if gpus and visible is not None and (len(builds) > 1 or None in builds):
            gpus = _named_by(visible, gpus)
        if gpus is None and (gpus := _ask_cuda_in_a_child()) is None:
            raise refusal(
                "the driver does not tell which GPU this job has",
                f"Name its compute capability in {_OVERRIDE}. On a node with several kinds of GPU, "
                "CUDA_DEVICE_ORDER=PCI_BUS_ID or UUIDs in CUDA_VISIBLE_DEVICES tell it too.",
            )
    if lacking := [gpu for gpu in gpus if not build_for(gpu)]:
        archs = ";".join(dict.fromkeys([*manifest["builds"].values(), *(g[1] for g in lacking)]))
        command = f"evoformer wheel {manifest['name']}=={manifest['version']} --archs '{archs}'"
        raise refusal(f"none for {_listed(lacking)}", f"Build it again: {command} --out dist")
    chosen = {build for gpu in gpus if (build := build_for(gpu))}
    if len(chosen) > 1:
        raise refusal(
            f"a process can load only one, and this one sees {_listed(gpus)}",
            f"Show it one kind of GPU with CUDA_VISIBLE_DEVICES, or name the one that it will use "
            f"in {_OVERRIDE}.",
        )
    return next(iter(chosen or manifest["builds"]))  # with no GPU, any build will import


def _listed(gpus: list[Gpu]) -> str:
    return " and ".join(dict.fromkeys(f"{gpu.name} ({gpu.capability})" for gpu in gpus))


def _named_by(visible: str, gpus: list[Gpu]) -> list[Gpu] | None:
    """None where only CUDA can tell. NVML numbers GPUs by bus, and CUDA puts the fastest first."""
    is_numbered_alike = len({gpu.capability for gpu in gpus}) == 1 or (
        os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" and not any(g.slices for g in gpus)
    )
    named = []
    for word in map(str.strip, visible.split(",")):
        if word.isdecimal():
            if not is_numbered_alike:
                return None
            found = gpus[int(word) :][:1]
        elif word.startswith(("GPU-", "MIG-GPU-")):  # the second is MIG-GPU-uuid/instance/part
            uuid = word.removeprefix("MIG-").partition("/")[0]
            found = [gpu for gpu in gpus if gpu.uuid.startswith(uuid)]
        elif word.startswith("MIG-"):
            if not (found := [g for g in gpus if any(one.startswith(word) for one in g.slices)]):
                return None
        else:
            found = []
        if len(found) != 1:
            break  # as CUDA does at the first entry that names no GPU
        named += found
    return named


def _ask_nvml() -> list[Gpu] | None:
    """The GPUs that this process may use. None if there are some, and NVML cannot list them."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2() == 0:
            try:
                return _list_gpus(nvml)
            finally:
                nvml.nvmlShutdown()
    except (OSError, AttributeError):
        pass
    return None if any(os.access(path, os.R_OK) for path in glob.glob(_DEVICE_FILES)) else []


def _list_gpus(nvml: ctypes.CDLL) -> list[Gpu] | None:
    def text(function: Any, handle: ctypes.c_void_p) -> str:
        buffer = ctypes.create_string_buffer(96)
        function(handle, buffer, len(buffer))
        return buffer.value.decode(errors="replace")

    def slices(handle: ctypes.c_void_p) -> tuple[str, ...]:
        most, part = ctypes.c_uint(), ctypes.c_void_p()
        nvml.nvmlDeviceGetMaxMigDeviceCount(handle, ctypes.byref(most))
        return tuple(
            text(nvml.nvmlDeviceGetUUID, part)
            for index in range(most.value)
            if nvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, index, ctypes.byref(part)) == 0
        )

    count, gpus = ctypes.c_uint(), []
    if nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)):
        return None
    for index in range(count.value):
        handle, major, minor = ctypes.c_void_p(), ctypes.c_int(), ctypes.c_int()
        status = nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
        if status == _NO_PERMISSION:
            continue
        if status or nvml.nvmlDeviceGetCudaComputeCapability(
            handle, ctypes.byref(major), ctypes.byref(minor)
        ):
            return None
        name, uuid = text(nvml.nvmlDeviceGetName, handle), text(nvml.nvmlDeviceGetUUID, handle)
        gpus.append(Gpu(name, f"{major.value}.{minor.value}", uuid, slices(handle)))
    return gpus


def _ask_cuda_in_a_child() -> list[Gpu] | None:
    """It is exact, but starts a process and the driver."""
    command = [sys.executable, "-I", "-S", os.path.abspath(__file__)]
    try:
        answer = subprocess.run(command, capture_output=True, check=True, timeout=120)
        return [Gpu(*row) for row in json.loads(answer.stdout)]
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def _ask_cuda() -> list[tuple[str, str]]:
    driver = ctypes.CDLL("libcuda.so.1")

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        if status := driver[function](ctypes.byref(answer), *arguments):
            sys.exit(f"{function} returned {status}")
        return answer.value

    if driver.cuInit(0) == 100:  # CUDA_ERROR_NO_DEVICE
        return []
    rows = []
    for ordinal in range(ask("cuDeviceGetCount")):
        device, name = ask("cuDeviceGet", ordinal), ctypes.create_string_buffer(96)
        driver.cuDeviceGetName(name, len(name), device)
        major, minor = (ask("cuDeviceGetAttribute", part, device) for part in (_MAJOR, _MINOR))
        rows.append((name.value.decode(errors="replace"), f"{major}.{minor}"))
    return rows


if __name__ == "__main__":
    print(json.dumps(_ask_cuda()))

"""Examines a node: the install, the driver, the frameworks, each GPU. A fault is a problem."""

import importlib.util
import os
import platform
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from evoformer._ops.op import Op
from evoformer._ops.registry import ops
from evoformer.archs.drivers import driver_mismatch
from evoformer.archs.gpus import Version
from evoformer.archs.targets import Target
from evoformer.audit.contents import verify_module
from evoformer.compat import FRAMEWORKS, status
from evoformer.doctor import jax_builds, torch_builds
from evoformer.doctor.builds import Build, parse_build
from evoformer.doctor.report import GpuReport, NodeReport, Python
from evoformer.errors import DriverError, EvoformerError
from evoformer.runtime import devices
from evoformer.runtime.launcher import Launcher
from evoformer.runtime.manifest import Module, NotAFileError, load_manifest, native_dir
from evoformer.runtime.selector import select
from evoformer.runtime.version import VERSION

_SUSPECT_THE_GPU = (
    "Do not use evoformer on this GPU. If other GPUs of its kind pass, check this one with "
    "`nvidia-smi -q -d ECC`; if they fail too, send `evoformer doctor --json` in a bug report."
)


def examine(announce: Callable[[str], None]) -> NodeReport:
    """`announce` is told of anything that will take long."""
    node = _with_gpus()
    node.python = Python(sys.executable, platform.python_version())
    _find_frameworks(node)
    _find_replacements(node)
    for gpu in node.gpus:
        module = gpu.selection.module
        if not module:
            node.problems.append(
                f"{_label(gpu)}: evoformer has no module for it. {gpu.selection.cure}"
            )
        fitting = [name for name in node.checked if _covers(node, name, gpu)]
        if fitting and module:
            start = time.perf_counter()
            faults = [fault for name in fitting for fault in _exercise(gpu, name, announce)]
            gpu.seconds = time.perf_counter() - start
            gpu.ok = not faults and fitting == node.checked
            node.problems += [f"{_label(gpu)}: {fault}" for fault in faults]
    return node


def without_python(problem: str) -> NodeReport:
    """For a node on which the Python that was to be checked cannot run the doctor."""
    node = _with_gpus()
    node.problems.insert(0, problem)
    return node


def installed_torch() -> Build:
    """Raises whatever importing torch raises."""
    import torch

    # torch.cuda.get_arch_list() is empty in the very case of interest, where CUDA cannot start.
    targets = torch._C._cuda_getArchFlags() if torch.version.cuda else None
    return parse_build(str(torch.__version__), torch.version.cuda, targets or "")


def _with_gpus() -> NodeReport:
    node = NodeReport(platform.node(), VERSION, os.environ.get("SLURMD_NODENAME") or None)
    _find_gpus(node)
    return node


def _find_gpus(node: NodeReport) -> None:
    try:
        manifest = load_manifest(native_dir())
        launcher = Launcher(manifest)
        node.driver = launcher.driver_version()
        count = launcher.device_count()
    except NotAFileError:
        raise
    except EvoformerError as error:
        node.problems.append(str(error))
        return
    if not count:
        node.problems.append(
            "No GPU is visible. Check that this job was given a GPU, and that "
            "CUDA_VISIBLE_DEVICES does not hide it."
        )
    for ordinal in range(count):
        try:
            device = devices.device(ordinal)
            selection = device.selection
            if driver_mismatch(device.capability, device.driver):
                # A job would still try, but this node is outside what NVIDIA supports.
                selection = select(manifest, device.capability, device.driver)
            node.gpus.append(GpuReport(ordinal, device.name, selection))
        except DriverError as error:
            node.problems.append(str(error))


def _find_frameworks(node: NodeReport) -> None:
    errors = {}
    for name, describe in (("torch", installed_torch), ("jax", jax_builds.installed_jax)):
        try:
            node.builds[name] = describe()
        except Exception as error:  # a broken install can raise anything
            errors[name] = error
    absent = {n for n, e in errors.items() if isinstance(e, ModuleNotFoundError) and e.name == n}
    present = [name for name in FRAMEWORKS if name not in absent]
    # An environment for one framework often has the other too, for the CPU alone or broken.
    with_cuda = [name for name, build in node.builds.items() if build.cuda]
    with_model = [
        n for n, models in FRAMEWORKS.items() if any(map(importlib.util.find_spec, models))
    ]
    meant = {*with_cuda, *(with_model or errors.keys() - absent)}
    node.checked = [name for name in FRAMEWORKS if name in meant] or present or ["torch"]
    for name in filter(errors.__contains__, node.checked):
        cure = _cure(node, name, node.driver) if node.driver and node.gpus else f"Install {name}."
        if not present:
            cure = f"To check a model's environment, name it with --python. Otherwise: {cure}"
        node.problems.append(f"{name} cannot be imported ({_summary(errors[name])}). {cure}")


def _find_replacements(node: NodeReport) -> None:
    replacement = status.examine()
    node.replaces = replacement.libraries
    if replacement.problem:
        node.problems.append(replacement.problem)


def _covers(node: NodeReport, framework: str, gpu: GpuReport) -> bool:
    build = node.builds.get(framework)
    if not build or not node.driver:
        return False
    reason = build.why_not_on(gpu.selection.capability, node.driver)
    if reason:
        cure = _cure(node, framework, node.driver)
        node.problems.append(f"{_label(gpu)}: {framework} {build.version} {reason}. {cure}")
    return not reason


def _cure(node: NodeReport, framework: str, driver: Version) -> str:
    capabilities = [gpu.selection.capability for gpu in node.gpus]
    if framework == "jax":
        return jax_builds.recommend(capabilities, driver)
    return torch_builds.recommend(capabilities, driver, platform.machine())


def _checks_under(framework: str) -> tuple[Any, Callable[[int], None], Sequence[Op]]:
    """Its module of checks, the trial of its own kernels, and the ops that it has."""
    if framework == "jax":
        from evoformer.doctor import jax_checks
        from evoformer.jax.functions import OPS

        return jax_checks, jax_checks.run_jax_kernels, OPS
    from evoformer.doctor import checks

    return checks, checks.run_torch_kernel, ops()


def _exercise(gpu: GpuReport, framework: str, announce: Callable[[str], None]) -> list[str]:
    """Adds to the GPU's checks, and returns its faults."""
    try:
        checks, run_own_kernel, served = _checks_under(framework)
        run_own_kernel(gpu.index)
    except EvoformerError as error:
        return [str(error)]
    except Exception as error:
        return [
            f"{framework} cannot run its own kernels on it ({_summary(error)}). Check with "
            f"nvidia-smi that the GPU is healthy and has free memory, then reinstall {framework}."
        ]
    first = len(gpu.checks)
    device = devices.device(gpu.index)
    faults = []
    try:
        device.try_loading()
        is_ptx = Target.from_name(_module(device).target).is_ptx
        if is_ptx:
            announce(
                f"{_label(gpu)} loads PTX, which the driver must compile. The first time, that "
                "can take minutes."
            )
        # The checks need not load every file that a job could.
        verify_module(load_manifest(native_dir()), _module(device))
        for op in served:
            for dtype in checks.LIMITS:
                # The driver takes seconds to compile each unit of PTX.
                if check := checks.check_dtype(gpu.index, op, dtype, is_brief=is_ptx):
                    gpu.checks.append(check)
    except NotAFileError:
        raise
    except EvoformerError as error:
        faults.append(str(error))
    except Exception as error:  # the framework is the one to report a kernel's sticky fault
        faults.append(
            f"{_module(device).target} failed to run ({_summary(error)}). {_SUSPECT_THE_GPU}"
        )
    gpu.selection, target = device.selection, _module(device).target
    if wrong := [f"{c.dtype} {c.title} ({c.where})" for c in gpu.checks[first:] if not c.ok]:
        faults.append(f"{target} gives wrong results in {', '.join(wrong)}. {_SUSPECT_THE_GPU}")
    return faults


def _module(device: devices.Device) -> Module:
    """Asked anew each time, since a refusal by the driver changes it."""
    assert device.selection.module
    return device.selection.module


def _label(gpu: GpuReport) -> str:
    return f"GPU {gpu.index} ({gpu.name})"


def _summary(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"

"""Examines a node: the install, the driver, torch, then each GPU. A fault becomes a problem."""

import os
import platform
import sys
import time
from collections.abc import Callable

from evoformer._ops.registry import ops
from evoformer.archs.drivers import driver_mismatch
from evoformer.archs.gpus import Version
from evoformer.archs.targets import Target
from evoformer.audit.contents import verify_module
from evoformer.compat import status
from evoformer.doctor import torch_builds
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
    _find_torch(node)
    _find_replacements(node)
    for gpu in node.gpus:
        module = gpu.selection.module
        if not module:
            node.problems.append(
                f"{_label(gpu)}: evoformer has no module for it. {gpu.selection.cure}"
            )
        if _torch_covers(node, gpu) and module:
            start = time.perf_counter()
            faults = _exercise(gpu, announce)
            gpu.seconds, gpu.ok = time.perf_counter() - start, not faults
            node.problems += [f"{_label(gpu)}: {fault}" for fault in faults]
    return node


def without_python(problem: str) -> NodeReport:
    """For a node on which the Python that was to be checked cannot run the doctor."""
    node = _with_gpus()
    node.problems.insert(0, problem)
    return node


def installed_torch() -> torch_builds.TorchBuild:
    """Raises whatever importing torch raises."""
    import torch

    # torch.cuda.get_arch_list() is empty in the very case of interest, where CUDA cannot start.
    targets = torch._C._cuda_getArchFlags() if torch.version.cuda else None
    return torch_builds.parse_build(str(torch.__version__), torch.version.cuda, targets or "")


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


def _find_torch(node: NodeReport) -> None:
    try:
        node.torch = installed_torch()
    except Exception as error:  # a broken install can raise anything
        cure = _torch_cure(node, node.driver) if node.driver and node.gpus else "Install torch."
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            cure = f"To check a model's environment, name it with --python. Otherwise: {cure}"
        node.problems.append(f"torch cannot be imported ({_summary(error)}). {cure}")


def _find_replacements(node: NodeReport) -> None:
    replacement = status.examine()
    node.replaces = replacement.libraries
    if replacement.problem:
        node.problems.append(replacement.problem)


def _torch_covers(node: NodeReport, gpu: GpuReport) -> bool:
    if not node.torch or not node.driver:
        return False
    reason = node.torch.why_not_on(gpu.selection.capability, node.driver)
    if reason:
        cure = _torch_cure(node, node.driver)
        node.problems.append(f"{_label(gpu)}: torch {node.torch.version} {reason}. {cure}")
    return not reason


def _torch_cure(node: NodeReport, driver: Version) -> str:
    capabilities = [gpu.selection.capability for gpu in node.gpus]
    return torch_builds.recommend(capabilities, driver, platform.machine())


def _exercise(gpu: GpuReport, announce: Callable[[str], None]) -> list[str]:
    """Fills in the GPU's checks, and returns its faults."""
    from evoformer.doctor import checks

    try:
        checks.run_torch_kernel(gpu.index)
    except Exception as error:
        return [
            f"torch cannot run its own kernels on it ({_summary(error)}). Check with nvidia-smi "
            "that the GPU is healthy and has free memory, then reinstall torch."
        ]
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
        for op in ops():
            for dtype in checks.LIMITS:
                # The driver takes seconds to compile each unit of PTX.
                if check := checks.check_dtype(gpu.index, op, dtype, is_brief=is_ptx):
                    gpu.checks.append(check)
    except NotAFileError:
        raise
    except EvoformerError as error:
        faults.append(str(error))
    except Exception as error:  # torch is the one to report a kernel's fault, and it is sticky
        faults.append(
            f"{_module(device).target} failed to run ({_summary(error)}). {_SUSPECT_THE_GPU}"
        )
    gpu.selection, target = device.selection, _module(device).target
    if wrong := [f"{c.dtype} {c.op} ({c.where})" for c in gpu.checks if not c.ok]:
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

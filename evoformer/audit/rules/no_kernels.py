"""Findings about a package with no kernel: it is for the CPU, is broken, or compiles as it runs."""

from collections.abc import Iterator

from evoformer.archs.drivers import driver_mismatch, first_driver
from evoformer.archs.gpus import Version
from evoformer.audit import by_design
from evoformer.audit.inventory import Inventory, RuntimeCompiler
from evoformer.audit.packages import PackageCoverage
from evoformer.audit.policy import Demand, Finding, Severity, listed

_RULE = "run-time-compiler"
_TRITONS_COMPILER = "/triton/backends/nvidia/bin/ptxas"
# The oldest GPU that each major version of CUDA compiles for, and its last minor version.
_OLDEST_GPU = {10: Version(3, 0), 11: Version(3, 5), 12: Version(5, 0), 13: Version(7, 5)}
_LAST_MINOR = {10: 2, 11: 8, 12: 9}


def check_without_kernels(
    package: PackageCoverage, inventory: Inventory, has_any_code: bool, demand: Demand
) -> Iterator[Finding]:
    """`has_any_code` is whether any other package has some, or compiles some."""
    if not demand.required:
        return
    users = [user for user in inventory.compiler_users if user.package == package.path]
    paths = [*(file.binary.path for file in package.files), *(user.path for user in users)]
    if paths and all(map(by_design.is_nvidias, paths)):
        yield from _hidden_kernels(package, demand)
    elif users:
        for user in {(user.name, user.major): user for user in reversed(users)}.values():
            version = user.version or _version_beside(user, inventory)
            yield from _run_time_compiler(package, user, version, demand)
    elif tritons := [
        compiler
        for compiler in inventory.compilers
        if compiler.package == package.path and compiler.path.endswith(_TRITONS_COMPILER)
    ]:
        yield from _run_time_compiler(package, tritons[0], tritons[0].version, demand)
    else:
        yield from _no_device_code(package, has_any_code or demand.allows_cpu_only, demand)


def _hidden_kernels(package: PackageCoverage, demand: Demand) -> Iterator[Finding]:
    """cuFFT keeps its kernels in plain data, but its empty slices tell which CUDA built it."""
    message = "NVIDIA keeps its kernels in a form that is not read here."
    yield Finding(Severity.NOTE, "by-design", package.path, message)
    images = [image for file in package.files for image in file.binary.images]
    major = min((image.compiler.major for image in images if image.compiler), default=None)
    for gpu in demand.required:
        if major and (obstacle := _obstacle(gpu, major, demand.driver)):
            message = f"it was built with CUDA {major}. {obstacle}"
            yield Finding(Severity.ERROR, "no-code", package.path, message, (gpu,))


def _no_device_code(
    package: PackageCoverage, is_lenient: bool, demand: Demand
) -> Iterator[Finding]:
    if package.files:
        message = (
            "nvcc compiled it, but no kernel was found in it. Check that no test of __CUDA_ARCH__ "
            "has compiled its kernels out."
        )
    else:
        message = "no device code was found in it. If it is to use a GPU, install a CUDA build."
    message += " (Code that a library hides in its data and loads itself is not seen.)"
    if not is_lenient:
        yield Finding(Severity.ERROR, "no-device-code", package.path, message, demand.required)
    elif package.files:
        yield Finding(Severity.WARNING, "no-device-code", package.path, message, demand.required)
    else:
        severity = Severity.NOTE if demand.allows_cpu_only else Severity.WARNING
        yield Finding(severity, "no-device-code", package.path, message)


def _version_beside(user: RuntimeCompiler, inventory: Inventory) -> Version | None:
    """That of the compiler under the same PATH, unless there are several that it could load."""
    root = inventory.found_under.get(user.package)
    versions = {
        compiler.version
        for compiler in inventory.compilers
        if compiler.name == user.name
        and user.major in (None, compiler.major)
        and inventory.found_under.get(compiler.package) == root
    }
    return versions.pop() if len(versions) == 1 else None


def _run_time_compiler(
    package: PackageCoverage, user: RuntimeCompiler, version: Version | None, demand: Demand
) -> Iterator[Finding]:
    major = version.major if version else user.major
    name = f"{user.name} {version or major or ''}".rstrip()
    verb = "links" if user.name == "NVRTC" else "is"
    start = f"it has no kernels, but {package.inside(user.path)} {verb} {name}, a run-time compiler"

    def finding(severity: Severity, rule: str, rest: str, *gpus: Version) -> Finding:
        return Finding(severity, rule, package.path, f"{start}. {rest}", gpus)

    reached, too_new, unsure = [], [], []
    for gpu in demand.required:
        first = first_driver(gpu) or Version(0, 0)
        if obstacle := _obstacle(gpu, major, demand.driver):
            yield finding(Severity.ERROR, "no-code", obstacle, gpu)
        elif major not in _OLDEST_GPU:
            unsure.append(gpu)
        elif first <= (version or Version(major, 0)):
            reached.append(gpu)
        elif version or first > Version(major, _LAST_MINOR.get(major, first.minor)):
            too_new.append(gpu)
        else:
            unsure.append(gpu)
    if too_new:
        rest = (
            f"That is older than {listed(too_new)}, which it can serve only with PTX for an older "
            "GPU. Install a build for a newer CUDA."
        )
        yield finding(Severity.WARNING, "ptx-only", rest, *too_new)
    if reached and version and demand.driver and demand.driver < version:
        rest = (
            f"A driver for CUDA {demand.driver} can load its machine code, but not its PTX. If the "
            f"package asks for PTX, update the driver, or install {user.name} {demand.driver}."
        )
        yield finding(Severity.WARNING, _RULE, rest)
    sentences = [f"That compiles for {listed(reached)}."] if reached else []
    if unsure:
        sentences.append(f"Whether it reaches {listed(unsure)} depends on the version it loads.")
    if sentences:
        yield finding(Severity.NOTE, _RULE, " ".join(sentences), *sorted(reached + unsure))


def _obstacle(gpu: Version, major: int | None, driver: Version | None) -> str | None:
    """Why nothing that a compiler of this major version writes can run on the GPU."""
    if mismatch := driver_mismatch(gpu, driver):
        return f"Nothing can be loaded: {mismatch.cause}. {mismatch.cure}"
    if not major:
        return None
    oldest = max((_OLDEST_GPU[cuda] for cuda in _OLDEST_GPU if cuda <= major), default=gpu)
    if gpu < oldest:
        return (
            f"That starts at {oldest}, so it cannot serve {gpu}. Install a build for an older CUDA."
        )
    if driver and driver.major < major:
        return (
            f"A driver for CUDA {driver} cannot load what that writes for {gpu}. Update the "
            f"driver, or install a build for CUDA {driver.major}."
        )
    return None

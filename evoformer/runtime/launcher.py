"""Opens libevoformer.so, and turns its statuses into exceptions."""

import ctypes
import itertools
from pathlib import Path

from evoformer.archs.families import Family
from evoformer.archs.gpus import Version
from evoformer.errors import DriverError, InstallationError
from evoformer.runtime import abi
from evoformer.runtime.manifest import Manifest, verify_launcher

_REINSTALL = "Reinstall evoformer."
_DOCTOR = "Run `evoformer doctor` on this node."
_INSTALL_DRIVER = (
    "Run on a node with an NVIDIA GPU and a driver for CUDA 12 or later. In a container, pass the "
    "driver in with `docker run --gpus all` or `apptainer run --nv`."
)
_EARLIER_FAULT = (
    "An earlier kernel, which need not be evoformer's, has faulted. Run again with "
    "CUDA_LAUNCH_BLOCKING=1 to find it."
)
_BLAS_FAULT = (
    "Check that the GPU has memory to spare, and that a plain matrix product runs on it. If an "
    "earlier kernel has faulted, CUDA_LAUNCH_BLOCKING=1 finds it."
)

# The CUresults with which the driver turns down an image. Its bytes have passed their hash by
# then, so reinstalling would not help, but another module may load.
_REFUSALS = (200, 209, 218, 221, 222, 223, 300)

# By CUresult.
_CURES = {
    2: "Free some GPU memory, for instance with torch.cuda.empty_cache().",
    3: "CUDA cannot be used after a fork from a process that has used it. Start workers with the "
    "'spawn' method.",
    34: "The libcuda.so.1 found is the toolkit's stub. Take its `stubs` directory out of "
    "LD_LIBRARY_PATH.",
    46: "The GPU is busy or in exclusive mode. Check nvidia-smi, or choose another GPU.",
    100: "Check that this job was given a GPU, and that CUDA_VISIBLE_DEVICES does not hide it.",
    101: "Check the device index against CUDA_VISIBLE_DEVICES.",
    **dict.fromkeys(_REFUSALS, "Rebuild evoformer with this GPU in EVOFORMER_ARCHS."),
    221: "The driver's PTX compiler, libnvidia-ptxjitcompiler.so.1, is missing. Install it, or "
    "rebuild evoformer with this GPU in EVOFORMER_ARCHS.",
    222: "Update the NVIDIA driver, or rebuild evoformer with this GPU in EVOFORMER_ARCHS.",
    400: "The thread's CUDA context may be another library's own, as after `import "
    "pycuda.autoinit`. Call evoformer in the GPU's primary context or a green one.",
    **dict.fromkeys((700, 710, 714, 715, 716, 717, 718, 719), _EARLIER_FAULT),
    **dict.fromkeys(
        (803, 804),
        "libcuda.so.1 does not match the kernel's NVIDIA module. Reboot after a driver update, and "
        "take any CUDA `compat` directory out of LD_LIBRARY_PATH.",
    ),
}


class RefusedImageError(DriverError, InstallationError):
    """The driver will not load a unit on this GPU. Either may be at fault, so it is both."""

    def __init__(self, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.reason = reason  # in the driver's words


def failure(status: int, error: abi.Error, attempt: str) -> Exception:
    """The exception for a call that failed; `attempt` completes "evoformer cannot ..."."""
    reason = error.message.decode(errors="replace").rstrip(".")
    cause = f"evoformer cannot {attempt}: {reason}."
    if error.driver_code in _REFUSALS:
        return RefusedImageError(f"{cause} {_CURES[error.driver_code]}", reason)
    if status == abi.Status.BAD_PROBLEM:
        return ValueError(cause)
    if status == abi.Status.BLAS_ERROR:
        return DriverError(f"{cause} {_BLAS_FAULT}")
    if status == abi.Status.NO_DRIVER:
        return DriverError(f"{cause} {_INSTALL_DRIVER}")
    if status == abi.Status.BAD_MODULE and error.driver_code not in _CURES:
        return InstallationError(f"{cause} {_REINSTALL}")
    return DriverError(f"{cause} {_CURES.get(error.driver_code, _DOCTOR)}")


class Launcher:
    """The library that a manifest names. Opening it makes no CUDA call."""

    def __init__(self, manifest: Manifest) -> None:
        path = verify_launcher(manifest)
        self._library = _open(path)
        self._library.evo_abi_hash.restype = ctypes.c_char_p
        abi_hash = self._library.evo_abi_hash().decode()
        if abi_hash != manifest.abi_hash:
            raise InstallationError(
                f"{path} and the modules beside it come from different builds: its ABI hash is "
                f"{abi_hash}, and theirs is {manifest.abi_hash}. {_REINSTALL}"
            )
        self._path = path
        self._checked_steps: set[type[abi.StepProblem]] = set()
        self._compare("evo_abi_facts", abi.shared_facts())
        # Takes a packed abi.Call and a reference to an abi.Error. It has no argtypes, since
        # checking them would cost more than the call.
        self.run = self._library.evo_run

    def driver_version(self) -> Version:
        """The newest CUDA that the driver supports."""
        version = ctypes.c_int32()
        self.call("evo_driver_version", "use the NVIDIA driver", ctypes.byref(version))
        return Version(version.value // 1000, version.value % 1000 // 10)

    def device_count(self) -> int:
        count = ctypes.c_int32()
        self.call("evo_device_count", "count the GPUs", ctypes.byref(count))
        return count.value

    def describe_device(self, ordinal: int) -> tuple[str, Version]:
        """A GPU's name and compute capability."""
        device = abi.Device()
        self.call("evo_describe_device", f"use GPU {ordinal}", ordinal, ctypes.byref(device))
        return device.name.decode(errors="replace"), Version(device.major, device.minor)

    def make_plan(self, family: Family, problem: abi.StepProblem) -> abi.Plan:
        """Needs no driver."""
        if (kind := type(problem)) not in self._checked_steps:
            self._compare(f"evo_facts_{problem.step}", abi.step_facts(kind))
            self._checked_steps.add(kind)
        plan = abi.Plan()
        arguments = int(family.features), ctypes.byref(problem), ctypes.byref(plan)
        self.call(f"evo_plan_{problem.step}", "serve this call", *arguments)
        return plan

    def load_unit(self, ordinal: int, image: bytes, attempt: str) -> abi.Unit:
        unit = abi.Unit()
        # A bytes object always has the trailing NUL that PTX needs.
        self.call("evo_load_unit", attempt, ordinal, image, ctypes.byref(unit))
        return unit

    def bind_kernel(self, plan: abi.Plan, slot: int, unit: abi.Unit, attempt: str) -> None:
        self.call("evo_bind_kernel", attempt, ctypes.byref(plan), slot, ctypes.byref(unit))

    def bind_device(self, plan: abi.Plan, ordinal: int) -> None:
        self.call("evo_bind_device", f"use GPU {ordinal}", ctypes.byref(plan), ordinal)

    def attach_thread(self, ordinal: int) -> None:
        self.call("evo_attach_thread", f"use GPU {ordinal}", ordinal)

    def address(self, function: str) -> int:
        return ctypes.cast(self._library[function], ctypes.c_void_p).value or 0

    def call(self, function: str, attempt: str, *arguments: object) -> None:
        error = abi.Error()
        if status := getattr(self._library, function)(*arguments, ctypes.byref(error)):
            raise failure(status, error, attempt)

    def _compare(self, function: str, ours: dict[str, int]) -> None:
        """Refuses a library whose idea of the ABI is not ours, as in a stale editable install."""
        if difference := _first_difference(self._library, function, ours):
            raise InstallationError(
                f"{self._path} was built for another version of evoformer's Python code: "
                f"{difference}. Reinstall evoformer, or in a source tree run `pip install -e .` "
                "again."
            )


def _first_difference(library: ctypes.CDLL, function: str, ours: dict[str, int]) -> str | None:
    if not hasattr(library, function):
        return f"it has no {function}"
    list_facts = getattr(library, function)
    list_facts.restype = ctypes.POINTER(abi.Fact)
    listed = itertools.takewhile(lambda fact: fact.name, list_facts())
    theirs = {fact.name.decode(): fact.value for fact in listed}
    for name in sorted(theirs.keys() | ours.keys()):
        if theirs.get(name) != ours.get(name):
            return f"{name} is {theirs.get(name, 'absent')} in it, not {ours.get(name, 'absent')}"
    return None


def _open(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise InstallationError(
            f"Cannot load {path}: {error}. Install a wheel made for this CPU type and glibc, or "
            "build evoformer on this machine."
        ) from None

"""Each GPU's choice of module and its loaded units, made on first use and then kept."""

import ctypes
import os
import threading
from pathlib import Path

from evoformer.errors import UnsupportedDeviceError
from evoformer.runtime import abi
from evoformer.runtime.launcher import Launcher, failure
from evoformer.runtime.manifest import Manifest, Module, load_manifest, native_dir, read_unit
from evoformer.runtime.selector import select

_STAGING_UNIT = "staging"

_pack_call = abi.CALL.pack


class _ThreadError(threading.local):
    """Where the launcher describes a thread's failure. Kept, so that no call makes one."""

    def __init__(self) -> None:
        self.error = abi.Error()
        self.reference = ctypes.byref(self.error)


_thread = _ThreadError()


class Pass:
    """A forward or backward pass of one problem on one GPU, ready to run any number of times."""

    __slots__ = ("_addresses", "_attempt", "_owned", "_run", "unit", "workspace_bytes")

    def __init__(
        self,
        launcher: Launcher,
        place: str,
        problem: abi.Problem,
        plan: abi.Plan,
        staging: abi.Unit,
        unit: abi.Unit,
    ) -> None:
        self.unit: str = plan.unit.decode()
        self.workspace_bytes: int = plan.workspace_bytes
        self._run = launcher.run
        self._attempt = f"run {self.unit} on {place}"
        self._owned = problem, staging, unit
        self._addresses = tuple(map(ctypes.addressof, self._owned))

    def run(
        self,
        stream: int,
        workspace: int,
        q: int,
        k: int,
        v: int,
        mask: int,
        bias: int,
        out: int,
        statistics: int,
        dout: int = 0,
        dq: int = 0,
        dk: int = 0,
        dv: int = 0,
        dbias: int = 0,
        dmask: int = 0,
    ) -> None:
        """Queues the pass on `stream`. The arguments are addresses, and 0 is an absent one."""
        problem, staging, unit = self._addresses
        call = _pack_call(
            problem, staging, unit, stream, workspace, q, k, v, mask, bias, out, statistics,
            dout, dq, dk, dv, dbias, dmask,
        )  # fmt: skip
        if status := self._run(call, _thread.reference):
            raise failure(status, _thread.error, self._attempt)


class Device:
    """A GPU. One that no module covers can be described, and raises when it is given work."""

    def __init__(self, manifest: Manifest, launcher: Launcher, ordinal: int) -> None:
        self.ordinal = ordinal
        self.driver = launcher.driver_version()
        self.name, self.capability = launcher.describe_device(ordinal)
        forced = os.environ.get("EVOFORMER_TARGET")
        self.selection = select(manifest, self.capability, self.driver, forced)
        self._manifest = manifest
        self._launcher = launcher
        self._units: dict[str, abi.Unit] = {}
        self._loading = threading.Lock()

    def __str__(self) -> str:
        return f"GPU {self.ordinal} ({self.name})"

    def prepare(self, problem: abi.Problem) -> Pass:
        module = self.selection.module
        if module is None:
            raise UnsupportedDeviceError(f"{self}: {self.selection.explain()}")
        family = abi.Family[module.family.upper()]
        # A copy, so that the caller may reuse its own for another pass.
        problem = abi.Problem.from_buffer_copy(problem)
        plan = self._launcher.make_plan(family, problem)
        staging = self._unit(module, family, _STAGING_UNIT)
        unit = self._unit(module, family, plan.unit.decode())
        return Pass(self._launcher, str(self), problem, plan, staging, unit)

    def _unit(self, module: Module, family: abi.Family, name: str) -> abi.Unit:
        with self._loading:
            if name not in self._units:
                image = read_unit(self._manifest, module, name)
                self._units[name] = self._launcher.load_unit(
                    self.ordinal, family, module.target, name, image
                )
            return self._units[name]


_lock = threading.Lock()
_installs: dict[Path, tuple[Manifest, Launcher]] = {}
_devices: dict[int, Device] = {}


def device(ordinal: int) -> Device:
    """The GPU that the driver, and so torch, numbers `ordinal`."""
    if found := _devices.get(ordinal):
        return found
    with _lock:
        if ordinal not in _devices:
            _devices[ordinal] = Device(*_install(), ordinal)
        return _devices[ordinal]


def device_count() -> int:
    with _lock:
        _, launcher = _install()
    return launcher.device_count()


def _install() -> tuple[Manifest, Launcher]:
    directory = native_dir()
    if directory not in _installs:
        manifest = load_manifest(directory)
        _installs[directory] = manifest, Launcher(manifest)
    return _installs[directory]


def _reset() -> None:
    """For tests: the next call reads the environment and the manifest again."""
    with _lock:
        _installs.clear()
        _devices.clear()

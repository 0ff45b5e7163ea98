"""Each GPU's choice of module and its loaded units, made on first use and then kept."""

import ctypes
import os
import threading
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from evoformer.errors import UnsupportedDeviceError
from evoformer.runtime import abi
from evoformer.runtime.launcher import Launcher, RefusedImageError, failure
from evoformer.runtime.manifest import Manifest, Module, load_manifest, native_dir, read_unit
from evoformer.runtime.selector import select

_STAGING_UNIT = "staging"

_Result = TypeVar("_Result")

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
        self._select = partial(
            select, manifest, self.capability, self.driver, forced, is_visible=True
        )
        self.selection = self._select()
        self._refused: dict[str, str] = {}
        self._has_passes = False
        self._manifest = manifest
        self._launcher = launcher
        self._units: dict[tuple[str, str], abi.Unit] = {}  # by target and name
        self._loading = threading.Lock()

    def __str__(self) -> str:
        return f"GPU {self.ordinal} ({self.name})"

    def prepare(self, problem: abi.Problem) -> Pass:
        # A copy, so that the caller may reuse its own for another pass.
        problem = abi.Problem.from_buffer_copy(problem)

        def make_pass(module: Module) -> Pass:
            plan = self._launcher.make_plan(_family(module), problem)
            staging = self._unit(module, _STAGING_UNIT)
            unit = self._unit(module, plan.unit.decode())
            self._has_passes = True
            return Pass(self._launcher, str(self), problem, plan, staging, unit)

        return self._with_accepted_module(make_pass)

    def try_loading(self) -> None:
        """Loads one small unit, so that `selection` names a module that the driver accepts."""
        self._with_accepted_module(lambda module: self._unit(module, _STAGING_UNIT))

    def _with_accepted_module(self, use: Callable[[Module], _Result]) -> _Result:
        """Tries the modules that fit, best first. A search that finds none is not remembered."""
        with self._loading:
            selection, refused = self.selection, dict(self._refused)
            if selection.module is None:
                raise UnsupportedDeviceError(f"{self}: {selection.explain()}")
            module = first = selection.module
            while True:
                try:
                    result = use(module)
                    break
                except RefusedImageError as refusal:
                    refused[module.target] = refusal.reason
                    selection = self._select(refused)
                    module = self._next_module(selection.module, refusal, list(refused))
            self.selection, self._refused = selection, refused
        if module is not first:
            warnings.warn(
                f"evoformer: the driver refused {first.target} on {self}, which runs "
                f"{module.target} instead ({refused[first.target]}). To avoid this, rebuild "
                f"evoformer with {self.capability} in EVOFORMER_ARCHS.",
                RuntimeWarning,
                stacklevel=1,
            )
        return result

    def _next_module(
        self, spare: Module | None, refusal: RefusedImageError, refused: list[str]
    ) -> Module:
        if spare is None:
            raise RefusedImageError(
                f"{refusal} The driver refused every module on offer: {', '.join(refused)}."
            ) from None
        if self._has_passes:
            # Passes are cached, and a backward pass must match the module of its forward pass.
            raise RefusedImageError(
                f"{refusal} This process already runs that module. Until then, start it with "
                f"EVOFORMER_TARGET={spare.target}."
            ) from None
        return spare

    def _unit(self, module: Module, name: str) -> abi.Unit:
        key = module.target, name
        if key not in self._units:
            image = read_unit(self._manifest, module, name)
            self._units[key] = self._launcher.load_unit(self.ordinal, _family(module), *key, image)
        return self._units[key]


def _family(module: Module) -> abi.Family:
    return abi.Family[module.family.upper()]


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

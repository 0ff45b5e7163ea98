"""Each GPU's choice of module and its loaded units, made on first use and then kept."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TypeVar

from evoformer.archs.families import FAMILIES, Family
from evoformer.errors import UnsupportedDeviceError
from evoformer.runtime import abi
from evoformer.runtime.launcher import Launcher, RefusedImageError
from evoformer.runtime.manifest import Manifest, Module, load_manifest, native_dir, read_unit
from evoformer.runtime.selector import select
from evoformer.runtime.steps import Operands, Plan, Steps

_Result = TypeVar("_Result")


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
        self._has_plans = False
        self._manifest = manifest
        self._launcher = launcher
        self._units: dict[tuple[str, str], abi.Unit] = {}  # by target and name
        self._loading = threading.Lock()

    def __str__(self) -> str:
        return f"GPU {self.ordinal} ({self.name})"

    def family(self) -> Family:
        """What to record for: that of a module which the driver accepts."""
        if not self._units:
            self.try_loading()
        assert self.selection.module is not None
        return FAMILIES[self.selection.module.family]

    def workspace_bytes(self, problem: abi.StepProblem) -> int:
        size: int = self._launcher.make_plan(self.family(), problem).workspace_bytes
        return size

    def prepare(self, problem: abi.StepProblem) -> Plan:
        """Plans a step, and loads the units that it needs."""

        def make_plan(module: Module) -> Plan:
            plan = self._launcher.make_plan(FAMILIES[module.family], problem)
            used = [(slot, k.unit.decode()) for slot, k in enumerate(plan.kernels) if k.name]
            for slot, name in used:
                unit = self._unit(module, name)
                self._launcher.bind_kernel(plan, slot, unit, self._loading_of(module, name))
            if not used:
                self._launcher.bind_device(plan, self.ordinal)
            self._has_plans = True
            return Plan(self._launcher, str(self), problem, plan)

        return self._with_accepted_module(make_plan)

    def link(self, steps: Iterable[tuple[abi.StepProblem, Operands]], addresses: int) -> Steps:
        """Prepares steps to run in one call, which gives so many addresses."""
        plans: dict[tuple[str, bytes], Plan] = {}
        linked = []
        for problem, operands in steps:
            if (key := (problem.step, bytes(problem))) not in plans:
                plans[key] = self.prepare(problem)
            linked.append((plans[key], operands))
        return Steps(linked, addresses)

    def attach_thread(self) -> None:
        """Gives this thread a context if it has none, as CUDA's runtime does."""
        self._launcher.attach_thread(self.ordinal)

    def try_loading(self) -> None:
        """Loads one small unit, so that `selection` names a module that the driver accepts."""

        def load_smallest(module: Module) -> None:
            units = module.units
            self._unit(module, min(units, key=lambda name: len(units[name].kernels), default=""))

        self._with_accepted_module(load_smallest)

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
        if self._has_plans:
            # Programs are cached, and a backward pass must match the module of its forward pass.
            raise RefusedImageError(
                f"{refusal} This process already runs that module. Until then, start it with "
                f"EVOFORMER_TARGET={spare.target}."
            ) from None
        return spare

    def _unit(self, module: Module, name: str) -> abi.Unit:
        key = module.target, name
        if key not in self._units:
            image = read_unit(self._manifest, module, name)
            attempt = self._loading_of(module, name)
            self._units[key] = self._launcher.load_unit(self.ordinal, image, attempt)
        return self._units[key]

    def _loading_of(self, module: Module, unit: str) -> str:
        return f"load {unit} of {module.target} on GPU {self.ordinal}"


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


def in_use() -> list[tuple[str, str]]:
    """The name and the module of each GPU that has run a pass."""
    used = [gpu for gpu in _devices.values() if gpu._has_plans]
    return [(gpu.name, gpu.selection.module.target) for gpu in used if gpu.selection.module]


def launcher() -> Launcher:
    with _lock:
        return _install()[1]


def device_count() -> int:
    return launcher().device_count()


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

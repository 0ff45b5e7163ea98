"""A node with GPUs that do not exist: an install of the real launcher, and a stand-in driver."""

import contextlib
import functools
import hashlib
import itertools
import os
from unittest import mock

from evoformer._ops import registry
from evoformer.archs.families import family_of
from evoformer.archs.gpus import Version
from evoformer.archs.targets import Target
from evoformer.build import options
from evoformer.build.sources import Sources
from evoformer.runtime import devices, manifest
from tests.standin import driver
from tests.standin.compiler import CSRC, compile_cached, including

ABI_HASH = "stand-in"
TARGETS = ("sm_60", "sm_70", "sm_75", "sm_80", "sm_90a", "compute_70", "compute_80")

_serial = itertools.count()


@functools.cache
def launcher_library():
    flags = [*options.LAUNCHER_OPTIONS, f"-I{CSRC}", f'-DEVO_ABI_HASH="{ABI_HASH}"']
    sources = [CSRC / name for name in Sources(CSRC).host_files]
    objects = [compile_cached(f"{s.stem}.o", including(s), [*flags, "-c"]) for s in sources]
    return compile_cached(
        manifest.LAUNCHER_NAME, "", flags, [*objects, *options.LAUNCHER_LIBRARIES]
    )


def install(directory, targets, launcher):
    """Writes a native directory whose units are images for the stand-in driver."""
    (directory / manifest.LAUNCHER_NAME).write_bytes(launcher)
    modules = []
    for target in targets:
        family = family_of(Target.from_name(target)).name
        units = {}
        for unit in registry.UNITS[family]:
            image = driver.image(target, family, unit.name, unit.kernels)
            units[unit.name] = _write_unit(directory, target, unit.name, image, unit.kernels)
        modules.append(manifest.Module(target, family, Version(12, 9), units))
    launcher_hash = manifest.hash_launcher(launcher)
    manifest.write_manifest(
        manifest.Manifest(directory, ABI_HASH, "stand-in", launcher_hash, tuple(modules))
    )


def _write_unit(directory, target, name, image, kernels):
    file = f"{target}-{name}"
    (directory / file).write_bytes(image)
    listed = dict.fromkeys(kernels, manifest.Kernel(0, 0, 0))
    return manifest.Unit(file, hashlib.sha256(image).hexdigest(), listed)


class Machine:
    """`gpus` is None where there is no driver at all. `without` names functions that it lacks.

    The launcher and the driver are copies in which libcuda.so.1 has another name, equally long.
    So each machine starts afresh, and many can share a process with each other and a real driver.
    """

    def __init__(self, directory, gpus, targets=TARGETS, version=12090, without=()):
        self.directory = directory
        self.driver_name = f"cuda{next(_serial):05}.so"
        assert len(self.driver_name) == len(driver.SONAME)
        install(directory, targets, self._renamed(launcher_library()))
        self.driver = driver.Driver(gpus, version)
        if gpus is not None:
            path = directory / self.driver_name
            path.write_bytes(self._renamed(driver.forwarding_library(without)))
            self.driver.attach(path)

    def replace_unit(self, target, name, image):
        """Swaps in another image, with a manifest that vouches for it."""
        contents = manifest.load_manifest(self.directory)
        (module,) = (module for module in contents.modules if module.target == target)
        kernels = module.units[name].kernels
        module.units[name] = _write_unit(self.directory, target, name, image, kernels)
        manifest.write_manifest(contents)

    def refuse(self, target, *names):
        """Makes the driver refuse the named units of a module, or else all of them."""
        family = family_of(Target.from_name(target)).name
        for name in names or [unit.name for unit in registry.UNITS[family]]:
            self.replace_unit(target, name, driver.image("sm_10", family, name, []))

    def _renamed(self, library):
        image = library.read_bytes()
        assert driver.SONAME.encode() in image
        return image.replace(driver.SONAME.encode(), self.driver_name.encode())

    @contextlib.contextmanager
    def active(self):
        """Makes this the machine that evoformer.runtime.devices sees."""
        with mock.patch.dict(os.environ, _EVOFORMER_NATIVE_DIR=str(self.directory)):
            os.environ.pop("EVOFORMER_TARGET", None)
            devices._reset()
            try:
                yield self
            finally:
                devices._reset()
                self.driver.raise_crash()

"""For each family that the emulator runs, a machine whose driver runs its kernels."""

import functools
import tempfile
import threading
from pathlib import Path

from evoformer._ops.registry import UNITS
from evoformer.archs import families
from evoformer.archs.gpus import GPUS
from evoformer.archs.targets import Target
from tests.standin.driver import Gpu
from tests.standin.kernels import unit_library
from tests.standin.machine import TARGETS, Machine

FAMILIES = tuple(
    name for name, family in families.FAMILIES.items() if not family.has(families.Feature.WGMMA)
)

POISON = 0xFF  # a NaN in every float type

# Its `enter_step` gives the (begin, end, writable) of all that this thread's kernel may touch.
running = threading.local()


@functools.cache
def machine_of(family):
    """Has the GPU of that family with the least shared memory."""
    served = [gpu for gpu in GPUS if families.family_of(Target(False, gpu)).name == family]
    gpu = min(served, key=lambda gpu: GPUS[gpu].shared_kib)
    targets = dict.fromkeys([*TARGETS, str(Target(False, served[0]))])
    directory = tempfile.TemporaryDirectory(prefix="evoformer-emulated-")
    # With one SM, even small problems give a block several rows, as real ones do.
    smallest = Gpu(GPUS[gpu].examples, gpu, GPUS[gpu].shared_kib << 10, multiprocessors=1)
    machine = Machine(Path(directory.name), [smallest], targets)
    machine.owned_directory = directory
    machine.driver.execute = _execute
    return machine


def _execute(launch, argument):
    module = launch.function.module
    shape = launch.blocks, launch.threads, launch.shared_bytes
    (unit,) = (unit for unit in UNITS[module.family] if unit.name == module.unit)
    unit_library(unit).launch(launch.function.name, *shape, argument, running.enter_step())

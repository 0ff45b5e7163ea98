"""What code a GPU gets from a fatbin, from a file and from a package."""

import enum
import functools
from collections.abc import Collection
from typing import NamedTuple

from evoformer.archs.drivers import driver_mismatch
from evoformer.archs.gpus import Version
from evoformer.archs.targets import Target
from evoformer.audit.inventory import Binary, Fatbin, OwnModules
from evoformer.runtime.selector import select

_SUFFIXES = {"": 0, "f": 1, "a": 2}  # the more specific wins

_Labels = tuple[tuple[Target, Version | None, bool], ...]  # target, compiler, is intermediate
_Choice = tuple[int, ...]  # the places in a fatbin of the images that a GPU would load


class Code(enum.Enum):
    MACHINE = "machine code"
    PTX = "PTX"
    PARTIAL = "partial"
    NONE = "none"
    UNKNOWN = "unknown"


BEST_FIRST = (Code.MACHINE, Code.PTX, Code.PARTIAL, Code.UNKNOWN, Code.NONE)


class Coverage(NamedTuple):
    code: Code
    driver: Version | None = None  # what the PTX needs, where any is used
    has_empty_slice: bool = False  # the GPU would load a slice with no kernels in it

    @property
    def has_code(self) -> bool:
        return self.code not in (Code.NONE, Code.UNKNOWN)


def parts_of(
    binary: Binary, gpus: tuple[Version, ...], driver: Version | None
) -> dict[Version, set[Coverage]]:
    """What each GPU gets from the file's fatbins. Empty if it has no kernels for any GPU."""
    if binary.own:
        parts = {gpu: {_of_own_modules(binary.own, gpu, driver)} for gpu in gpus}
    else:
        rows = {
            _of_fatbin(fatbin, binary.unregistered, gpus, driver)
            for fatbin in binary.fatbins
            if any(image.kernels or image.fault for image in fatbin)
        }
        if binary.faults:
            rows.add((Coverage(Code.UNKNOWN),) * len(gpus))
        parts = {gpu: {row[index] for row in rows} for index, gpu in enumerate(gpus) if rows}
    return parts | {gpu: {Coverage(Code.NONE)} for gpu in parts if driver_mismatch(gpu, driver)}


def loaded_by(fatbin: Fatbin, gpus: tuple[Version, ...], driver: Version | None) -> list[Fatbin]:
    """For each GPU, the images that its driver would take."""
    return [[fatbin[i] for i in choice] for choice in _choices(_labels(fatbin), gpus, driver)]


def combine(parts: Collection[Coverage]) -> Coverage:
    codes = {part.code for part in parts}
    if Code.UNKNOWN in codes:
        code = Code.UNKNOWN
    elif len(codes) == 1:
        (code,) = codes
    else:
        code = Code.PTX if codes == {Code.MACHINE, Code.PTX} else Code.PARTIAL
    driver = max((part.driver for part in parts if part.driver), default=None)
    return Coverage(code, driver, any(part.has_empty_slice for part in parts))


def _of_fatbin(
    fatbin: Fatbin, unregistered: frozenset[str], gpus: tuple[Version, ...], driver: Version | None
) -> tuple[Coverage, ...]:
    choices = _choices(_labels(fatbin), gpus, driver)
    found = {choice: _of_choice(fatbin, choice, unregistered, driver) for choice in set(choices)}
    return tuple(found[choice] for choice in choices)


def _labels(fatbin: Fatbin) -> _Labels:
    return tuple((image.target, image.compiler, image.is_intermediate) for image in fatbin)


@functools.lru_cache(maxsize=1024)  # a library's fatbins share a few lists of targets
def _choices(labels: _Labels, gpus: tuple[Version, ...], driver: Version | None) -> list[_Choice]:
    return [_choose(labels, gpu, driver) for gpu in gpus]


def _choose(labels: _Labels, gpu: Version, driver: Version | None) -> _Choice:
    """The driver takes the closest machine code, else the closest PTX, even if it is empty."""
    ranks = {
        index: (not is_intermediate, not target.is_ptx, target.capability, _SUFFIXES[target.suffix])
        for index, (target, compiler, is_intermediate) in enumerate(labels)
        if target.loads_on(gpu)
        and not (driver and compiler and driver < target.oldest_driver(compiler))
    }
    best = max(ranks.values(), default=None)
    return tuple(index for index, rank in ranks.items() if rank == best)


def _of_choice(
    fatbin: Fatbin, choice: _Choice, unregistered: frozenset[str], driver: Version | None
) -> Coverage:
    images = [fatbin[index] for index in choice]
    if not images:
        return Coverage(Code.NONE)
    if any(image.fault or (driver and not image.compiler) for image in images):
        return Coverage(Code.UNKNOWN)
    if not any(image.kernels for image in images):
        if any(image.kernels for image in fatbin):
            return Coverage(Code.NONE, has_empty_slice=True)
        return Coverage(Code.UNKNOWN)  # whether it should have kernels is in an undecoded slice
    if all(unregistered.issuperset(image.kernels) for image in images):
        return Coverage(Code.NONE)
    if images[0].target.is_ptx:
        return Coverage(Code.PTX, max(image.compiler for image in images if image.compiler))
    return Coverage(Code.MACHINE)


def _of_own_modules(own: OwnModules, gpu: Version, driver: Version | None) -> Coverage:
    """As at run time, a damaged module is an error, and the next best does not step in."""
    module = own.manifest and select(own.manifest, gpu, driver).module
    if not module or None in own.damage or module.target in own.damage:
        return Coverage(Code.NONE)
    is_ptx = Target.from_name(module.target).is_ptx
    return Coverage(Code.PTX, module.compiler) if is_ptx else Coverage(Code.MACHINE)

"""Finds the files of a package of which a node loads only one: each is for a CUDA, GPU or CPU."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

from evoformer.archs.gpus import Version
from evoformer.audit.coverage import BEST_FIRST, Coverage
from evoformer.audit.inventory import Binary

_VARIANT = r"(?:cuda|cu|sm|compute)[_-]?v?\d+(?:\.\d+)?[af]?(?:_nocublaslt)?"
_VARIANT_IN_NAME = re.compile(rf"(?<![a-z]){_VARIANT}(?![a-z\d])", re.IGNORECASE)
_CPU_IN_NAME = re.compile(r"x86[_-]64|aarch64|amd64|arm64|p(?:ower)?pc64le|-[0-9a-f]{8}(?=\.)")


def cpus_offered(binaries: Iterable[Binary]) -> dict[str, set[str]]:
    """For each host file of a package, the CPU types that it or a file of its name is for."""
    offered: dict[str, set[str]] = {}
    for group in _grouped((b for b in binaries if b.cpu), _without_cpu):
        cpus = {binary.cpu for binary in group if binary.cpu}
        offered |= {binary.path: cpus for binary in group}
    return offered


class Choice:
    """Among the files of one package."""

    def __init__(self, binaries: list[Binary], torch_cuda: Version | None) -> None:
        self._binaries, self._offered = binaries, cpus_offered(binaries)
        self._variants = [group for group in _grouped(binaries, _without_variant) if group[1:]]
        # bitsandbytes loads the library for torch's CUDA, whatever code that has.
        self._forced = torch_cuda and "libbitsandbytes_cuda{}{}.so".format(*torch_cuda)

    def passed_over(self, coverages: Mapping[str, Coverage], cpus: set[str]) -> set[str]:
        """The paths that do not count for one GPU, on nodes of these CPU types."""

        def rank(path: str) -> tuple[bool, int, bool]:
            code, _, has_empty_slice = coverages[path]
            return os.path.basename(path) != self._forced, BEST_FIRST.index(code), has_empty_slice

        paths = {
            binary.path
            for binary in self._binaries
            if binary.cpu and binary.cpu not in cpus and cpus & self._offered[binary.path]
        }
        for group in self._variants:
            ranked = sorted((b.path for b in reversed(group) if b.path in coverages), key=rank)
            paths.update(ranked[1:])
        return paths


def _grouped(binaries: Iterable[Binary], key: Callable[[Binary], object]) -> list[list[Binary]]:
    groups = defaultdict(list)
    for binary in binaries:
        groups[key(binary)].append(binary)
    return list(groups.values())


def _without_cpu(binary: Binary) -> str:
    return _CPU_IN_NAME.sub("", os.path.basename(binary.path))


def _without_variant(binary: Binary) -> object:
    """A folder further up, such as GROMACS-CUDA-12.4, is an install that people choose by hand."""
    folder, name = os.path.split(binary.path)
    above, parent = os.path.split(folder)
    if _VARIANT_IN_NAME.fullmatch(parent):
        folder = os.path.join(above, "*")
    return folder, _VARIANT_IN_NAME.sub("*", name), binary.cpu

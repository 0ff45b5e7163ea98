"""Groups an inventory into packages, and works out what each has for each GPU."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from evoformer.archs.gpus import Version
from evoformer.audit import alternatives, by_design, coverage, names
from evoformer.audit.coverage import Coverage
from evoformer.audit.inventory import Binary, Inventory
from evoformer.audit.policy import Demand

_T = TypeVar("_T")


@dataclass(frozen=True)
class FileCoverage:
    binary: Binary
    gpus: dict[Version, Coverage]  # empty where it has no kernels at all
    # The same, less the gaps that its maker intends. It omits a GPU that the file is not meant for.
    judged: dict[Version, Coverage]
    excuses: dict[Version, by_design.Excuse]
    passed_over: frozenset[Version] = frozenset()  # their nodes load an alternative to it


@dataclass(frozen=True)
class PackageCoverage:
    path: str
    files: list[FileCoverage]
    gpus: dict[Version, Coverage]
    judged: dict[Version, Coverage]

    def inside(self, path: str) -> str:
        """A distribution's files lie beside its name, and a wheel's or a folder's under it."""
        if path.startswith(f"{self.path}/"):
            return path.removeprefix(f"{self.path}/")
        folder = names.folder_of(self.path)
        return path.removeprefix(f"{folder}/") if folder else path


def cover(inventory: Inventory, gpus: tuple[Version, ...], demand: Demand) -> list[PackageCoverage]:
    """Each package that has device code, may have some, or compiles it at run time."""
    parts = [(b, coverage.parts_of(b, gpus, demand.driver)) for b in inventory.binaries]
    intentions = by_design.Intentions(parts)
    files = defaultdict(list)
    for binary, these in parts:
        excuses, judged = {}, {}
        for gpu, found in these.items():
            if excuse := intentions.excuse(binary, gpu, found):
                excuses[gpu] = excuse
            if rest := found - excuse.parts if excuse else found:
                judged[gpu] = coverage.combine(rest)
        whole = {gpu: coverage.combine(found) for gpu, found in these.items()}
        files[binary.package].append(FileCoverage(binary, whole, judged, excuses))
    for user in inventory.compiler_users:
        files.setdefault(user.package, [])
    packages = []
    for path, every in files.items():
        torches = {one.cuda for one in inventory.frameworks_beside(path) if one.name == "torch"}
        every = _pass_over(every, gpus, demand, torches.pop() if len(torches) == 1 else None)
        loaded = _merge(_without(file.gpus, file.passed_over) for file in every)
        held = _merge(file.gpus for file in every) | loaded
        packages.append(PackageCoverage(path, every, held, _merge(f.judged for f in every)))
    return packages


def _pass_over(
    files: list[FileCoverage], gpus: tuple[Version, ...], demand: Demand, torch_cuda: Version | None
) -> list[FileCoverage]:
    """A file is not judged for a GPU whose nodes load an alternative to it."""
    choice = alternatives.Choice([file.binary for file in files], torch_cuda)
    passed_over = {
        gpu: choice.passed_over(
            {file.binary.path: file.gpus[gpu] for file in files if file.gpus}, demand.cpus_of(gpu)
        )
        for gpu in gpus
    }
    kept = []
    for file in files:
        these = frozenset(gpu for gpu in gpus if file.binary.path in passed_over[gpu])
        judged, excuses = _without(file.judged, these), _without(file.excuses, these)
        kept.append(FileCoverage(file.binary, file.gpus, judged, excuses, these))
    return kept


def _without(row: dict[Version, _T], gpus: frozenset[Version]) -> dict[Version, _T]:
    return {gpu: value for gpu, value in row.items() if gpu not in gpus}


def _merge(rows: Iterable[dict[Version, Coverage]]) -> dict[Version, Coverage]:
    parts = defaultdict(set)
    for row in rows:
        for gpu, part in row.items():
            parts[gpu].add(part)
    return {gpu: coverage.combine(these) for gpu, these in parts.items()}

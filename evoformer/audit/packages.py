"""Groups an inventory into packages, and works out what each has for each GPU."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

from evoformer.archs.gpus import Version
from evoformer.audit import alternatives, by_design, coverage, names
from evoformer.audit.coverage import Code, Coverage
from evoformer.audit.inventory import Binary, Inventory, MergedBuilds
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
    merged: tuple[MergedBuilds, ...] = ()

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
        torch_cuda = torches.pop() if len(torches) == 1 else None
        merged = tuple(builds for builds in inventory.merged if builds.package == path)
        every = _pass_over(every, gpus, demand, torch_cuda, merged)
        unbuilt = [_without_a_build(builds, every, gpus) for builds in merged]
        loaded = _merge([*unbuilt, *(_without(file.gpus, file.passed_over) for file in every)])
        held = _merge(file.gpus for file in every) | loaded
        judged = _merge([*unbuilt, *(file.judged for file in every)])
        packages.append(PackageCoverage(path, every, held, judged, merged))
    return packages


def _without_a_build(
    builds: MergedBuilds, files: list[FileCoverage], gpus: tuple[Version, ...]
) -> dict[Version, Coverage]:
    with_kernels = {builds.folder_of(file.binary.path) for file in files if file.gpus} - {None}
    return {gpu: Coverage(Code.NONE) for gpu in gpus if builds.folder_for(gpu) not in with_kernels}


def _pass_over(
    files: list[FileCoverage],
    gpus: tuple[Version, ...],
    demand: Demand,
    torch_cuda: Version | None,
    merged: tuple[MergedBuilds, ...],
) -> list[FileCoverage]:
    """A file is not judged for a GPU whose nodes load an alternative to it."""
    choice = alternatives.Choice([file.binary for file in files], torch_cuda)
    paths = [file.binary.path for file in files]
    passed_over = {}
    for gpu in gpus:
        hidden = {path for builds in merged for path in paths if builds.hides(path, gpu)}
        rest = {f.binary.path: f.gpus[gpu] for f in files if f.gpus and f.binary.path not in hidden}
        passed_over[gpu] = hidden | choice.passed_over(rest, demand.cpus_of(gpu))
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

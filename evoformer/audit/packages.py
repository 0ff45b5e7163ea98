"""Groups an inventory into packages, and works out what each has for each GPU."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from evoformer.archs.gpus import Version
from evoformer.audit import by_design, coverage
from evoformer.audit.coverage import Coverage
from evoformer.audit.inventory import Binary, Inventory


@dataclass(frozen=True)
class FileCoverage:
    binary: Binary
    gpus: dict[Version, Coverage]  # empty where it has no kernels at all
    # The same, less the gaps that its maker intends. It omits a GPU that the file is not meant for.
    judged: dict[Version, Coverage]
    excuses: dict[Version, by_design.Excuse]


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
        return path.removeprefix(f"{os.path.dirname(self.path)}/")


def cover(
    inventory: Inventory, gpus: tuple[Version, ...], driver: Version | None
) -> list[PackageCoverage]:
    """Each package that has device code, may have some, or compiles it at run time."""
    parts = [(binary, coverage.parts_of(binary, gpus, driver)) for binary in inventory.binaries]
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
    return [
        PackageCoverage(path, these, _merge(f.gpus for f in these), _merge(f.judged for f in these))
        for path, these in files.items()
    ]


def _merge(rows: Iterable[dict[Version, Coverage]]) -> dict[Version, Coverage]:
    parts = defaultdict(set)
    for row in rows:
        for gpu, part in row.items():
            parts[gpu].add(part)
    return {gpu: coverage.combine(these) for gpu, these in parts.items()}

"""Findings about what keeps device code from being reached: the CPU type, and the framework."""

from collections import defaultdict
from collections.abc import Iterator

from evoformer.audit import alternatives, names
from evoformer.audit.inventory import Framework, Inventory
from evoformer.audit.packages import PackageCoverage
from evoformer.audit.policy import Demand, Finding, Severity, listed

_NAMES_SHOWN = 4
# A model's environment often has a later one of these only to prepare its input.
_CURES = {
    "torch": "Install a CUDA build of torch",
    "jaxlib": "Install JAX's CUDA plugin, as in `pip install 'jax[cuda12]'`",
    "tensorflow": "Install tensorflow in place of tensorflow-cpu",
}


def check_cpu(package: PackageCoverage, inventory: Inventory, demand: Demand) -> Iterator[Finding]:
    if not demand.cpus:
        return
    offered = alternatives.cpus_offered(file.binary for file in package.files)
    if not offered:  # its device code is loose or made at run time, so other programs load it
        root = inventory.found_under.get(package.path, package.path)
        known = inventory.cpus.get(package.path) or inventory.cpus.get(root)
        offered = {package.path: known} if known else {}
    if platform := names.platform_of(package.path):  # other nodes pull another of its platforms
        others = filter(None, map(names.platform_of, inventory.found_under))
        saved = {cpu for image, cpu in others if image == platform[0] and cpu != platform[1]}
        offered = {path: cpus | saved for path, cpus in offered.items()}
    gpus = defaultdict(list)
    for gpu in demand.required:
        for cpu in sorted(demand.cpus_of(gpu)):
            gpus[cpu].append(gpu)
    for cpu, these in gpus.items():
        if wrong := [path for path, cpus in offered.items() if cpu not in cpus]:
            what = "it is"
            if len(wrong) < len(offered):
                what = f"{listed(map(package.inside, wrong), _NAMES_SHOWN)} in it is"
            built = listed(sorted({one for path in wrong for one in offered[path]}))
            message = (
                f"{what} built for {built} CPUs, and the nodes with {listed(these)} are {cpu}. "
                f"Install a build for {cpu}."
            )
            yield Finding(Severity.ERROR, "wrong-cpu", package.path, message, tuple(these))


def cpu_only_frameworks(inventory: Inventory) -> dict[str, Framework]:
    """By package."""
    return {
        framework.package: framework
        for framework in inventory.frameworks
        if not framework.has_cuda
        and (framework.name != "jaxlib" or "jaxlib" not in _with_cuda_beside(framework, inventory))
    }


def check_framework(
    framework: Framework, inventory: Inventory, is_beside_code: bool, demand: Demand
) -> Iterator[Finding]:
    """`is_beside_code` is whether its PATH has any device code."""
    if not demand.required:
        return
    cause = (
        f"this {framework.name} is built without CUDA, so nothing that runs on it can use a GPU."
    )
    message = f"{cause} {_CURES[framework.name]}, or waive this if it is meant for the CPU."
    earlier = list(_CURES)[: list(_CURES).index(framework.name)]
    if demand.allows_cpu_only and not is_beside_code:
        yield Finding(Severity.NOTE, "cpu-only-framework", framework.package, cause)
    elif _with_cuda_beside(framework, inventory).intersection(earlier):
        yield Finding(Severity.WARNING, "cpu-only-framework", framework.package, message)
    else:
        yield Finding(
            Severity.ERROR, "cpu-only-framework", framework.package, message, demand.required
        )


def _with_cuda_beside(framework: Framework, inventory: Inventory) -> set[str]:
    return {one.name for one in inventory.frameworks_beside(framework.package) if one.has_cuda}

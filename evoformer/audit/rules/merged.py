"""Findings about a merged wheel. Its builds are compared as the slices of one file are."""

import re
from collections import defaultdict
from collections.abc import Iterator

from evoformer.archs.gpus import Version
from evoformer.audit.demangle import demangle
from evoformer.audit.inventory import MergedBuilds
from evoformer.audit.packages import PackageCoverage
from evoformer.audit.policy import Demand, Finding, Severity, counted, listed
from evoformer.audit.rules import kernels

_ARGUMENTS = re.compile(r"[<(].*")


def check_builds(
    merged: MergedBuilds, package: PackageCoverage, demand: Demand
) -> Iterator[Finding]:
    sizes = _kernel_sizes(merged, package)
    users: dict[str | None, list[Version]] = defaultdict(list)
    for gpu in demand.required:
        folder = merged.folder_for(gpu)
        users[folder if folder in sizes else None].append(gpu)
    if gpus := tuple(users.pop(None, ())):
        held = listed(folder.rpartition("/")[2] for folder in sizes) or "none"
        message = (
            f"it holds a build for each GPU ({held}), and none with kernels for {listed(gpus)}. "
            f"Rebuild it with {listed(gpus)} in its list of GPUs."
        )
        yield Finding(Severity.ERROR, "no-code", merged.manifest, message, gpus)
    every = {name for these in sizes.values() for name in these}
    templates = _templates(every) if users else {}
    large = {
        name for these in sizes.values() for name, size in these.items() if kernels.is_large(size)
    }
    for folder, own in sizes.items():
        if not (gpus := tuple(users.get(folder, ()))):
            continue
        # Builds are meant to hold different instances of a template, but each needs some.
        held_templates = {templates[name] for name in own}
        missing = {name for name in every if templates[name] not in held_templates}
        hollow = {name for name in large & own.keys() if kernels.is_near_empty(own[name])}
        for rule, names, what in (
            ("kernels-differ", missing, "lacks"),
            ("near-empty", hollow, "has next to no code for"),
        ):
            if names:
                message = (
                    f"this build {what} {counted(len(names), 'kernel')} that another GPU's holds. "
                    f"Rebuild it, or waive this if those are never called on {listed(gpus)}."
                )
                yield Finding(Severity.WARNING, rule, folder, message, gpus, tuple(sorted(names)))


def _kernel_sizes(merged: MergedBuilds, package: PackageCoverage) -> dict[str, dict[str, int]]:
    """By build, for those that have machine code."""
    sizes: dict[str, dict[str, int]] = defaultdict(dict)
    for file in package.files:
        if folder := merged.folder_of(file.binary.path):
            for image in file.binary.images:
                if image.fault or (image.kernels and not image.target.is_ptx):
                    sizes[folder] |= image.kernels
    return dict(sorted(sizes.items()))


def _templates(names: set[str]) -> dict[str, str]:
    """Each kernel's name without its arguments."""
    return {
        name: _ARGUMENTS.sub("", spelling.replace("(anonymous namespace)", "")).removeprefix(
            "void "
        )
        for name, spelling in demangle(names).items()
    }

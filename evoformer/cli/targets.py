"""Show what this install holds, and what each GPU would load. Needs no GPU."""

import argparse
import json
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from evoformer._table import format_table
from evoformer.archs.gpus import GPUS, Version
from evoformer.archs.parser import GpuList, UnknownGpuError, read_list
from evoformer.audit import contents
from evoformer.cli import options, status
from evoformer.doctor import torch_builds
from evoformer.errors import InstallationError
from evoformer.runtime.coverage import describe, format_coverage, select_each
from evoformer.runtime.manifest import (
    MANIFEST_NAME,
    Manifest,
    Module,
    NotAFileError,
    load_manifest,
    native_dir,
    verify_launcher,
)
from evoformer.runtime.selector import Selection

_LAUNCHER, _MANIFEST = "launcher", "manifest"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "gpus",
        nargs="*",
        metavar="LIST",
        help="GPUs that must be covered, such as '7.0;8.0' or V100,A100; or a file of them, or - "
        "for standard input (default: none required)",
    )
    options.add_driver(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    listed, unknown = _read_list(arguments.gpus)
    required = listed.gpus
    warnings = [*listed.notes, *_torch_warnings(required, arguments.driver)]
    manifest = load_manifest(native_dir())
    forced = os.environ.get("EVOFORMER_TARGET", "").strip() or None
    damage = _find_damage(manifest)
    selections = [
        _unless_on_another_cpu(_unless_damaged(selection, damage), listed)
        for selection in select_each(manifest, required or GPUS, arguments.driver, forced)
    ]
    uncovered = [selection for selection in selections if not selection.module]
    # With no list, a GPU that was never asked for is no finding, but covering none at all is.
    findings = uncovered if required else uncovered[-1:] if uncovered == selections else []

    if arguments.json:
        report = {
            "directory": str(manifest.directory),
            "modules": [_describe_module(module) for module in manifest.modules],
            "driver": str(arguments.driver) if arguments.driver else None,
            "forced": forced,
            "gpus": [describe(selection) for selection in selections],
            "damage": damage,
            "unknown": unknown,
            "warnings": warnings,
        }
        print(json.dumps(report))
    else:
        rows = [list(map(str, _describe_module(module).values())) for module in manifest.modules]
        parts = [
            f"Modules in {manifest.directory}",
            format_table(["Module", "Family", "NVRTC", "Kernels"], rows),
            *([f"EVOFORMER_TARGET={forced} rules out every other module."] if forced else []),
            format_coverage(selections),
            *(selection.explain() for selection in findings),
            *(f"Damaged: {fault}" for fault in damage.values()),
            *(f"Unknown: {message}" for message in unknown),
            *(f"Warning: {warning}" for warning in warnings),
        ]
        print("\n\n".join(parts))
    return status.FINDING if findings or damage or unknown else status.OK


def _read_list(words: list[str]) -> tuple[GpuList, list[str]]:
    """The GPUs, and a message for each that is listed without saying what it is."""
    try:
        return read_list(" ".join(words)) if words else GpuList(), []
    except UnknownGpuError as error:
        if not error.gpus:
            raise
        return error.known, [f"{what}. {error.cure}" for what in error.unknown]


def _torch_warnings(gpus: tuple[Version, ...], driver: Version | None) -> list[str]:
    """Only warnings, since the nodes may use another torch than this login node does."""
    torch = torch_builds.torch_on_disk() if gpus else None
    if not torch:
        return []
    reasons = dict.fromkeys(filter(None, (torch.why_not_on(gpu, driver) for gpu in gpus)))
    cure = torch_builds.recommend(list(gpus), driver, platform.machine())
    return [f"the torch installed here, {torch.version}, {why}. {cure}" for why in reasons]


def _describe_module(module: Module) -> dict[str, str | int]:
    return {
        "target": module.target,
        "family": module.family,
        "compiler": str(module.compiler),
        "kernels": sum(len(unit.kernels) for unit in module.units.values()),
    }


def _find_damage(manifest: Manifest) -> dict[str, str]:
    """The first fault of each part. The manifest alone proves nothing."""
    damage: dict[str, str] = {}

    @contextmanager
    def checking(part: str) -> Iterator[None]:
        try:
            yield
        except NotAFileError:
            raise
        except InstallationError as error:
            damage[part] = str(error)

    launcher = None
    with checking(_LAUNCHER):
        launcher = verify_launcher(manifest).read_bytes()
    if fault := next(contents.manifest_faults(manifest, launcher), None):
        damage[_MANIFEST] = f"{manifest.directory / MANIFEST_NAME}: {fault}. Reinstall evoformer."
    for module in manifest.modules:
        with checking(module.target):
            contents.verify_module(manifest, module)
    return damage


def _unless_damaged(selection: Selection, damage: dict[str, str]) -> Selection:
    """A GPU whose module is damaged gets an error at run time, not the next best module."""
    if not selection.module:
        return selection
    target = selection.module.target
    fault = damage.get(target) or damage.get(_LAUNCHER) or damage.get(_MANIFEST)
    if not fault:
        return selection
    passed_over = {target: "is the choice, but cannot be loaded"}
    return replace(selection, module=None, passed_over=passed_over, cure=fault)


def _unless_on_another_cpu(selection: Selection, listed: GpuList) -> Selection:
    """The launcher has been checked to be for this machine's CPU type."""
    own = platform.machine()
    others = sorted({cpu for gpu, cpu in listed.cpus if gpu == selection.capability} - {own})
    if not (selection.module and others):
        return selection
    passed_over = {selection.module.target: f"is the choice, but this install is for {own} CPUs"}
    cure = f"Install evoformer's wheel for {others[0]} on those nodes."
    return replace(selection, module=None, passed_over=passed_over, cure=cure)

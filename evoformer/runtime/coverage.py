"""Which GPUs a native directory has code for, worked out with no GPU."""

from collections.abc import Iterable
from typing import Any

from evoformer._table import format_table
from evoformer.archs.drivers import first_driver
from evoformer.archs.gpus import GPUS, Version
from evoformer.archs.targets import Target
from evoformer.runtime.manifest import Manifest
from evoformer.runtime.selector import Selection, select


def select_each(
    manifest: Manifest,
    gpus: Iterable[Version],
    driver: Version | None = None,
    forced: str | None = None,
) -> list[Selection]:
    return [select(manifest, gpu, driver, forced) for gpu in gpus]


def describe(selection: Selection) -> dict[str, Any]:
    """One entry of the "gpus" list in JSON output."""
    gpu, module = selection.capability, selection.module
    entry: dict[str, Any] = {
        "capability": str(gpu),
        "examples": GPUS[gpu].examples if gpu in GPUS else None,
        "covered": module is not None,
        **dict.fromkeys(("module", "family", "code", "oldest_driver")),
        "passed_over": selection.passed_over,
        "cure": selection.cure,
        "caveat": selection.caveat,
    }
    if module:
        target = Target.from_name(module.target)
        entry["module"], entry["family"] = module.target, module.family
        entry["code"] = "PTX" if target.is_ptx else "machine code"
        needs = target.oldest_driver(module.compiler), first_driver(gpu)
        entry["oldest_driver"] = str(max(filter(None, needs)))
    return entry


def format_coverage(selections: Iterable[Selection]) -> str:
    entries = list(map(describe, selections))
    rows = [
        [
            entry["capability"],
            entry["examples"] or "",
            entry["module"] or "NOT COVERED",
            entry["code"] or "",
            f"CUDA {entry['oldest_driver']}" if entry["covered"] else "",
        ]
        for entry in entries
    ]
    table = format_table(["GPU", "Such as", "Loads", "As", "Oldest driver"], rows)
    return "\n".join([table, *(f"Note: {entry['caveat']}" for entry in entries if entry["caveat"])])

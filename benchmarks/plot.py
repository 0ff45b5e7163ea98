"""Draws a saved run. Needs matplotlib, and neither torch nor a GPU."""

import math
from pathlib import Path
from types import ModuleType
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import PASSES, Record, folder_of, index, names_in, title

_HEADINGS = {"forward_ms": "forward", "train_ms": "forward plus backward"}
_COLOURS = {
    "evoformer": "#d55e00",
    "flex": "#0072b2",
    "sdpa": "#999999",
    "cuequivariance": "#009e73",
    "bionemo": "#000000",
    "trifast": "#cc79a7",
    "deepspeed": "#56b4e9",
    "compiled": "#e69f00",
}


def draw(run: dict[str, Any], path: Path) -> None:
    """A row of two panels for each suite. Higher is faster, except in the host suite."""
    suites = index(run["records"])
    figure = Figure(figsize=(13, 3.6 * len(suites) + 0.4), layout="constrained")
    figure.suptitle(title(run["machine"]))
    grid = figure.subplots(len(suites), len(PASSES), squeeze=False)
    for panels, ((name, suite), cases) in zip(grid, suites.items(), strict=True):
        op = folder_of(name)
        for axes, timed in zip(panels, PASSES, strict=True):
            if timed != PASSES[0] and not any(
                timed in r for c in cases.values() for r in c.values()
            ):
                axes.set_axis_off()  # the op is for prediction alone
                continue
            (_lines if suite == "sweep" else _bars)(axes, op, cases, timed)
            axes.set_title(f"{name}, {suite}: {_HEADINGS[timed]}")
            axes.set_ylabel("host µs per call" if suite == "host" else f"{op.WORK}s per nanosecond")
            axes.set_ylim(bottom=0)
            axes.spines[["top", "right"]].set_visible(False)
        panels[0].legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


def _height(op: ModuleType, record: Record | None, timed: str) -> float:
    if record is None or timed not in record:
        return math.nan
    milliseconds = float(record[timed])
    if record["suite"] == "host":
        return milliseconds * 1e3
    return float(op.work(record["case"])) / milliseconds / 1e6


def _bars(axes: Axes, op: ModuleType, cases: dict[str, dict[str, Record]], timed: str) -> None:
    names = names_in(cases)
    width = 0.8 / len(names)
    for slot, name in enumerate(names):
        places = [place - 0.4 + (slot + 0.5) * width for place in range(len(cases))]
        heights = [_height(op, records.get(name), timed) for records in cases.values()]
        axes.bar(places, heights, width, label=name, color=_COLOURS.get(name))
    axes.set_xticks(range(len(cases)), list(cases), rotation=30, ha="right")


def _lines(axes: Axes, op: ModuleType, cases: dict[str, dict[str, Record]], timed: str) -> None:
    field = op.AXES[op.SWEPT]
    sizes = [next(iter(records.values()))["case"][field] for records in cases.values()]
    for name in names_in(cases):
        heights = [_height(op, records.get(name), timed) for records in cases.values()]
        axes.plot(sizes, heights, marker=".", label=name, color=_COLOURS.get(name))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set_xlabel(op.SWEPT)

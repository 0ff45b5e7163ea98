"""Measures the chosen suites and collects one record for each case and implementation."""

import contextlib
import dataclasses
import os
import platform
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from benchmarks import measure
from benchmarks.op import BaseCase, Op
from benchmarks.rates import Rates

DEVICE = "cuda"
# Ten times bfloat16's usual error.
LARGEST_ERROR = 0.03


def describe_machine(dtype: torch.dtype, rates: Rates) -> dict[str, Any]:
    return {
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "python": platform.python_version(),
        "dtype": str(dtype).removeprefix("torch."),
        "target": os.environ.get("EVOFORMER_TARGET"),
        "rates": dataclasses.asdict(rates),
    }


def run_case(
    op: Op,
    suite: str,
    case: BaseCase,
    names: Sequence[str],
    dtype: torch.dtype,
    rates: Rates,
    budget_ms: float,
) -> Iterator[dict[str, Any]]:
    inputs = op.make_inputs(case, getattr(torch, case.dtype) if case.dtype else dtype, DEVICE)
    common: dict[str, Any] = {"op": op.name, "suite": suite, "case": dataclasses.asdict(case)}
    has_floor = suite != "host" and not case.dtype  # the rates are those of the run's dtype
    if has_floor and (floor := op.forward_floor_ms(case, rates, dtype.itemsize)):
        common["floor_ms"] = floor
    for name in filter(op.installed.__contains__, names):
        try:
            with _settings(case):
                figures = _measure(op, name, inputs, suite == "host", budget_ms)
        except Exception as error:  # a peer that refuses a shape is a result, not the run's end
            figures = {"failure": f"{type(error).__name__}: {error}"[:300]}
        torch.cuda.empty_cache()
        yield common | {"implementation": name} | figures


@contextlib.contextmanager
def _settings(case: BaseCase) -> Iterator[None]:
    torch.use_deterministic_algorithms(case.deterministic)
    torch.set_float32_matmul_precision("high" if case.tf32 else "highest")
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)
        torch.set_float32_matmul_precision("highest")


def _measure(op: Op, name: str, inputs: object, on_host: bool, budget_ms: float) -> dict[str, Any]:
    contender = op.installed[name](inputs)
    error = op.relative_error(contender, inputs)
    if not error < LARGEST_ERROR:
        raise ArithmeticError(f"its results are wrong, with a relative error of {error:.2g}")
    clock = measure.host_milliseconds if on_host else measure.gpu_milliseconds
    with torch.no_grad():
        contender.forward()  # may compile
        forward_ms = clock(contender.forward, budget_ms)
    if not contender.leaves:
        return {"forward_ms": forward_ms, "error": error}
    peak = measure.peak_mebibytes(contender.train)
    train_ms = clock(contender.train, budget_ms)
    return {"forward_ms": forward_ms, "train_ms": train_ms, "peak_mib": peak, "error": error}

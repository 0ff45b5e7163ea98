"""Runs each op's trials on a GPU under torch, and holds their errors to a limit."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from evoformer._ops.op import Op
from evoformer._torch import precision, trial
from evoformer._torch.arguments import TYPES
from evoformer.doctor.report import LIMITS, Check


def torch_device(ordinal: int) -> torch.device:
    return torch.device("cuda", ordinal)


def run_torch_kernel(ordinal: int) -> None:
    """Raises if torch itself cannot use the GPU, so that its faults are not taken for ours."""
    total = torch.ones(64, device=torch_device(ordinal)).sum().item()
    if total != 64:
        raise RuntimeError(f"it summed 64 ones to {total}")


def check_dtype(ordinal: int, op: Op, name: str, is_brief: bool) -> Check | None:
    """The worst error of the op's trials, if it has any. `name` is a key of LIMITS."""
    dtype = torch.float32 if name == "tf32" else getattr(torch, name)
    with _matmul_precision("high" if name == "tf32" else "highest"):
        # The environment can overrule the setting, as NVIDIA's containers do.
        is_tf32 = dtype is torch.float32 and precision.allows_tf32()
        errors = [
            (error, f"{result} at {call.where}")
            for call in op.trials(TYPES[dtype], is_tf32, is_brief)
            for result, error in trial.errors(op, call, torch_device(ordinal)).items()
        ]
    if not errors:
        return None
    error, where = max(errors)
    return Check(op.name, name, error, LIMITS["tf32" if is_tf32 else name], where)


@contextmanager
def _matmul_precision(setting: str) -> Iterator[None]:
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(setting)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous)

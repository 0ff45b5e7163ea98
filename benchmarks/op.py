"""What the run loop needs from an op's folder. docs/performance.md lists the folder's files."""

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class BaseCase:
    """Each op's cases add their shapes and values."""

    name: str
    _: KW_ONLY
    deterministic: bool = False
    dtype: str | None = None  # in place of the run's
    tf32: bool = False
    # The case of the same suite that this one is a variation of.
    baseline: str | None = None


@dataclass(frozen=True)
class Contender:
    """`forward` is all that is timed; any change of layout has been made already."""

    forward: Callable[[], Tensor]
    leaves: tuple[Tensor, ...]  # what gets a gradient; nothing if it cannot train
    dout: Tensor
    restore: Callable[[Tensor], Tensor]  # from the output's layout to the reference's

    def train(self) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self.forward(), self.leaves, self.dout)


class Op:
    def __init__(self, name: str) -> None:
        cases, implementations, reference, floor = (
            importlib.import_module(f"benchmarks.{name}.{file}")
            for file in ("cases", "implementations", "reference", "floor")
        )
        self.name = name
        self.suites: dict[str, list[BaseCase]] = cases.SUITES
        self.make_inputs = cases.make_inputs
        self.installed: dict[str, Callable[[Any], Contender]] = {
            implementation: set_up
            for implementation, (module, set_up) in implementations.IMPLEMENTATIONS.items()
            if _is_installed(module)
        }
        self.relative_error = reference.relative_error
        self.forward_floor_ms = floor.forward_floor_ms


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # a parent package is missing
        return False

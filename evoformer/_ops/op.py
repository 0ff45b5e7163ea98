"""What an op tells the builder, the audit and the doctor about itself. Free of torch."""

import importlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import ModuleType

from evoformer.archs.families import Family
from evoformer.runtime.abi import OpProblem

# By unit, the names of its kernels.
Contents = Mapping[str, frozenset[str]]


@dataclass(frozen=True)
class UnitSource:
    """How to compile one file of a module, and the kernels that must be found in it."""

    name: str  # unique among all ops
    source: str  # relative to csrc/
    kernels: tuple[str, ...]
    defines: tuple[str, ...] = ()  # beside EVO_UNIT and EVO_FEATURES, which every unit gets
    declares_shared_bytes: bool = True  # each kernel K has a constant named K_shared_bytes


@dataclass(frozen=True)
class Op:
    problem: type[OpProblem]
    units: Callable[[Family], Iterable[UnitSource]]
    # By family: what even the oldest stored modules hold of this op.
    first_release: Mapping[str, Contents] = field(default_factory=dict)
    # Those of any other entry points that its host code defines with EVO_DEFINE_OP.
    other_problems: tuple[type[OpProblem], ...] = ()

    @property
    def problems(self) -> tuple[type[OpProblem], ...]:
        return self.problem, *self.other_problems

    @property
    def name(self) -> str:
        """That of its folders, in csrc/ops and evoformer/_ops."""
        return self.problem.op

    def self_check(self) -> ModuleType:
        """The module whose `trials` the doctor runs. It imports torch."""
        return importlib.import_module(f"evoformer._ops.{self.name}.self_check")

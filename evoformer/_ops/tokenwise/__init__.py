"""The norms and gates that lie between a layer's matrix products, on every family."""

from collections.abc import Iterator

from evoformer._ops.op import KernelSet, UnitSource, unit
from evoformer._ops.tokenwise.abi import Problem
from evoformer.archs.families import Family

_ON_MATRICES = (
    "gate",
    "gate_backward",
    "plane_norm",
    "plane_norm_backward",
    "centre",
    "sum_partials",
)
_ON_TENSORS = "norm", "norm_backward", "finish", "finish_backward"


def _units(family: Family) -> Iterator[UnitSource]:
    for precision in "f16", "bf16", "f32":
        stems, defines = [*_ON_MATRICES, *_ON_TENSORS], [f"EVO_TYPE={precision}"]
        if precision != "f32":
            stems += [f"mixed_{stem}" for stem in _ON_TENSORS]
            defines.append("EVO_MIXED")
        yield unit(f"tokenwise_{precision}", "tokenwise/kernels.cu", stems, *defines)


KERNELS = KernelSet("tokenwise", (Problem,), _units)

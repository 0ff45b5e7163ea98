"""The stages' units. csrc/ops/pair_layers/host/op.cpp chooses among their kernels by name."""

from collections.abc import Iterator

from evoformer._ops.op import UnitSource
from evoformer.archs.families import Family

_ON_MATRICES = ("gate", "gate_backward", "plane_norm", "plane_norm_backward", "sum_partials")
_ON_STREAMS = ("norm", "norm_backward", "finish", "finish_backward")


def units_of(family: Family) -> Iterator[UnitSource]:
    for precision in "f16", "bf16", "f32":
        name = f"pair_layers_{precision}"
        stems, defines = [*_ON_MATRICES, *_ON_STREAMS], [f"EVO_TYPE={precision}"]
        if precision != "f32":
            stems += [f"mixed_{stem}" for stem in _ON_STREAMS]
            defines.append("EVO_MIXED")
        kernels = tuple(f"evoformer_{stem}_{name}" for stem in stems)
        yield UnitSource(name, "ops/pair_layers/kernels.cu", kernels, tuple(defines))

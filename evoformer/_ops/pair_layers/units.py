"""The stages' units. csrc/ops/pair_layers/host/op.cpp chooses among their kernels by name."""

from collections.abc import Iterator, Sequence

from evoformer._ops.op import UnitSource
from evoformer.archs.families import Family, Feature

FUSED_CHANNELS = (64, 128, 256)

_ON_MATRICES = ("gate", "gate_backward", "plane_norm", "plane_norm_backward", "sum_partials")
_ON_STREAMS = ("norm", "norm_backward", "finish", "finish_backward")
_FUSED = (
    *("edges", "product", "qkv", "attended", "transition", "gradient_of_x"),
    *(f"{stem}_backward" for stem in ("edges", "product", "attended", "transition")),
)
_ON_WEIGHTS = ("pack", "linear_gradients", "norm_gradients")


def fuses(family: Family) -> bool:
    return family.has(Feature.MMA_M16N8K16)


def units_of(family: Family) -> Iterator[UnitSource]:
    for precision in "f16", "bf16", "f32":
        name = f"pair_layers_{precision}"
        stems, defines = [*_ON_MATRICES, *_ON_STREAMS], [f"EVO_TYPE={precision}"]
        if precision != "f32":
            stems += [f"mixed_{stem}" for stem in _ON_STREAMS]
            defines.append("EVO_MIXED")
        yield _unit(name, "kernels.cu", stems, defines)
        if precision != "f32" and fuses(family):
            typed = [f"EVO_TYPE={precision}"]
            yield _unit(f"{name}_weights", "fused/weights.cu", _ON_WEIGHTS, typed)
            typed += ["EVO_WGMMA_SLABS"] * family.has(Feature.WGMMA)
            for channels in FUSED_CHANNELS:
                defines = [*typed, f"EVO_CHANNELS={channels}"]
                yield _unit(f"{name}_c{channels}", "fused/kernels.cu", _FUSED, defines)


def _unit(name: str, source: str, stems: Sequence[str], defines: Sequence[str]) -> UnitSource:
    kernels = tuple(f"evoformer_{stem}_{name}" for stem in stems)
    return UnitSource(name, f"ops/pair_layers/{source}", kernels, tuple(defines))

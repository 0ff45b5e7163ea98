"""The stages' units. csrc/ops/pair_layers/host/op.cpp chooses among their kernels by name."""

from collections.abc import Iterator, Sequence

from evoformer._ops.op import UnitSource
from evoformer.archs.families import Family, Feature

FUSED_CHANNELS = (64, 128, 256)
# TF32 is fused only in a forward pass that saves nothing.
FUSED_TF32_CHANNELS = (64, 128)

_ON_MATRICES = (
    *("gate", "gate_backward", "plane_norm", "plane_norm_backward", "centre", "sum_partials"),
)
_ON_STREAMS = ("norm", "norm_backward", "finish", "finish_backward")
_FUSED = ("edges", "product", "qkv", "attended", "transition")
_FUSED_BACKWARD = ("gradient_of_x", *(f"{stem}_backward" for stem in _FUSED if stem != "qkv"))
_WEIGHT_GRADIENTS = ("linear_gradients", "norm_gradients")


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
        if fuses(family):
            yield from _fused_units(family, "tf32" if precision == "f32" else precision)


def _fused_units(family: Family, precision: str) -> Iterator[UnitSource]:
    name, trains = f"pair_layers_{precision}", precision != "tf32"
    typed = [f"EVO_TYPE={precision}", *["EVO_WITH_BACKWARD"] * trains]
    yield _unit(f"{name}_weights", "fused/weights.cu", ("pack", *_WEIGHT_GRADIENTS * trains), typed)
    typed += ["EVO_WGMMA_SLABS"] * family.has(Feature.WGMMA)
    for channels in FUSED_CHANNELS if trains else FUSED_TF32_CHANNELS:
        stems, defines = _FUSED + _FUSED_BACKWARD * trains, [*typed, f"EVO_CHANNELS={channels}"]
        yield _unit(f"{name}_c{channels}", "fused/kernels.cu", stems, defines)


def _unit(name: str, source: str, stems: Sequence[str], defines: Sequence[str]) -> UnitSource:
    kernels = tuple(f"evoformer_{stem}_{name}" for stem in stems)
    return UnitSource(name, f"ops/pair_layers/{source}", kernels, tuple(defines))

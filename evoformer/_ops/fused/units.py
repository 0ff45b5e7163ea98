"""The fused kernels' units. csrc/ops/fused/host/plan.cpp chooses among them by name."""

from collections.abc import Iterator

from evoformer._ops.op import UnitSource, unit
from evoformer.archs.families import Family, Feature

FUSING = Feature.MMA_M16N8K16
CHANNELS = (64, 128, 256)
# TF32 is fused only in a forward pass that saves nothing.
TF32_CHANNELS = (64, 128)
# With more channels, a backward kernel lacks the registers to go on to the gradient of x.
_REACHES_X = 128


def units_of_weights(family: Family) -> Iterator[UnitSource]:
    for precision, trains, defines in _precisions(family):
        stems = "pack", *("linear_gradients", "norm_gradients") * trains
        yield unit(f"fused_{precision}_weights", "fused/weights.cu", stems, *defines)


def units_of_layer(
    name: str, forward: tuple[str, ...], backward: tuple[str, ...], family: Family
) -> Iterator[UnitSource]:
    for precision, trains, defines in _precisions(family):
        defines += ["EVO_WGMMA_SLABS"] * family.has(Feature.WGMMA)
        for channels in CHANNELS if trains else TF32_CHANNELS:
            stems, own = forward + backward * trains, [f"EVO_CHANNELS={channels}"]
            if channels > _REACHES_X and "gradient_of_x" not in stems:
                stems += ("gradient_of_x",)
                own.append("EVO_WITH_GRADIENT_OF_X")
            yield unit(
                f"{name}_{precision}_c{channels}", f"{name}/kernels.cu", stems, *defines, *own
            )


def _precisions(family: Family) -> Iterator[tuple[str, bool, list[str]]]:
    for precision in ("f16", "bf16", "tf32") * family.has(FUSING):
        trains = precision != "tf32"
        yield precision, trains, [f"EVO_TYPE={precision}", *["EVO_WITH_BACKWARD"] * trains]

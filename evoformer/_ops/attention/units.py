"""Attention's units. csrc/ops/attention/host/plan.cpp chooses among them by name."""

from collections.abc import Iterator

from evoformer._ops.op import UnitSource
from evoformer.archs.families import Family, Feature

WIDTHS = (16, 32, 64, 128)
KERNELS = ("forward", "backward_queries", "backward_keys")


def units_of(family: Family) -> Iterator[UnitSource]:
    yield UnitSource(
        name="staging",
        source="ops/attention/staging/kernels.cu",
        kernels=("evoformer_stage", "evoformer_gather_dbias"),
        declares_shared_bytes=False,
    )
    yield from _each_width("warp_mma", "f16", "bf16", "f32")
    if family.has(Feature.MMA_TF32):
        yield from _each_width("warp_mma", "tf32")
    if family.has(Feature.MMA_M16N8K16):
        yield from _each_width(
            "warp_mma", "f16", "bf16", suffix="_single", define="EVO_SINGLE=true"
        )
    if family.has(Feature.WGMMA | Feature.TMA):
        yield from _each_width("sm90", "f16", "bf16", suffix="_tma")


def _each_width(
    folder: str, *precisions: str, suffix: str = "", define: str | None = None
) -> Iterator[UnitSource]:
    for precision in precisions:
        for width in WIDTHS:
            name = f"{precision}_d{width}{suffix}"
            yield UnitSource(
                name=name,
                source=f"ops/attention/{folder}/kernels.cu",
                kernels=tuple(f"evoformer_{kernel}_{name}" for kernel in KERNELS),
                defines=(f"EVO_TYPE={precision}", f"EVO_WIDTH={width}", *filter(None, [define])),
            )

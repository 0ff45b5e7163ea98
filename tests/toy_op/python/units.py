from collections.abc import Iterator

from evoformer._ops.op import UnitSource
from evoformer.archs.families import Family


def units_of(family: Family) -> Iterator[UnitSource]:
    for precision in "f16", "bf16", "f32":
        name = f"square_{precision}"
        kernels = f"evoformer_forward_{name}", f"evoformer_backward_{name}"
        yield UnitSource(name, "ops/square/kernels.cu", kernels, (f"EVO_TYPE={precision}",))

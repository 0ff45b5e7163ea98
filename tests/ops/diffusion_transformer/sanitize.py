"""Short lines and long ones, and each tiling of attention, for compute-sanitizer."""

from evoformer._ops.diffusion_transformer.abi import HOPPER_TILINGS
from evoformer.archs.families import Feature
from evoformer.runtime import devices
from tests.ops.diffusion_transformer.cases import KEY_NORM, Case, inputs_of, ours, with_tiling

CASES = (
    Case(5),
    Case(37, 1, 2, 1, 128, 8, 4, 128, 256, 8, 70, is_chained=True, absent=()),
    Case(67, 1, 1, 1, 768, 8, 16, 768, 1536, is_shared=True),
    Case(5, 1, 2, keys=9, absent=(), has_head_norms=True, is_parallel=True),
    Case(5, 1, 1, 1, 512, 8, 3, 144, 264, has_head_norms=True, is_parallel=True),
)
# Long enough for Hopper's kernels to fill a stage again.
TILED = Case(261, 1, 1, 1, 768, 8, 1, 48, 72, is_fast=True, absent=(*KEY_NORM, "factor_weight"))


def calls(precision, dtype, device):
    is_fast = precision == "f16"
    for case in CASES if precision in ("f32", "f16") else ():
        inputs = {name: tensor.to(device) for name, tensor in inputs_of(case).items()}
        yield f"{case}", [ours(case._replace(is_fast=is_fast), inputs)]
    if is_fast and devices.device(0).family().has(Feature.WGMMA):
        inputs = {name: tensor.to(device) for name, tensor in inputs_of(TILED).items()}
        for index in range(max(HOPPER_TILINGS.values())):
            with with_tiling(index):
                yield f"tiling {index}", [ours(TILED, inputs)]

"""A few tiny ragged calls that reach every kernel, for compute-sanitizer."""

from evoformer._ops.fused.units import CHANNELS as FUSED_CHANNELS
from evoformer._ops.fused.units import TF32_CHANNELS as FUSED_TF32_CHANNELS
from tests.ops.common import F32
from tests.ops.pair_layers.cases import ONE_OF_EACH, Precision, draw, predict, run

# Each leaves some of a norm's threads without channels. The last gives a block several tiles.
SIZES = [("outgoing", 5, 24, 40), ("incoming", 17, 264, 136), ("ending", 9, 72, 24)]
SIZES += [("swiglu", 9, 504, 8), ("relu", 3, 8, 24), ("incoming", 50, 264, 264)]
FUSED_SIZES = [(layer, 9, c, c) for layer in ONE_OF_EACH for c in FUSED_CHANNELS]


def calls(precision, dtype, device):
    """Makes each call, and yields its description and results."""
    if precision == "tf32":  # the general path's kernels are those of f32
        for sizes in (sizes for sizes in FUSED_SIZES if sizes[2] in FUSED_TF32_CHANNELS):
            case = draw(*sizes, residual=True).to(device)
            yield f"{sizes}", [predict(case)]
        return
    for turn, sizes in enumerate(SIZES + FUSED_SIZES * (dtype != F32)):
        is_mixed = turn % 2 == 0 and dtype != F32
        chosen = Precision(F32, F32, dtype) if is_mixed else Precision(dtype, F32)
        dropout = ("rows", None, "tokens")[turn % 3]
        case = draw(
            *sizes, chosen, heads=3 if sizes in SIZES else 2, residual=turn < 4, dropout=dropout
        )
        yield f"{sizes}, {chosen}", run(case.to(device)).values()

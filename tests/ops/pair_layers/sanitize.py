"""A few tiny ragged calls that reach every kernel, for compute-sanitizer."""

from tests.ops.common import F32
from tests.ops.pair_layers.cases import Precision, draw, run

# Each leaves some of a norm's threads without channels. The last gives a block several tiles.
SIZES = [("outgoing", 5, 24, 40), ("incoming", 17, 264, 136), ("ending", 9, 72, 24)]
SIZES += [("swiglu", 9, 504, 8), ("relu", 3, 8, 24), ("incoming", 50, 264, 264)]


def calls(precision, dtype, device):
    """Makes each call, and yields its description and results."""
    if precision == "tf32":  # only the products and attention differ
        return
    for turn, sizes in enumerate(SIZES):
        is_mixed = turn % 2 == 0 and dtype != F32
        chosen = Precision(F32, F32, dtype) if is_mixed else Precision(dtype, F32)
        dropout = ("rows", None, "tokens")[turn % 3]
        case = draw(*sizes, chosen, heads=3, residual=turn < 4, dropout=dropout)
        yield f"{sizes}, {chosen}", run(case.to(device)).values()

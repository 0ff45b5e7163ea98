"""A few tiny ragged calls that reach every kernel, for compute-sanitizer."""

from unittest import mock

import torch

from evoformer._ops.pair_layers.gpu import KernelStages
from evoformer._ops.pair_layers.units import FUSED_CHANNELS, FUSED_TF32_CHANNELS
from tests.ops.common import F32
from tests.ops.pair_layers.cases import ONE_OF_EACH, Precision, draw, predict, run

# Each leaves some of a norm's threads without channels. The last gives a block several tiles.
SIZES = [("outgoing", 5, 24, 40), ("incoming", 17, 264, 136), ("ending", 9, 72, 24)]
SIZES += [("swiglu", 9, 504, 8), ("relu", 3, 8, 24), ("incoming", 50, 264, 264)]
FUSED_SIZES = [(layer, 9, c, c) for layer in ONE_OF_EACH for c in FUSED_CHANNELS]


def _product(stages, a, b, out=None):
    """On the CPU: under racecheck, a plain torch.mm in float16 faults on Hopper."""
    result = (a.cpu().float() @ b.cpu().float()).to(a.device, a.dtype)
    return result if out is None else out.copy_(result)


def _add_product(stages, total, a, b):
    total += _product(stages, a, b)


def _baddbmm_(out, a, b, beta):
    return _product(None, a, b, out)


def _sum_over_tokens(stages, a, b, out=None):
    return _product(stages, a.T.float(), b, out)


@mock.patch.object(torch.Tensor, "baddbmm_", _baddbmm_)
@mock.patch.multiple(
    KernelStages,
    product=_product,
    batched_product=_product,
    add_product=_add_product,
    sum_over_tokens=_sum_over_tokens,
)
def _with_products_on_the_cpu(function, case):
    return function(case)


def calls(precision, dtype, device):
    """Makes each call, and yields its description and results."""
    if precision == "tf32":  # the general path's kernels are those of f32
        for sizes in (sizes for sizes in FUSED_SIZES if sizes[2] in FUSED_TF32_CHANNELS):
            case = draw(*sizes, residual=True).to(device)
            yield f"{sizes}", [_with_products_on_the_cpu(predict, case)]
        return
    for turn, sizes in enumerate(SIZES + FUSED_SIZES * (dtype != F32)):
        is_mixed = turn % 2 == 0 and dtype != F32
        chosen = Precision(F32, F32, dtype) if is_mixed else Precision(dtype, F32)
        dropout = ("rows", None, "tokens")[turn % 3]
        case = draw(
            *sizes, chosen, heads=3 if sizes in SIZES else 2, residual=turn < 4, dropout=dropout
        )
        yield f"{sizes}, {chosen}", _with_products_on_the_cpu(run, case.to(device)).values()

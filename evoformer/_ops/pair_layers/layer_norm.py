"""A layer norm alone, for the pair bias of models' other attention. No public function calls it.

torch's own is several times slower than memory on rows as short as a pair tensor's.
"""

from collections.abc import Sequence

from torch import Tensor

from evoformer._ops.pair_layers.layer import Call, Gradients, Layer
from evoformer._ops.pair_layers.plan import Grid


def _forward(call: Call, is_saving: bool) -> Sequence[Tensor]:
    y = call.result_stream()[0, 0]
    call.stages.norm(call.x, Grid(1, 1, len(y)), call.norm("norm"), y)
    return []


def _backward(call: Call, dout: Tensor, saved: Sequence[Tensor], is_learning: bool) -> Gradients:
    grid = Grid(*call.x.shape[:3])
    dy, dx = call.as_matrix(dout, grid, None), call.result_stream()
    dweight, dbias = call.stages.norm_backward(call.x, grid, call.norm("norm"), dy, None, dx)
    return {"norm_weight": dweight, "norm_bias": dbias}


LAYER_NORM = Layer(
    name="layer_norm",
    takes_pairs=False,
    axes={"norm_weight": ("C",), "norm_bias": ("C",)},
    required=(),
    measure=lambda weights: {},
    origin="C is the last axis of x",
    forward=_forward,
    backward=_backward,
    saved=lambda x, sizes, dtype: [],
    saved_count=0,
)

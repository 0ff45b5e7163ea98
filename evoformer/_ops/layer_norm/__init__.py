"""A layer norm alone, for the pair bias of models' other attention. No public function calls it.

torch's own is several times slower than memory on rows as short as a pair tensor's.
"""

from collections.abc import Iterator

from evoformer._ops.layer.call import Call, Gradients
from evoformer._ops.layer.op import Layer
from evoformer._ops.op import Trial
from evoformer._program.recorder import Views
from evoformer._program.view import View
from evoformer.runtime.abi import Type


class LayerNorm(Layer):
    name = function = "layer_norm"
    is_counted = False
    takes_pairs = False
    axes = {"norm_weight": ("C",), "norm_bias": ("C",)}

    def record_forward(self, call: Call, is_saving: bool) -> Views:
        call.normalised("norm", call.grid, y=call.result[0, 0])
        return {}

    def record_backward(self, call: Call, dout: View, is_learning: bool) -> Gradients:
        return call.finish_backward("norm", call.grid, call.dupdate(dout, call.grid), dout)

    def trials(self, element: Type, is_tf32: bool, is_brief: bool) -> Iterator[Trial]:
        """The other layers' reach its kernels."""
        return iter(())


OP = LayerNorm()

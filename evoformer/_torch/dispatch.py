"""Takes a call of any op along its route: a bare pass, a Function or a custom op."""

from typing import Any

from evoformer._ops.op import Op
from evoformer._ops.passes import PREDICTING
from evoformer._torch import arguments, eager, precision, programs, routing
from evoformer._torch.arguments import Tensors

if routing.HAS_CUSTOM_OPS:
    from evoformer._torch import traced


def call(op: Op, tensors: Tensors, options: tuple[Any, ...]) -> Any:
    """The first output. `options` are in the order of op.options_type, with torch's dtypes."""
    return along(routing.choose(op.function, *tensors), op, tensors, options, op.function)[0]


def along(
    route: int, op: Op, tensors: Tensors, options: tuple[Any, ...], counted: str, outputs: int = 1
) -> Any:
    """At least so many of its outputs. `counted` is the public function that was called."""
    if route == routing.BARE:
        return programs.run(op, PREDICTING, tensors, options, precision.allows_tf32(), counted)
    if route == routing.AUTOGRAD:
        return eager.APPLY[op]((options, counted, outputs), *tensors)
    arguments.check(op, tensors, options)
    if routing.has_dtensor(op.function, *tensors):
        from evoformer._torch import sharded

        return sharded.call(op, tensors, options)
    return traced.call(op, tensors, options)

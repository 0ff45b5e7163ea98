from typing import Any

import torch
from evoformer._ops.square.plan import plan_pass
from torch import Tensor

from evoformer._torch import autograd, placement, plans, routing
from evoformer.runtime import devices
from evoformer.runtime.abi import Flag


def square(x: Tensor) -> Tensor:
    route = routing.choose("square", x)
    if route == routing.TRACED:
        return x * x  # a real op calls its custom op here
    return _with_gradient(x) if route == routing.AUTOGRAD else _run_pass(x)


def _run_pass(x: Tensor, dout: Tensor | None = None) -> Tensor:
    if (place := placement.locate(x)) is None:
        return x * x if dout is None else 2 * x * dout
    ordinal, stream, allocate = place
    x, dout = x.contiguous(), None if dout is None else dout.contiguous()
    flags = 0 if dout is None else int(Flag.BACKWARD)
    key = plan_pass, ordinal, x.shape, x.dtype, flags
    plan = plans.cache.get(key) or plans.remember(
        key, plan_pass(devices.device(ordinal), plans.describe(x=x)["x"], flags)
    )
    result = allocate(*plan.results[0])
    if not plan.is_empty:
        at_dout = 0 if dout is None else dout.data_ptr()
        plan.launch(stream, allocate, (x.data_ptr(), at_dout, result.data_ptr()))
    return result


class _Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _run_pass(x)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        return autograd.FinalGradient.apply("square", _run_pass, *ctx.saved_tensors, dout)


_with_gradient = autograd.quick_apply(_Square)

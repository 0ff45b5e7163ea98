"""One call of an op, forward and backward, beside its formula in float64 on the CPU."""

import math

import torch
from torch import Tensor

from evoformer._ops.op import Op, Trial, Values
from evoformer._torch import dispatch
from evoformer._torch.arguments import DTYPES
from evoformer.runtime.abi import Type


def errors(op: Op, trial: Trial, device: torch.device) -> dict[str, float]:
    """The largest error of the output and each gradient, relative to its largest element."""
    generator = torch.Generator().manual_seed(0)
    drawn = {name: _draw(values, generator) for name, values in trial.inputs.items()}
    learned = [
        n for n, values in trial.inputs.items() if trial.has_gradients and not values.dropped
    ]
    ours = {name: tensor.to(device, copy=True) for name, tensor in drawn.items()}
    exact = {name: t.double() if t.is_floating_point() else t for name, t in drawn.items()}
    for name in learned:
        ours[name].requires_grad_(), exact[name].requires_grad_()

    found = [dispatch.call(op, [ours.get(name) for name in op.inputs], trial.options)]
    expected = [op.formula(torch, trial.options, **exact)]
    if learned:
        dout = torch.randn(found[0].shape, generator=generator).to(found[0].dtype)
        found += torch.autograd.grad(found[0], [ours[name] for name in learned], dout.to(device))
        expected += torch.autograd.grad(expected[0], [exact[n] for n in learned], dout.double())
    names = ["out", *(f"d{name}" for name in learned)]
    return dict(zip(names, map(_error, found, expected), strict=True))


def _draw(values: Values, generator: torch.Generator) -> Tensor:
    if values.dropped is None:
        normal = torch.randn(values.shape, generator=generator)
        return (normal * values.deviation + values.mean).to(DTYPES[values.type])
    is_dropped = torch.rand(values.shape, generator=generator) < values.dropped
    return ~is_dropped if values.type is Type.BOOL else (is_dropped * -1e9).to(DTYPES[values.type])


def _error(found: Tensor, expected: Tensor) -> float:
    difference = found.detach().cpu().double() - expected.detach()
    error = (difference.abs().max() / expected.detach().abs().max()).item()
    return math.inf if math.isnan(error) else error

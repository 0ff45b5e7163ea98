"""One call of an op, forward and backward, beside a reference in float64 on the CPU."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Trial:
    """Both functions take all the inputs, which are on the CPU, by name."""

    where: str  # completes "dq at ..."
    function: Callable[..., Tensor]
    reference: Callable[..., Tensor]
    learned: Mapping[str, Tensor]  # the inputs whose gradients are checked
    fixed: Mapping[str, Tensor] = field(default_factory=dict)

    def errors(self, device: torch.device) -> dict[str, float]:
        """The largest error of the output and each gradient, relative to its largest element."""
        out, leaves = self._call(self.function, lambda tensor: tensor.to(device, copy=True))
        if not leaves:
            return {"out": _error(out, self._call(self.reference, _in_float64)[0])}
        dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(out.dtype)
        found = [out, *torch.autograd.grad(out, leaves, dout.to(device))]

        out, leaves = self._call(self.reference, _in_float64)
        expected = [out, *torch.autograd.grad(out, leaves, dout.double())]
        names = ["out", *(f"d{name}" for name in self.learned)]
        return dict(zip(names, map(_error, found, expected), strict=True))

    def without_gradients(self) -> "Trial":
        return replace(self, learned={}, fixed={**self.learned, **self.fixed})

    def _call(
        self, function: Callable[..., Tensor], copy: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        learned = {name: copy(tensor).requires_grad_() for name, tensor in self.learned.items()}
        fixed = {name: copy(tensor) for name, tensor in self.fixed.items()}
        return function(**learned, **fixed), list(learned.values())


def _in_float64(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float64, copy=True) if tensor.is_floating_point() else tensor


def _error(found: Tensor, expected: Tensor) -> float:
    difference = found.detach().cpu().double() - expected.detach()
    error = (difference.abs().max() / expected.detach().abs().max()).item()
    return math.inf if math.isnan(error) else error

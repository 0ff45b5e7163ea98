"""Launches one call's fused stages, and takes its weights' gradients from what they leave."""

import functools

import torch
from torch import Tensor

from evoformer._ops.pair_layers.fused import abi
from evoformer._ops.pair_layers.fused.abi import FusedFlag, Problem, Stage
from evoformer._ops.pair_layers.fused.plan import Step, plan_step
from evoformer._ops.pair_layers.gpu import KernelStages
from evoformer._ops.pair_layers.layer import Call, Gradients
from evoformer._ops.pair_layers.plan import Grid
from evoformer._torch import plans
from evoformer.runtime import devices
from evoformer.runtime.abi import Flag, Type

# Plain ints: arithmetic on an enum.IntFlag takes microseconds.
_BACKWARD, _RESIDUAL = int(Flag.BACKWARD), int(FusedFlag.RESIDUAL)
_GATED, _WEIGHT_GRADIENTS = int(FusedFlag.GATED), int(FusedFlag.WEIGHT_GRADIENTS)
_POSITIONS = {name: position for position, name in enumerate(Problem.operands)}
_FLOAT32 = torch.float32
# Since torch 2.8.
_HAS_WIDE_PRODUCTS = "dtype" in torch.ops.aten.mm.overloads()


class FusedStages:
    def __init__(self, call: Call, is_backward: bool = False, heads: int = 0) -> None:
        assert isinstance(call.stages, KernelStages)
        self.call, self.empty = call, call.stages.empty
        self._ordinal, self._stream, allocate = call.stages.place
        # A lean pass takes each workspace once, before it first writes to x.
        self.allocate = functools.cache(allocate) if call.is_lean else allocate
        self.channels, self._heads = call.x.shape[-1], heads
        self._weights = {
            name: weight.resolve_neg().contiguous()
            for name, weight in zip(abi.WEIGHTS, call.given_weights.values(), strict=False)
            if weight is not None
        }
        self._flags = _BACKWARD * is_backward | _RESIDUAL * call.options.is_residual
        self._flags |= _GATED * (call.given_weights.get("gate_weight") is not None)

    def launch(
        self,
        stage: Stage,
        grid: Grid,
        first_line: int = 0,
        lines: int = 0,
        scale: float = 1.0,
        flags: int = 0,
        **operands: Tensor | None,
    ) -> None:
        operands |= self._weights
        addresses, layouts = [0] * len(_POSITIONS), []
        for name, tensor in operands.items():
            if tensor is not None:
                addresses[_POSITIONS[name]] = tensor.data_ptr()
                layouts.append((name, tensor.shape, tensor.stride(), tensor.dtype))
        element = Type.F16 if self.call.options.dtype is torch.float16 else Type.BF16
        step = Step(
            stage, self._flags | flags, grid, element,
            self.channels, self._heads, first_line, lines, self.call.eps, scale,
        )  # fmt: skip
        key = plan_step, self._ordinal, step, *layouts
        plan = plans.cache.get(key)
        if plan is None:
            gpu = devices.device(self._ordinal)
            plan = plans.remember(key, plan_step(gpu, step, plans.describe(**operands)))
        plan.launch(self._stream, self.allocate, tuple(addresses))

    def dupdate(self, dout: Tensor, update_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The update's gradient as a matrix, and the same again if a stage must write it."""
        if dout.dtype is self.call.options.dtype and dout.is_contiguous() and update_mask is None:
            return dout.view(-1, self.channels), None
        matrix = self.empty(dout.numel() // self.channels, self.channels)
        return matrix, matrix

    def weight_gradients(
        self, stage: Stage, sums: Tensor, lines: int = 0, but: str = ""
    ) -> Gradients:
        """From `line_sums` of each linear layer after a norm. `but` names the one that is not."""
        gradients, operands = {}, {}
        for slot, (name, weight) in zip(
            abi.GRADIENTS, self.call.given_weights.items(), strict=False
        ):
            if weight is not None and name.rpartition("_")[0] != but:
                gradients[name] = operands[slot] = self.empty(*weight.shape, dtype=weight.dtype)
        self.launch(stage, Grid(1, 1, 16), 0, lines, 1.0, _WEIGHT_GRADIENTS, sums=sums, **operands)
        return gradients


def line_sums(dprojections: Tensor, standardised: Tensor, out: Tensor) -> Tensor:
    """dprojections.T @ standardised in float32. Each line's mean then gives its bias's gradient."""
    if _HAS_WIDE_PRODUCTS and out.is_cuda:
        return torch.mm(dprojections.T, standardised, _FLOAT32, out=out)
    # Rounding a line would drown a small mean, so that is taken apart.
    out.copy_(dprojections.T @ standardised)
    means = dprojections.sum(0, dtype=_FLOAT32) * abi.STORED_MEAN
    return out.add_((means - out.mean(1)).unsqueeze(1))

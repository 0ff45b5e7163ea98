"""Launches one call's fused stages, and takes its weights' gradients from what they leave."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from evoformer._ops.pair_layers.fused import abi
from evoformer._ops.pair_layers.fused.abi import FusedFlag, Problem, Stage
from evoformer._ops.pair_layers.fused.plan import Step, plan_step
from evoformer._ops.pair_layers.gpu import KernelStages
from evoformer._ops.pair_layers.layer import Call, Gradients, Inputs, Repeat, Run, Weights
from evoformer._ops.pair_layers.plan import Grid
from evoformer._torch import placement, plans, precision
from evoformer.archs.families import Feature
from evoformer.runtime import devices
from evoformer.runtime.abi import Flag, Type
from evoformer.runtime.plan import dense_strides

# An Allocator's arguments.
Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
# Gives a tensor with no memory, for a planner.
outline = placement.allocator(torch.device("meta"))

# Plain ints: arithmetic on an enum.IntFlag takes microseconds.
_BACKWARD, _RESIDUAL = int(Flag.BACKWARD), int(FusedFlag.RESIDUAL)
_GATED, _WEIGHT_GRADIENTS = int(FusedFlag.GATED), int(FusedFlag.WEIGHT_GRADIENTS)
_PACKED_ONCE = int(FusedFlag.PACKED_ONCE)
_POSITIONS = {name: position for position, name in enumerate(Problem.operands)}
_FLOAT32 = torch.float32
_TYPES = {torch.float16: Type.F16, torch.bfloat16: Type.BF16, _FLOAT32: Type.F32}


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def addresses(weights: Weights) -> list[int]:
    return [0 if weight is None else weight.data_ptr() for weight in weights.values()]


def _readable(weight: Tensor) -> Tensor:
    return (weight.float() if weight.dtype is torch.float64 else weight.resolve_neg()).contiguous()


class FusedStages:
    def __init__(
        self, call: Call, is_backward: bool = False, heads: int = 0, mask: Tensor | None = None
    ) -> None:
        assert isinstance(call.stages, KernelStages) and call.stages.place
        self.call, self.stages, self.empty = call, call.stages, call.stages.empty
        self.place = call.stages.place
        # A lean pass takes each workspace once, before it first writes to x.
        self.reusing = placement.reusing(self.place) if call.is_lean else self.place
        self.ordinal, self._stream, self._allocate = self.reusing
        self.channels, self._heads = call.x.shape[-1], heads
        self.mask = None if mask is None else mask.resolve_neg()
        self.weights = {
            name: None if weight is None else _readable(weight)
            for name, weight in call.given_weights.items()
        }
        self.precision_flags = precision.flags(call.options.dtype)
        self._flags = self.precision_flags | _BACKWARD * is_backward
        self._flags |= _RESIDUAL * call.options.is_residual
        self._flags |= _GATED * (call.given_weights.get("gate_weight") is not None)

    def launch(
        self,
        stage: Stage,
        grid: Grid,
        first_line: int = 0,
        lines: int = 0,
        flags: int = 0,
        **operands: Tensor | None,
    ) -> None:
        operands.update(zip(abi.WEIGHTS, self.weights.values(), strict=False))
        at, layouts = [0] * len(_POSITIONS), []
        for name, tensor in operands.items():
            if tensor is not None:
                at[_POSITIONS[name]] = tensor.data_ptr()
                layouts.append((name, tensor.shape, tensor.stride(), tensor.dtype))
        step = self._step(stage, grid, first_line, lines, flags)
        key = plan_step, self.ordinal, step, *layouts
        plan = plans.cache.get(key) or plans.keep(key, self._plan(step, operands))
        plan.launch(self._stream, self._allocate, tuple(at))

    # ---- A forward pass that is planned once

    def repeat(self, plan_pass: Callable[[Any], Run], is_saving: bool) -> Sequence[Tensor]:
        """Runs what `plan_pass` makes of these stages, and keeps it for later calls."""
        call = self.call
        inputs = Inputs(call.x, self.mask, call.update_mask, self.weights)
        repeat: Repeat | None = plans.cache.get(call.key)
        if repeat is None:
            read, given = (
                [*map(address, tensors[:3]), *addresses(tensors.weights)]
                for tensors in (inputs, call.inputs)
            )
            repeat = Repeat(plan_pass(self), read != given)
            if call.key is not None:
                plans.keep(call.key, repeat)
        call.result, saved = repeat.run(self.place, inputs, call.result, is_saving)
        return saved

    def plan(self, stage: Stage, grid: Grid, lines: int = 0, **operands: Any) -> plans.CachedPlan:
        """Only the operands' layouts count."""
        operands.update(zip(abi.WEIGHTS, self.weights.values(), strict=False))
        return self._plan(self._step(stage, grid, 0, lines, _PACKED_ONCE), operands)

    def plan_last(
        self, stage: Stage, grid: Grid, lines: int = 0, **operands: Any
    ) -> tuple[plans.CachedPlan, Allocation]:
        """The stage that gives the result, and the result's allocation."""
        call = self.call
        for_result = self.allocation(*call.inputs.x.shape, dtype=call.result_dtype)
        result = call.as_stream(outline(*for_result) if call.result is None else call.result)
        streams = {"x": call.x, "update_mask": call.update_mask, "result": result}
        return self.plan(stage, grid, lines, **streams, **operands), for_result

    def allocation(self, *shape: int, dtype: torch.dtype | None = None) -> Allocation:
        return shape, dense_strides(shape), dtype or self.call.options.dtype

    # ---- The backward pass

    def has_adders(self) -> bool:
        family = self.stages.family()
        is_hopper = family is not None and family.has(Feature.WGMMA)
        return is_hopper and self.channels == abi.ADDER_CHANNELS

    def shares(self, more_lines: int = 0) -> Tensor | None:
        """Room for each block's share of one square weight's `sums`, if adders find them."""
        if not self.has_adders():
            return None
        return self.sums(abi.SHARES * (self.channels + more_lines)).view(
            abi.SHARES, -1, self.channels + abi.ONES
        )

    def standardised(self, tokens: int) -> Tensor:
        """Room for standardised tokens, which a kernel follows with ones."""
        return self.empty(tokens, self.channels + abi.ONES)

    def sums(self, lines: int) -> Tensor:
        """Room for the product of some projections' gradients with standardised tokens."""
        return self.empty(lines, self.channels + abi.ONES, dtype=_FLOAT32)

    def dupdate(self, dout: Tensor, update_mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The update's gradient as a matrix, and the same again if a stage must write it."""
        if dout.dtype is self.call.options.dtype and dout.is_contiguous() and update_mask is None:
            return dout.view(-1, self.channels), None
        matrix = self.empty(dout.numel() // self.channels, self.channels)
        return matrix, matrix

    def weight_gradients(
        self, stage: Stage, sums: Tensor, lines: int = 0, but: str = ""
    ) -> Gradients:
        """From the `sums` of each linear layer after a norm. `but` names the one that is not."""
        gradients, operands = {}, {}
        for slot, (name, weight) in zip(abi.GRADIENTS, self.weights.items(), strict=False):
            if weight is not None and name.rpartition("_")[0] != but:
                gradients[name] = operands[slot] = self.empty(*weight.shape, dtype=weight.dtype)
        self.launch(stage, Grid(1, 1, 16), 0, lines, _WEIGHT_GRADIENTS, sums=sums, **operands)
        return gradients

    def _step(self, stage: Stage, grid: Grid, first_line: int, lines: int, flags: int) -> Step:
        return Step(
            stage, self._flags | flags, grid, _TYPES[self.call.options.dtype],
            self.channels, self._heads, first_line, lines, self.call.eps,
        )  # fmt: skip

    def _plan(self, step: Step, operands: dict[str, Tensor | None]) -> plans.CachedPlan:
        gpu = devices.device(self.ordinal)
        return plans.CachedPlan(plan_step(gpu, step, plans.describe(**operands)))

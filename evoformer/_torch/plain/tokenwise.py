"""The tokenwise kernels, rounding where they do. _ops/tokenwise/steps.py documents each."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from evoformer._ops.tokenwise.abi import Activation, Kernel, Problem, TokenwiseFlag
from evoformer._torch.arguments import DTYPES
from evoformer._torch.precision import wide
from evoformer.runtime.abi import Flag, Type

_WEIGHT_OF_PADDING = 2.0**-30


def run(problem: Problem, **operands: Tensor) -> None:
    name = Kernel(problem.kernel).name.lower() + "_backward" * (problem.flags & Flag.BACKWARD)
    getattr(_Step(problem, operands), name)()


class _Step:
    def __init__(self, problem: Problem, operands: dict[str, Tensor]) -> None:
        self.problem, self.at = problem, operands
        self.grid = problem.batch, problem.rows, problem.columns
        self.dtype = DTYPES[Type(problem.type)]
        self.wide, self.is_planar = wide(self.dtype), problem.flags & TokenwiseFlag.PLANAR
        self.shrinkage, mask = operands.get("shrinkage"), operands.get("update_mask")
        self.keep = operands.get("keep") if mask is None else self._on_grid(mask)

    def norm(self) -> None:
        self.at["y"].copy_(self._normalise(self._on_grid(self.at["x"])))

    def norm_backward(self) -> None:
        gradient = self._differentiate_norm(self._on_grid(self.at["x"]), self.at["dy"])
        self._leave_grid(gradient, self.at.get("dout"))

    def plane_norm(self) -> None:
        self.at["y"].copy_(self._normalise(self._true_product()).T)

    def plane_norm_backward(self) -> None:
        x = self._true_product()
        gradient = self._differentiate_norm(x, self.at["dy"].T)
        if self.shrinkage is not None:
            gradient /= self.shrinkage
            # A masked token's meets only edges that are zero, and must stay finite to vanish there.
            largest = torch.finfo(self.dtype).max
            gradient = gradient.where(x.any(1, True), gradient.clamp(-largest, largest))
        self.at["dvalue"].copy_(gradient.T)

    def centre(self) -> None:
        values, mask = self.at["y"], self.at.get("mask")
        by_row = values.view(-1, self.problem.columns, values.shape[1])
        weights = values.new_ones(by_row.shape[:2], dtype=self.wide)
        if mask is not None:
            kept = mask if mask.dtype is torch.bool else mask.clamp(max=0).exp2()
            weights = weights.mul_(kept.flatten(0, 1)).clamp_(min=_WEIGHT_OF_PADDING)
        means = (weights / weights.sum(1, True)).unsqueeze(1) @ by_row.to(self.wide)
        by_row.sub_(means)
        self.at["means"].copy_(means.squeeze(1))

    def gate(self) -> None:
        self.at["y"].copy_(self._evaluate())

    def gate_backward(self, dy: Tensor | None = None) -> None:
        by_value, by_gate = self._derivatives()
        again = self._evaluate() if "y" in self.at else None
        dy = (
            self.at["dy"].to(self.wide, copy=True) if dy is None else dy
        )  # a result may take its place
        if self.is_planar and self.keep is not None:
            dy.masked_fill_(self.keep == 0, 0)  # a masked edge's gradient may have overflowed
        self.at["dvalue"].copy_(dy if by_value is None else dy * by_value)
        if "dgate" in self.at and by_gate is not None:
            self.at["dgate"].copy_(dy * by_gate)
        if again is not None:
            self.at["y"].copy_(again)

    def finish(self) -> None:
        self._leave_grid(self._evaluate(), self.at.get("x"))

    def finish_backward(self) -> None:
        self.gate_backward(self._on_grid(self.at["dout"]))

    def _on_grid(self, tensor: Tensor) -> Tensor:
        _, rows, columns, channels = tensor.shape
        padding = 0, 0, 0, self.problem.columns - columns, 0, self.problem.rows - rows
        return pad(tensor.to(self.wide), padding).reshape(-1, channels)

    def _leave_grid(self, matrix: Tensor, addend: Tensor | None) -> None:
        _, rows, columns, _ = self.at["result"].shape
        real = matrix.unflatten(0, self.grid)[:, :rows, :columns]
        self.at["result"].copy_(real if addend is None else real + addend)

    def _true_product(self) -> Tensor:
        product = self.at["value"].T.to(self.wide)
        return product if self.shrinkage is None else product / self.shrinkage.square()

    def _standardise(self, x: Tensor) -> tuple[Tensor, Tensor]:
        centred = x - x.mean(-1, True)
        centred -= centred.mean(-1, True)  # the mean of an off-centre token was rounded coarsely
        scale = (centred.square().mean(-1, True) + self.problem.eps).rsqrt()
        return centred.mul_(scale), scale

    def _normalise(self, x: Tensor) -> Tensor:
        y, _ = self._standardise(x)
        if "weight" in self.at:
            y *= self.at["weight"]
        return y.add_(self.at["bias"]) if "bias" in self.at else y

    def _differentiate_norm(self, x: Tensor, dy: Tensor) -> Tensor:
        (standard, scale), dy = self._standardise(x), dy.to(self.wide)
        # An off-centre channel's terms are large, and nearly cancel.
        self.at["dweight"].copy_((dy * standard).sum(0, dtype=torch.float64))
        self.at["dbias"].copy_(dy.sum(0, dtype=torch.float64))
        dx = dy * self.at["weight"] if "weight" in self.at else dy
        return (dx - dx.mean(-1, True) - standard * (dx * standard).mean(-1, True)).mul_(scale)

    def _biased(self, matrix: str, name: str) -> Tensor:
        result, bias = self.at[matrix].to(self.wide, copy=True), self.at.get(name)
        return result if bias is None else result.add_(bias[:, None] if self.is_planar else bias)

    def _value(self) -> Tensor:
        value = self._biased("value", "bias")
        if (means := self.at.get("means")) is not None:
            value.unflatten(0, (len(means), -1)).add_(means.unsqueeze(1))
        return value

    def _evaluate(self) -> Tensor:
        result, activation = self._value(), self.problem.activation
        if activation == Activation.RELU:
            result.relu_()
        elif activation != Activation.NO_ACTIVATION:
            gate = self._biased("gate", "gate_bias")
            if activation == Activation.SILU:
                result *= gate
            result *= gate.sigmoid_()
        if self.shrinkage is not None:
            result *= self.shrinkage
        return self._kept(result)

    def _derivatives(self) -> tuple[Tensor | None, Tensor | None]:
        """By the value, where that is not 1, and by the gate."""
        activation = self.problem.activation
        if activation == Activation.NO_ACTIVATION:
            return self.keep, None
        value = self._value()
        if activation == Activation.RELU:
            return value > 0, None
        gate = self._biased("gate", "gate_bias")
        factor = gate.sigmoid()
        slope = factor * (1 - factor)
        if activation == Activation.SILU:
            factor, slope = gate * factor, gate * slope + factor
        return self._kept(factor), self._kept(value.mul_(slope))

    def _kept(self, matrix: Tensor) -> Tensor:
        keep = self.keep
        return matrix if keep is None else matrix.mul_(keep).masked_fill_(keep == 0, 0)

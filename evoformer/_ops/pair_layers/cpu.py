"""The stages in plain PyTorch, which round where the kernels do. stages.Stages documents each."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from evoformer._ops.pair_layers.abi import Activation
from evoformer._ops.pair_layers.plan import Grid
from evoformer._ops.pair_layers.stages import Gated, Norm, wide
from evoformer._torch.placement import Place

_WEIGHT_OF_PADDING = 2.0**-30


class TorchStages:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._device, self._wide = device, wide(dtype)
        self.dtype = dtype
        self.place: Place | None = None

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self._device)

    def vector(self, parameter: Tensor) -> Tensor:
        return parameter.to(self._wide)

    # Most CPUs multiply 16-bit matrices slowly, and old versions of torch cannot at all.

    def product(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        result = a.to(self._wide) @ b.to(self._wide)
        return result.to(self.dtype) if out is None else out.copy_(result)

    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        total.add_(a.to(self._wide) @ b.to(self._wide))

    def batched_product(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        self.product(a, b, out)

    def sum_over_tokens(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        return torch.mm(a.T.to(self._wide), b.to(self._wide), out=out)

    def norm(self, x: Tensor, grid: Grid, norm: Norm, y: Tensor | None = None) -> Tensor:
        result = self._normalise(self._on_grid(x, grid), norm)
        return result.to(self.dtype) if y is None else y.copy_(result)

    def norm_backward(
        self, x: Tensor, grid: Grid, norm: Norm, dy: Tensor, dout: Tensor | None, dx: Tensor
    ) -> tuple[Tensor, Tensor]:
        gradient, dweight, dbias = self._differentiate_norm(self._on_grid(x, grid), norm, dy)
        _leave_grid(gradient, grid, dout, dx)
        return dweight, dbias

    def plane_norm(self, planes: Tensor, norm: Norm, y: Tensor) -> None:
        y.copy_(self._normalise(self._true_product(planes, norm), norm).T)

    def plane_norm_backward(self, planes: Tensor, norm: Norm, dy: Tensor) -> tuple[Tensor, Tensor]:
        x = self._true_product(planes, norm)
        gradient, dweight, dbias = self._differentiate_norm(x, norm, dy.T)
        if norm.shrinkage is not None:
            gradient /= norm.shrinkage
            # A masked token's meets only edges that are zero, and must stay finite to vanish there.
            largest = torch.finfo(self.dtype).max
            gradient = gradient.where(x.any(1, True), gradient.clamp(-largest, largest))
        dy.copy_(gradient.T)
        return dweight, dbias

    def centre(self, values: Tensor, grid: Grid, mask: Tensor | None) -> Tensor:
        by_row = values.view(-1, grid.columns, values.shape[1])
        weights = values.new_ones(by_row.shape[:2], dtype=self._wide)
        if mask is not None:
            kept = mask if mask.dtype is torch.bool else mask.clamp(max=0).exp2()
            weights = weights.mul_(kept.flatten(0, 1)).clamp_(min=_WEIGHT_OF_PADDING)
        means = (weights / weights.sum(1, True)).unsqueeze(1) @ by_row.to(self._wide)
        by_row.sub_(means)
        return means.squeeze(1).to(self.dtype)

    def gate(self, gated: Gated, y: Tensor) -> None:
        y.copy_(self._evaluate(gated))

    def gate_backward(
        self, gated: Gated, dy: Tensor, dvalue: Tensor, dgate: Tensor | None, y: Tensor | None
    ) -> None:
        by_value, by_gate = self._derivatives(gated)
        result = None if y is None else self._evaluate(gated)
        dy = dy.to(self._wide, copy=True)  # a result may take its place
        if gated.is_planar and gated.keep is not None:
            dy.masked_fill_(gated.keep == 0, 0)  # a masked edge's gradient may have overflowed
        dvalue.copy_(dy if by_value is None else dy * by_value)
        if dgate is not None and by_gate is not None:
            dgate.copy_(dy * by_gate)
        if y is not None and result is not None:
            y.copy_(result)

    def finish(self, gated: Gated, grid: Grid, x: Tensor | None, out: Tensor) -> None:
        _leave_grid(self._evaluate(self._with_update_mask(gated, grid)), grid, x, out)

    def finish_backward(self, gated: Gated, grid: Grid, dout: Tensor, dvalue: Tensor) -> None:
        gated = self._with_update_mask(gated, grid)
        self.gate_backward(gated, self._on_grid(dout, grid), dvalue, gated.gate, None)

    def _with_update_mask(self, gated: Gated, grid: Grid) -> Gated:
        mask = gated.update_mask
        return gated if mask is None else gated._replace(keep=self._on_grid(mask, grid))

    def _on_grid(self, stream: Tensor, grid: Grid) -> Tensor:
        _, rows, columns, channels = stream.shape
        padding = 0, 0, 0, grid.columns - columns, 0, grid.rows - rows
        return pad(stream.to(self._wide), padding).reshape(-1, channels)

    def _true_product(self, planes: Tensor, norm: Norm) -> Tensor:
        product = planes.T.to(self._wide)
        return product if norm.shrinkage is None else product / norm.shrinkage.square()

    def _normalise(self, x: Tensor, norm: Norm) -> Tensor:
        y, _ = _standardise(x, norm)
        if norm.weight is not None:
            y *= norm.weight
        return y if norm.bias is None else y.add_(norm.bias)

    def _differentiate_norm(
        self, x: Tensor, norm: Norm, dy: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        standard, scale = _standardise(x, norm)
        dy = dy.to(self._wide)
        dx = dy if norm.weight is None else dy * norm.weight
        dx = dx - dx.mean(-1, True) - standard * (dx * standard).mean(-1, True)
        return dx.mul_(scale), (dy * standard).sum(0), dy.sum(0)

    def _biased(self, matrix: Tensor | None, bias: Tensor | None, is_planar: bool) -> Tensor:
        assert matrix is not None
        result = matrix.to(self._wide, copy=True)
        return result if bias is None else result.add_(bias[:, None] if is_planar else bias)

    def _value(self, gated: Gated) -> Tensor:
        value = self._biased(gated.value, gated.bias, gated.is_planar)
        if gated.means is not None:
            value.unflatten(0, (len(gated.means), -1)).add_(gated.means.unsqueeze(1))
        return value

    def _evaluate(self, gated: Gated) -> Tensor:
        result = self._value(gated)
        if gated.activation == Activation.RELU:
            result.relu_()
        elif gated.activation != Activation.NO_ACTIVATION:
            gate = self._biased(gated.gate, gated.gate_bias, gated.is_planar)
            if gated.activation == Activation.SILU:
                result *= gate
            result *= gate.sigmoid_()
        if gated.shrinkage is not None:
            result *= gated.shrinkage
        return _kept(result, gated.keep)

    def _derivatives(self, gated: Gated) -> tuple[Tensor | None, Tensor | None]:
        """By the value, where that is not 1, and by the gate."""
        if gated.activation == Activation.NO_ACTIVATION:
            return gated.keep, None
        value = self._value(gated)
        if gated.activation == Activation.RELU:
            return value > 0, None
        gate = self._biased(gated.gate, gated.gate_bias, gated.is_planar)
        factor = gate.sigmoid()
        slope = factor * (1 - factor)
        if gated.activation == Activation.SILU:
            factor, slope = gate * factor, gate * slope + factor
        return _kept(factor, gated.keep), _kept(value.mul_(slope), gated.keep)


def _standardise(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    centred = x - x.mean(-1, True)
    centred -= centred.mean(-1, True)  # the mean of an off-centre token was rounded coarsely
    scale = (centred.square().mean(-1, True) + norm.eps).rsqrt()
    return centred.mul_(scale), scale


def _kept(matrix: Tensor, keep: Tensor | None) -> Tensor:
    return matrix if keep is None else matrix.mul_(keep).masked_fill_(keep == 0, 0)


def _leave_grid(matrix: Tensor, grid: Grid, addend: Tensor | None, stream: Tensor) -> None:
    _, rows, columns, _ = stream.shape
    real = matrix.unflatten(0, tuple(grid))[:, :rows, :columns]
    stream.copy_(real if addend is None else real + addend)

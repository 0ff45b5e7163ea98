"""The stages on a GPU: our kernels, and torch's matrix products. stages.Stages documents each."""

import torch
from torch import Tensor

from evoformer._ops.pair_layers.abi import Problem, Stage
from evoformer._ops.pair_layers.long_sums import safe_parts
from evoformer._ops.pair_layers.plan import Grid, Step, plan_step
from evoformer._ops.pair_layers.stages import Gated, Norm, aligned
from evoformer._ops.pair_layers.units import FUSED_CHANNELS, FUSED_TF32_CHANNELS, fuses
from evoformer._torch import plans, precision
from evoformer._torch.placement import Place
from evoformer.archs.families import FAMILIES, Family
from evoformer.archs.gpus import Version
from evoformer.runtime import devices
from evoformer.runtime.abi import Stream
from evoformer.runtime.plan import dense_strides

_FLOAT32 = torch.float32
_AMPERE = Version(8, 0)
_WIDENED_PARTS = 16
_POSITIONS = {name: position for position, name in enumerate(Problem.operands)}
# Since torch 2.8.
_HAS_WIDE_PRODUCTS = "dtype" in torch.ops.aten.mm.overloads()


def operand_addresses(**addresses: int) -> tuple[int, ...]:
    """In the order of Problem.operands."""
    ordered = [0] * len(_POSITIONS)
    for name, address in addresses.items():
        ordered[_POSITIONS[name]] = address
    return tuple(ordered)


class KernelStages:
    def __init__(self, place: Place, dtype: torch.dtype) -> None:
        self._ordinal, self._stream, self._allocate = place
        self.place: Place | None = place
        self.dtype = dtype

    def family(self) -> Family | None:
        module = devices.device(self._ordinal).selection.module
        return None if module is None else FAMILIES[module.family]

    def has_fused_kernels(self, channels: int, is_training: bool) -> bool:
        family = self.family()
        if family is None or not fuses(family):
            return False
        if self.dtype is not _FLOAT32:
            return channels in FUSED_CHANNELS
        is_tf32 = bool(precision.flags(_FLOAT32))
        return is_tf32 and channels in FUSED_TF32_CHANNELS and not is_training

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return self._allocate(shape, dense_strides(shape), dtype or self.dtype)

    def vector(self, parameter: Tensor) -> Tensor:
        return aligned(parameter if parameter.dtype is _FLOAT32 else parameter.float())

    def product(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        first, *others = safe_parts(len(b), len(a) * b.shape[1])
        if not others:
            return torch.mm(a, b, out=out)
        out = torch.mm(a[:, first], b[first], out=out)
        self.add_product(out, a[:, first.stop :], b[first.stop :])
        return out

    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        if total.dim() == 2:
            for part in safe_parts(len(b), total.numel()):
                total.addmm_(a[:, part], b[part])
        elif self._multiplies_batches():
            total.baddbmm_(a, b.expand(len(a), *b.shape))
        else:
            total.add_(a @ b)

    def batched_product(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        if self._multiplies_batches():
            out.baddbmm_(a, b, beta=0)
            return
        # A few at a time keep the float32 copies small.
        for left, right, result in zip(
            *(t.chunk(_WIDENED_PARTS) for t in (a, b, out)), strict=True
        ):
            result.copy_(torch.bmm(left.float(), right.float()))

    def sum_over_tokens(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        first, *others = safe_parts(len(b), a.shape[1] * b.shape[1])
        if not others:
            return self._wide_product(a.T, b, out)
        out = self._wide_product(a[first].T, b[first], out)
        for part in others:
            out += self._wide_product(a[part].T, b[part])
        return out

    def norm(self, x: Tensor, grid: Grid, norm: Norm, y: Tensor | None = None) -> Tensor:
        y = self.empty(grid.tokens(), x.shape[-1]) if y is None else y
        step = Step(Stage.NORM, False, grid, eps=norm.eps)
        self._launch(step, x=x, y=y, weight=norm.weight, bias=norm.bias)
        return y

    def norm_backward(
        self, x: Tensor, grid: Grid, norm: Norm, dy: Tensor, dout: Tensor | None, dx: Tensor
    ) -> tuple[Tensor, Tensor]:
        step = Step(Stage.NORM, True, grid, eps=norm.eps)
        return self._launch_with_sums(step, x.shape[-1], norm, x=x, dy=dy, dout=dout, result=dx)

    def plane_norm(self, planes: Tensor, norm: Norm, y: Tensor) -> None:
        step = Step(Stage.PLANE_NORM, False, is_planar=True, eps=norm.eps)
        parameters = {"weight": norm.weight, "bias": norm.bias}
        self._launch(step, value=planes, y=y, shrinkage=norm.shrinkage, **parameters)

    def plane_norm_backward(self, planes: Tensor, norm: Norm, dy: Tensor) -> tuple[Tensor, Tensor]:
        step = Step(Stage.PLANE_NORM, True, is_planar=True, eps=norm.eps)
        return self._launch_with_sums(step, len(planes), norm, value=planes, dy=dy, dvalue=dy)

    def centre(self, values: Tensor, grid: Grid, mask: Tensor | None) -> Tensor:
        means = self.empty(grid.batch * grid.rows, values.shape[1])
        self._launch(Step(Stage.CENTRE, False, grid), y=values, mask=mask, means=means)
        return means

    def gate(self, gated: Gated, y: Tensor) -> None:
        self._launch_gated(Stage.GATE, False, None, gated, y=y)

    def gate_backward(
        self, gated: Gated, dy: Tensor, dvalue: Tensor, dgate: Tensor | None, y: Tensor | None
    ) -> None:
        self._launch_gated(Stage.GATE, True, None, gated, dy=dy, dvalue=dvalue, dgate=dgate, y=y)

    def finish(self, gated: Gated, grid: Grid, x: Tensor | None, out: Tensor) -> None:
        self._launch_gated(Stage.FINISH, False, grid, gated, x=x, result=out)

    def finish_backward(self, gated: Gated, grid: Grid, dout: Tensor, dvalue: Tensor) -> None:
        gradients = {"dout": dout, "dvalue": dvalue, "dgate": gated.gate}
        self._launch_gated(Stage.FINISH, True, grid, gated, **gradients)

    def plan(self, step: Step, **operands: Tensor | None) -> plans.CachedPlan:
        """Only the operands' layouts count."""
        gpu = devices.device(self._ordinal)
        return plans.CachedPlan(plan_step(gpu, step, plans.describe(**operands)))

    def _is_ampere_or_later(self) -> bool:
        return devices.device(self._ordinal).capability >= _AMPERE

    def _multiplies_batches(self) -> bool:
        # cuBLAS refuses batches of bfloat16 on Pascal, and before 12.3 on Volta. Up to Turing it
        # has no tensor cores for them either.
        return self.dtype is not torch.bfloat16 or self._is_ampere_or_later()

    def _wide_product(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        if self.dtype is _FLOAT32:
            return torch.mm(a, b, out=out)
        can_widen = _HAS_WIDE_PRODUCTS and a.is_cuda and self._is_ampere_or_later()
        if can_widen and not precision.sums_in_float16(self.dtype):
            return torch.mm(a, b, _FLOAT32, out=out)
        return torch.mm(a, b).float() if out is None else out.copy_(torch.mm(a, b))

    def _launch_gated(
        self,
        stage: Stage,
        is_backward: bool,
        grid: Grid | None,
        gated: Gated,
        **rest: Tensor | None,
    ) -> None:
        if gated.means is not None and gated.value is not None:
            grid = Grid(1, len(gated.means), len(gated.value) // len(gated.means))
        step = Step(stage, is_backward, grid, gated.is_planar, gated.activation)
        masks = {"keep": gated.keep, "update_mask": gated.update_mask, "shrinkage": gated.shrinkage}
        biases = {"bias": gated.bias, "gate_bias": gated.gate_bias, "means": gated.means}
        self._launch(step, value=gated.value, gate=gated.gate, **masks, **biases, **rest)

    def _launch_with_sums(
        self, step: Step, channels: int, norm: Norm, **operands: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        dweight, dbias = self.empty(channels, dtype=_FLOAT32), self.empty(channels, dtype=_FLOAT32)
        operands |= {"weight": norm.weight, "shrinkage": norm.shrinkage}
        self._launch(step, dweight=dweight, dbias=dbias, **operands)
        return dweight, dbias

    def _launch(self, step: Step, **operands: Tensor | None) -> None:
        addresses = [0] * len(_POSITIONS)
        layouts = []
        for name, tensor in operands.items():
            if tensor is not None:
                addresses[_POSITIONS[name]] = tensor.data_ptr()
                layouts.append((name, tensor.shape, tensor.stride(), tensor.dtype))
        key = plan_step, self._ordinal, step, *layouts
        plan = plans.cache.get(key) or plans.keep(key, self.plan(step, **operands))
        plan.launch(self._stream, self._allocate, tuple(addresses))


class Rehearsal(KernelStages):
    """Plans, allocates and checks every step, but runs none."""

    def __init__(self, place: Place, dtype: torch.dtype) -> None:
        super().__init__((place[0], Stream.REHEARSAL, place[2]), dtype)

    def product(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        return self.empty(len(a), b.shape[1]) if out is None else out

    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        pass

    def batched_product(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        pass

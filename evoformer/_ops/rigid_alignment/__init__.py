"""Turns and shifts each sample of `moving` to lie nearest to `fixed`, by weighted least squares.

It is for the models' samplers. An SVD would make the host wait, and torch's other operations would
take seventy kernels.
"""

import ctypes
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from evoformer._ops.op import KernelSet, PredictionOp, Trial, Values, unit
from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import Shape
from evoformer.runtime.abi import StepProblem, Type


class Problem(StepProblem):
    step = "rigid_alignment"
    operands = ("moving", "fixed", "weights", "result")

    _fields_ = (("samples", ctypes.c_int64), ("atoms", ctypes.c_int64))


class Options(NamedTuple):
    """It has none."""


class RigidAlignment(PredictionOp):
    name = function = "rigid_alignment"
    inputs = needs = ("moving", "fixed", "weights")
    options_type = Options
    gradients = {"": ("moving", "fixed")}
    is_counted, stands_for = False, "alignment"

    def check(self, arguments: Any, options: Options, is_on_gpu: bool) -> bool:
        for name, argument in arguments.items():
            if argument.type is not Type.F32:
                raise TypeError(f"{name} is {argument.dtype}. Cast it to float32.")
        moving, fixed, weights = (arguments[name].shape for name in self.inputs)
        if len(weights) != 2 or not moving == fixed == (*weights, 3):
            raise ValueError(
                f"moving, fixed and weights have shapes {list(moving)}, {list(fixed)} and "
                f"{list(weights)}. Give two of [samples, atoms, 3], and one of [samples, atoms]."
            )
        return True

    def results(self, arguments: Any, options: Options) -> Mapping[str, tuple[Shape, Type]]:
        return {"out": (arguments["moving"].shape, Type.F32)}

    def forward(self, r: Recorder, views: Any, options: Options, is_saving: bool) -> Views:
        out = r.empty(Type.F32, *views["moving"].shape)
        if out.size:
            reads = {name: r.contiguous(views[name]) for name in self.inputs}
            r.launch(Problem(*out.shape[:2]), reads, {"result": out})
        return {"out": out}

    def formula(self, xp: Any, options: Options, **inputs: Any) -> Any:
        shares = (inputs["weights"] / inputs["weights"].sum(1)[:, None])[..., None]
        start, end = ((inputs[name] * shares).sum(1)[:, None] for name in ("moving", "fixed"))
        moving, fixed = inputs["moving"] - start, inputs["fixed"] - end
        # An SVD would raise at NaNs, which the centres carry to the result anyway.
        left, _, right = xp.linalg.svd(xp.nan_to_num(moving.mT @ (fixed * shares)))
        sign = xp.linalg.det(left @ right)[:, None, None]  # -1 for a mirror
        rotation = left[..., :2] @ right[:, :2] + sign * left[..., 2:] @ right[:, 2:]
        return moving @ rotation + end

    def trials(self, element: Type, is_tf32: bool, is_brief: bool) -> Iterator[Trial]:
        if element is Type.F32:
            points, weights = Values((2, 600, 3), element, 10, 5), Values((2, 600), element, 0.2, 1)
            inputs = {"moving": points, "fixed": points, "weights": weights}
            yield Trial("600 atoms", inputs, Options(), has_gradients=False)


OP = RigidAlignment()
_UNIT = unit(OP.name, f"{OP.name}/kernels.cu", ("align",))
KERNELS = KernelSet(OP.name, (Problem,), lambda family: [_UNIT])

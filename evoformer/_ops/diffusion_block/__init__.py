"""A block of AlphaFold 3's diffusion transformer, over tokens. It is for prediction, in float32.

x is [batch, samples, tokens, channels], and the pair bias [batch, heads, tokens, tokens]. The
condition and the two masks have x's first three axes, of which that of the samples may be 1.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

from evoformer._ops.attention.geometry import MAX_WIDTH
from evoformer._ops.diffusion_block import passes
from evoformer._ops.diffusion_block.abi import LONGEST_LINE, VECTOR, Kernel, Problem
from evoformer._ops.layer.formulas import linear, norm, sigmoid
from evoformer._ops.op import KernelSet, Op, Trial, UnitSource, Values, unit
from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import Shape
from evoformer.archs.families import Family
from evoformer.runtime.abi import Type

_CONDITIONED = {
    "norm_weight": ("condition",),
    "scale_weight": ("channels", "condition"),
    "scale_bias": ("channels",),
    "shift_weight": ("channels", "condition"),
    "output_weight": ("channels", "condition"),
    "output_bias": ("channels",),
}
WEIGHTS = {
    **{f"{name}_weight": ("hidden", "channels") for name in ("q", "k", "v", "gate")},
    "q_bias": ("hidden",),
    "out_weight": ("channels", "hidden"),
    # The hidden units are silu(swish) * up, and in Boltz a third factor too.
    **{f"{name}_weight": ("width", "channels") for name in ("swish", "up", "factor")},
    "down_weight": ("channels", "width"),
    **{f"{half}_{name}": axes for half in passes.HALVES for name, axes in _CONDITIONED.items()},
}
_STREAMS = {
    "x": ("batch", "samples", "tokens", "channels"),
    "condition": ("batch", "samples", "tokens", "condition"),
    "bias": ("batch", "heads", "tokens", "tokens"),
    "mask": ("batch", "samples", "tokens"),  # added to each key's logits
    "update_mask": ("batch", "samples", "tokens"),  # multiplies the transition's update
}
_OPTIONAL = ("_bias", "mask", "norm_weight", "factor_weight")
_MOST_LINES = 2**29


class Options(NamedTuple):
    eps: float


class DiffusionBlock(Op):
    name = function = "diffusion_block"
    inputs = (*_STREAMS, *WEIGHTS)
    needs = tuple(name for name in inputs if not name.endswith(_OPTIONAL))
    options_type = Options
    gradients = {"": ("x",)}  # so that asking for one is an error, and not a silent zero
    constants, prepared = tuple(WEIGHTS), passes.PREPARED

    def check(self, arguments: Any, options: Options, is_on_gpu: bool) -> bool:
        sizes: dict[str, int] = {}
        for name, axes in (_STREAMS | WEIGHTS).items():
            if (argument := arguments[name]) is None:
                continue
            if argument.type is not Type.F32:
                raise TypeError(f"{name} is {argument.dtype}. A diffusion block takes float32.")
            fits = len(argument.shape) == len(axes)
            for index, axis in enumerate(axes if fits else ()):
                size = argument.shape[index]
                fits &= sizes.setdefault(axis, size) == size or (axis == "samples" and size == 1)
            if not fits:
                raise ValueError(
                    f"{name} has shape {list(argument.shape)}, but must be [{', '.join(axes)}], "
                    f"where {sizes}."
                )
        _check_limits(sizes)
        return True

    def results(self, arguments: Any, options: Options) -> Mapping[str, tuple[Shape, Type]]:
        return {"out": (arguments["x"].shape, Type.F32)}

    def prepare(self, r: Recorder, views: Views) -> Views:
        return passes.prepare(r, views)

    def forward(self, r: Recorder, views: Any, options: Options, is_saving: bool) -> Views:
        if not views["x"].size:
            return {"out": r.empty(Type.F32, *views["x"].shape)}
        return {"out": passes.Forward(r, views, options.eps).record()}

    def backward(self, r: Recorder, views: Views, options: Options, wanted: set[str]) -> NoReturn:
        raise NotImplementedError(
            "evoformer diffusion_block is for prediction, and has no gradient. To train, run the "
            "model's own block."
        )

    def formula(self, xp: Any, options: Options, **inputs: Any) -> Any:
        x, condition = inputs["x"], inputs["condition"]

        def conditioned(half: str) -> tuple[Any, Any]:
            s = norm(xp, inputs, f"{half}_norm", condition, options.eps)
            scale, shift = (linear(inputs, f"{half}_{name}", s) for name in ("scale", "shift"))
            y = sigmoid(xp, scale) * norm(xp, {}, "", x, options.eps) + shift
            return y, sigmoid(xp, linear(inputs, f"{half}_output", condition))

        y, gate = conditioned("attention")
        by_head = (*x.shape[:3], inputs["bias"].shape[1], -1)
        q, k, v = (linear(inputs, name, y).reshape(by_head) for name in "qkv")
        logits = xp.einsum("bsihd,bsjhd->bshij", q, k) / math.sqrt(q.shape[-1])
        logits = logits + inputs["bias"][:, None]
        if "mask" in inputs:
            logits = logits + inputs["mask"][:, :, None, None]
        weights = xp.exp(logits - xp.amax(logits, axis=-1, keepdims=True))
        weights = weights / xp.sum(weights, axis=-1, keepdims=True)
        attended = xp.einsum("bshij,bsjhd->bsihd", weights, v).reshape(*x.shape[:3], -1)
        x = x + gate * linear(inputs, "out", attended * sigmoid(xp, linear(inputs, "gate", y)))

        y, gate = conditioned("transition")
        swish = linear(inputs, "swish", y)
        hidden = swish * sigmoid(xp, swish) * linear(inputs, "up", y)
        if "factor_weight" in inputs:
            hidden = hidden * linear(inputs, "factor", y)
        if "update_mask" in inputs:
            gate = gate * inputs["update_mask"][..., None]
        return x + gate * linear(inputs, "down", hidden)

    def trials(self, element: Type, is_tf32: bool, is_brief: bool) -> Iterator[Trial]:
        if element is not Type.F32:
            return
        sizes = {"batch": 1, "samples": 2, "tokens": 21, "heads": 2, "condition": 24}
        sizes |= {"channels": 40, "hidden": 32, "width": passes.SHORTEST_SPLIT}
        inputs = {}
        for name, axes in (_STREAMS | WEIGHTS).items():
            shape = tuple(sizes[axis] for axis in axes)
            deviation = shape[1] ** -0.5 if len(shape) == 2 else 1.0
            inputs[name] = Values(
                shape, element, deviation, dropped=0.2 if name == "mask" else None
            )
        yield Trial("21 tokens", inputs, Options(1e-5), has_gradients=False)


def _check_limits(sizes: Mapping[str, int]) -> None:
    for axis in "channels", "condition", "hidden", "width":
        if sizes[axis] % VECTOR or not 0 < sizes[axis] <= LONGEST_LINE:
            raise ValueError(
                f"the size of {axis} is {sizes[axis]}, but must be a multiple of {VECTOR} up to "
                f"{LONGEST_LINE}. Run the model's own block."
            )
    heads, hidden = sizes["heads"], sizes["hidden"]
    if heads == 0 or hidden % heads or hidden > heads * MAX_WIDTH:
        raise ValueError(
            f"q_weight's {hidden} lines do not make {heads} heads of up to {MAX_WIDTH}. Check the "
            "second axis of bias."
        )
    if sizes["batch"] * sizes["samples"] * sizes["tokens"] > _MOST_LINES:
        raise ValueError(f"x has more than {_MOST_LINES} tokens. Split the call over its samples.")


def _units(family: Family) -> list[UnitSource]:
    splits = any(map(family.has, passes.TENSOR_CORES))
    stems = [kernel.name.lower() for kernel in Kernel if splits or kernel != Kernel.MEASURE_WEIGHT]
    return [unit("diffusion_block", "diffusion_block/kernels.cu", stems, *["EVO_SPLITS"] * splits)]


OP = DiffusionBlock()
KERNELS = KernelSet(OP.name, (Problem,), _units)

"""Sums from atoms to tokens, or back, in one pass and with no atomics. It is for prediction.

Line i of the result is `addend`'s, plus weights[t] * x[rows[t]] for each t from starts[i] up to
starts[i + 1]. A row or a term that does not exist adds nothing. The result is float32.
"""

import ctypes
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from evoformer._ops.op import KernelSet, PredictionOp, Trial, UnitSource, Values, unit
from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import Shape
from evoformer.archs.families import Family
from evoformer.runtime.abi import StepProblem, Type

WIDTH = 4  # the channels are a multiple of this
_MOST = 2**30  # lines, terms, or vectors of the result
_TYPES = {"x": (Type.F32, Type.BF16, Type.F16), "rows": (Type.I32,), "starts": (Type.I32,)}


class Options(NamedTuple):
    is_rectified: bool  # x goes through a ReLU first


class Problem(StepProblem):
    step = "atom_sums"
    operands = ("x", "rows", "weights", "starts", "addend", "result")

    _fields_ = tuple(
        (name, ctypes.c_int32)
        for name in ("type", "lines", "terms", "sums", "channels", "is_rectified")
    )


class AtomSums(PredictionOp):
    name = function = "atom_sums"
    inputs = Problem.operands[:-1]
    needs = inputs[:-1]
    options_type = Options
    gradients = {"": ("x",)}
    is_counted = False

    def check(self, arguments: Any, options: Options, is_on_gpu: bool) -> bool:
        given = {name: argument for name, argument in arguments.items() if argument is not None}
        for name, argument in given.items():
            types = _TYPES.get(name, (Type.F32,))
            if argument.type not in types:
                raise TypeError(f"{name} is {argument.dtype}. Cast it to {types[0].name.lower()}.")
        x, rows, weights, starts = (given[name].shape for name in self.needs)
        if len(x) != 2 or len(rows) != 1 or weights != rows or len(starts) != 1 or starts[0] < 1:
            raise ValueError(
                "x must be [lines, channels], rows and weights [terms], and starts [sums + 1]."
            )
        shape = starts[0] - 1, x[1]
        if "addend" in given and given["addend"].shape != shape:
            raise ValueError(f"addend must have the result's shape, {list(shape)}.")
        if x[1] % WIDTH:
            raise ValueError(f"x has {x[1]} channels. Pad them to a multiple of {WIDTH}.")
        if x[0] > _MOST or rows[0] > _MOST or shape[0] * shape[1] > WIDTH * _MOST:
            raise ValueError("there are too many lines, terms or sums. Split the call.")
        return True

    def results(self, arguments: Any, options: Options) -> Mapping[str, tuple[Shape, Type]]:
        return {"out": (_shape(arguments), Type.F32)}

    def forward(self, r: Recorder, views: Any, options: Options, is_saving: bool) -> Views:
        out, element = r.empty(Type.F32, *_shape(views)), views["x"].type
        if out.size:
            x = r.contiguous(views["x"], Type.F32 if element is Type.F16 else element)
            reads = {n: r.contiguous(v) for n in self.inputs[1:] if (v := views[n]) is not None}
            problem = Problem(x.type, len(x), len(reads["rows"]), *out.shape, options.is_rectified)
            r.launch(problem, reads | {"x": x}, {"result": out})
        return {"out": out}

    def formula(self, xp: Any, options: Options, **inputs: Any) -> Any:
        x, rows, weights, starts = (inputs[name] for name in self.needs)
        terms = xp.arange(len(rows))
        shares = weights * ((starts[:-1, None] <= terms) & (terms < starts[1:, None]))
        chosen = xp.asarray(rows[:, None] == xp.arange(len(x)), dtype=x.dtype)
        return shares @ chosen @ (x * (x > 0) if options.is_rectified else x) + inputs.get(
            "addend", 0
        )

    def trials(self, element: Type, is_tf32: bool, is_brief: bool) -> Iterator[Trial]:
        if element is Type.F32:
            inputs = {"x": Values((19, 40), element), "rows": Values((30,), Type.I32, 5, 9)}
            inputs |= {"weights": Values((30,), element), "starts": Values((10,), Type.I32, 8, 15)}
            inputs |= {"addend": Values((9, 40), element)}
            yield Trial("19 atoms", inputs, Options(is_rectified=True), has_gradients=False)


def _shape(given: Any) -> Shape:
    return given["starts"].shape[0] - 1, given["x"].shape[1]


def _units(family: Family) -> Iterator[UnitSource]:
    yield unit(OP.name, f"{OP.name}/kernels.cu", ["add"])


OP = AtomSums()
KERNELS = KernelSet(OP.name, (Problem,), _units)

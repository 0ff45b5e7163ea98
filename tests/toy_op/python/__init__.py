"""(x * x) @ weight. The smallest op that has all the parts of a real one."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from evoformer._ops.squares.abi import Problem

from evoformer._ops.op import KernelSet, Op, Trial, UnitSource, Values, unit
from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import Shape, View
from evoformer.archs.families import Family
from evoformer.runtime.abi import Flag, Type


class Options(NamedTuple):
    transposed: bool  # the weight is [outputs, channels]


class Squares(Op):
    name = function = "squares"
    inputs = needs = ("x", "weight")
    options_type = Options
    gradients = {"": ("x",), "learning": ("weight",)}
    saved = ("squares",)

    def check(self, arguments: Any, options: Options, is_on_gpu: bool) -> bool:
        x, weight = arguments["x"], arguments["weight"]
        if x.type != weight.type or x.shape[1] != weight.shape[int(options.transposed)]:
            raise ValueError("x and weight do not fit. Give them one dtype, and as many channels.")
        return True

    def results(self, arguments: Any, options: Options) -> dict[str, tuple[Shape, Type]]:
        x, outputs = arguments["x"], arguments["weight"].shape[1 - options.transposed]
        return {"out": ((x.shape[0], outputs), x.type), "squares": (x.shape, x.type)}

    def forward(self, r: Recorder, views: Any, options: Options, is_saving: bool) -> Views:
        squares, weight = _square(r, views["x"]), views["weight"]
        out = r.product(squares, weight.T if options.transposed else weight)
        return {"out": out, "squares": squares}

    def backward(self, r: Recorder, views: Any, options: Options, wanted: set[str]) -> Views:
        dout, squares, weight = views["dout"], views["squares"], views["weight"]
        dsquares = r.product(dout, weight if options.transposed else weight.T)
        gradients = {"x": _square(r, views["x"], dsquares)}
        if "weight" in wanted:
            a, b = (dout, squares) if options.transposed else (squares, dout)
            gradients["weight"] = r.product(a.T, b)
        return gradients

    def formula(self, xp: Any, options: Options, **inputs: Any) -> Any:
        return inputs["x"] ** 2 @ (inputs["weight"].T if options.transposed else inputs["weight"])

    def trials(self, element: Type, is_tf32: bool, is_brief: bool) -> Iterator[Trial]:
        inputs = {"x": Values((30, 10), element), "weight": Values((10, 7), element)}
        yield Trial("30 tokens", inputs, Options(transposed=False))


def _square(r: Recorder, x: View, dout: View | None = None) -> View:
    """With dout, the gradient of x."""
    result, problem = r.empty(x.type, *x.shape), Problem(x.size, x.type, Flag.BACKWARD * bool(dout))
    if x.size:
        r.launch(problem, {"x": r.contiguous(x), "dout": dout}, {"result": result})
    return result


def _units(family: Family) -> Iterator[UnitSource]:
    for precision in "f16", "bf16", "f32":
        stems, define = ("forward", "backward"), f"EVO_TYPE={precision}"
        yield unit(f"squares_{precision}", "squares/kernels.cu", stems, define)


OP = Squares()
KERNELS = KernelSet("squares", (Problem,), _units)

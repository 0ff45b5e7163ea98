"""Attention with a mask and a pair bias."""

from collections.abc import Iterable
from typing import Any

from evoformer._ops.attention import passes, trials
from evoformer._ops.attention.abi import Problem
from evoformer._ops.attention.first_release import FIRST_RELEASE
from evoformer._ops.attention.geometry import Geometry, Options, measure_shapes
from evoformer._ops.attention.units import units_of
from evoformer._ops.op import FLOATS, Arguments, KernelSet, Op, Trial, check_broadcast
from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import Shape
from evoformer.runtime.abi import Type


class Attention(Op):
    """An int32 mask holds each row's length."""

    name = function = "attention"
    inputs = ("q", "k", "v", "bias", "mask")
    needs = ("q", "k", "v")
    options_type = Options
    gradients = {"": ("q", "k", "v"), "want_dbias": ("bias",), "want_dmask": ("mask",)}
    outputs = saved = ("out", "statistics")
    titles = {"bias": "the pair bias", "mask": "the mask"}
    schemas = (
        "(Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask, float? scale, "
        "bool heads_first, bool exact_maximum) -> (Tensor, Tensor)",
        "(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? mask, Tensor out, "
        "Tensor statistics, float? scale, bool heads_first, bool want_dbias, bool want_dmask) "
        "-> Tensor[]",
    )
    independent = ("rows", "heads")
    placed_alike = ("k", "v")
    gathered = ("bias", "mask")

    def check(self, arguments: Arguments, options: Options, is_on_gpu: bool) -> bool:
        self.measure(arguments, options)
        return True

    def measure(self, arguments: Arguments, options: Options) -> Geometry:
        q, k, v, bias, mask = [arguments[name] for name in self.inputs]
        assert q is not None and k is not None and v is not None
        if q.type not in FLOATS:
            raise TypeError(f"q is {q.dtype}. Cast q, k and v to float16, bfloat16 or float32.")
        if k.type != q.type or v.type != q.type:
            raise TypeError(
                f"q, k and v are {q.dtype}, {k.dtype} and {v.dtype}. Cast them to one dtype."
            )
        if bias is not None and bias.type not in FLOATS:
            raise TypeError(
                f"the pair bias is {bias.dtype}, but it is added to the logits. Cast it to "
                "float16, bfloat16, float32 or float64, or pass a bool tensor as the mask."
            )
        geometry = measure_shapes(q.shape, k.shape, v.shape, options.heads_first)
        if bias is not None:
            logits = geometry.per_query(geometry.keys)
            check_broadcast("the pair bias", bias.shape, logits, "[*, N, H, Lq, Lk]")
        if mask is not None:
            name, keys = ("kv_lengths", 1) if mask.type == Type.I32 else ("the mask", geometry.keys)
            axes = "[*, N, 1, 1, 1]" if keys == 1 else "[*, N, 1, 1, Lk]"
            check_broadcast(name, mask.shape, (*geometry.batch, geometry.rows, 1, 1, keys), axes)
        return geometry

    def results(self, arguments: Arguments, options: Options) -> dict[str, tuple[Shape, Type]]:
        geometry, q = self.measure(arguments, options), arguments["q"]
        assert q is not None
        out = geometry.output(options.heads_first), q.type
        return {"out": out, "statistics": (geometry.per_query(2), Type.F32)}

    def forward(self, r: Recorder, views: Any, options: Options, is_saving: bool) -> Views:
        inputs = passes.Inputs(*(views[name] for name in self.inputs))
        results = passes.forward(r, inputs, options, is_saving or options.exact_maximum)
        return dict(zip(self.outputs, results, strict=True))

    def backward(self, r: Recorder, views: Any, options: Options, wanted: set[str]) -> Views:
        inputs = passes.Inputs(*(views[name] for name in self.inputs))
        saved = views["out"], views["statistics"]
        return passes.backward(r, inputs, *saved, views["dout"], wanted, options)._asdict()

    def formula(self, xp: Any, options: Options, **inputs: Any) -> Any:
        def by_token(tensor: Any) -> Any:
            return xp.swapaxes(tensor, -3, -2) if options.heads_first else tensor

        q, k, v = (by_token(inputs[name]) for name in "qkv")
        addends = inputs.get("bias"), inputs.get("mask")
        return by_token(trials.formula(xp, q, k, v, *addends, options.scale))

    def trials(self, element: Type, is_tf32: bool, is_brief: bool) -> Iterable[Trial]:
        return trials.trials(element, is_brief)

    def last_axes(self, options: Options) -> dict[str, tuple[str, ...]]:
        middle = ("heads", "tokens") if options.heads_first else ("tokens", "heads")
        return {
            **dict.fromkeys(("q", "k", "v", "out"), ("rows", *middle, "channels")),
            **dict.fromkeys(("bias", "mask", "statistics"), ("rows", "heads", "queries", "keys")),
        }


OP = Attention()
KERNELS = KernelSet("attention", (Problem,), units_of, FIRST_RELEASE)

"""The op that each layer subclasses."""

from collections.abc import Iterator, Mapping
from typing import Any

from evoformer._ops.layer import checks
from evoformer._ops.layer.call import Call, Gradients, Options
from evoformer._ops.op import Arguments, Op, Trial, Values
from evoformer._ops.tokenwise.abi import MAX_CHANNELS, VECTOR
from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import Shape, View
from evoformer.runtime.abi import Type

Sizes = dict[str, int]

# The side needs padding, and the channels fill only part of a norm's threads.
_TRIAL_SIDE, _TRIAL_CHANNELS = 21, 72


class Layer(Op):
    needs = ("x",)
    options_type = Options

    takes_pairs: bool  # x is [*, N, N, C] and has a mask; otherwise it is [*, C]
    axes: Mapping[str, tuple[str, ...]]  # of each weight, in the order that traced programs store
    required: tuple[str, ...] = ()  # the weights that cannot be None. Each is a matrix
    origin = "C is the last axis of x"  # a sentence on where the axes' sizes come from
    # By axis that must be a multiple of VECTOR: what a message calls it, and its limit.
    vectorised: Mapping[str, tuple[str, int | None]] = {}
    # The channels that have fused kernels: in 16 bits, and in TF32.
    fused_channels: tuple[tuple[int, ...], tuple[int, ...]] = (), ()

    def __init__(self) -> None:
        super().__init__()
        self.inputs = ("x", "mask", "update_mask", *self.axes)
        self.gradients = {"": ("x",), "learning": tuple(self.axes)}
        self.exchanged = "rows" if self.takes_pairs else None

    # ---- What each layer adds

    def measure(self, shapes: Mapping[str, Shape]) -> Sizes:
        """The size of each axis but C, from the shapes of the weights that are present."""
        return {}

    def saved_results(self, x: Shape, sizes: Sizes, element: Type) -> dict[str, tuple[Shape, Type]]:
        return {}

    def record_forward(self, call: Call, is_saving: bool) -> Views:
        """Fills the call's result, and returns what it can save or keep."""
        raise NotImplementedError

    def record_backward(self, call: Call, dout: View, is_learning: bool) -> Gradients:
        """Fills the call's result with dx. If it is learning, returns the weights' gradients."""
        raise NotImplementedError

    def trial_sizes(self, channels: int, is_fused: bool) -> Sizes:
        return {}

    # ---- Checks

    def check(self, arguments: Arguments, options: Options, is_on_gpu: bool) -> bool:
        x, mask, update_mask = arguments["x"], arguments["mask"], arguments["update_mask"]
        assert x is not None
        checks.check_x(x, self.takes_pairs and options.ranks is None)
        if mask is not None:
            checks.check_mask("mask", mask, x.shape[:-1], "[*, N, N]")
        if update_mask is not None:
            checks.check_mask("update_mask", update_mask, x.shape, "the shape of x")
        refusal = self.past_limits(self._check_weights(arguments, x.shape[-1]))
        checks.check_eps(options.eps)
        is_float64 = is_on_gpu and x.type == Type.F64
        if refusal is not None and not options.is_unlimited:
            raise ValueError(refusal)
        if is_float64 and not options.is_unlimited:
            raise TypeError(
                "x is float64, which only the CPU path takes. "
                "Cast it to float32, or move it to the CPU."
            )
        return refusal is None and not is_float64

    def past_limits(self, sizes: Sizes) -> str | None:
        """Why the kernels cannot take a call. It holds on the CPU too, for trying models."""
        limits = {"C": ("the last axis of x", MAX_CHANNELS), **self.vectorised}
        for axis, (where, most) in limits.items():
            refusal = checks.check_multiple(axis, where, sizes[axis], VECTOR, most)
            if refusal is not None:
                return refusal
        return None

    def _check_weights(self, arguments: Arguments, channels: int) -> Sizes:
        shapes = self._weight_shapes(arguments)
        for name in self.axes:
            if (weight := arguments[name]) is not None:
                checks.check_float(name, weight)
        for name in self.required:
            if name not in shapes:
                raise ValueError(
                    f"{name} is None, and evoformer's {self.function} makes up no weights. "
                    f"Pass {', '.join(self.required)}."
                )
            if len(shapes[name]) != 2 or shapes[name][0] * shapes[name][1] == 0:
                raise ValueError(
                    f"{name} has shape {list(shapes[name])}, but must be "
                    f"[{', '.join(self.axes[name])}] and not empty, as nn.Linear holds it."
                )
        sizes = {"C": channels, **self.measure(shapes)}
        for name, shape in shapes.items():
            axes = self.axes[name]
            if list(shape) != [sizes[axis] for axis in axes]:
                raise ValueError(
                    f"{name} has shape {list(shape)}, but must be [{', '.join(axes)}] = "
                    f"{[sizes[axis] for axis in axes]}. {self.origin}."
                )
        return sizes

    def _weight_shapes(self, given: Arguments | Views) -> dict[str, Shape]:
        weights = [(name, given[name]) for name in self.axes]
        return {name: weight.shape for name, weight in weights if weight is not None}

    # ---- The op

    def results(
        self, arguments: Arguments | Views, options: Options
    ) -> dict[str, tuple[Shape, Type]]:
        x = arguments["x"]
        assert x is not None
        sizes = self.measure(self._weight_shapes(arguments))
        out = x.shape, x.type if options.residual else options.dtype
        return {"out": out, **self.saved_results(x.shape, sizes, options.dtype)}

    def forward(self, r: Recorder, views: Views, options: Options, is_saving: bool) -> Views:
        x = views["x"]
        assert x is not None
        if options.inplace:
            checks.check_no_overlap(x.shape, x.strides)
        if not x.size:
            results = self.results(views, options).items()
            empty = {name: r.empty(element, *shape) for name, (shape, element) in results}
            return empty | {"out": x} if options.inplace else empty
        call = self._call(r, views, options)
        saved = self.record_forward(call, is_saving)
        if options.inplace and not call.is_in_place:
            r.copy(call.whole, x)
        return {"out": x if options.inplace else call.whole, **saved}

    def backward(self, r: Recorder, views: Views, options: Options, wanted: set[str]) -> Gradients:
        x, dout = views["x"], views["dout"]
        assert x is not None and dout is not None
        if not x.size:
            given = {name: view for name, view in views.items() if view and name in wanted}
            return {name: r.fill(r.empty(v.type, *v.shape), 0) for name, v in given.items()}
        call = self._call(r, views, options)
        dout = call.read(r.cast(dout, call.output_type))
        return {"x": call.whole, **self.record_backward(call, dout, wanted != {"x"})}

    def _call(self, r: Recorder, views: Views, options: Options) -> Call:
        return Call(r, views, {name: views[name] for name in self.axes}, options, self.takes_pairs)

    def added(self, options: Options, inputs: Mapping[str, Any], update: Any) -> Any:
        """The end of a formula."""
        return update * inputs.get("update_mask", 1) + (inputs["x"] if options.residual else 0)

    def last_axes(self, options: Options) -> dict[str, tuple[str, ...]]:
        tokens = ("rows", "columns") if self.takes_pairs else ()
        return {"mask": tokens, **dict.fromkeys(("x", "update_mask", "out"), (*tokens, "channels"))}

    def trials(self, element: Type, is_tf32: bool, is_brief: bool) -> Iterator[Trial]:
        yield self._trial(element, element, _TRIAL_CHANNELS, is_fused=False)
        if is_brief:
            return
        if element is not Type.F32:
            # 16-bit products around a float32 x have kernels of their own.
            yield self._trial(element, Type.F32, _TRIAL_CHANNELS, is_fused=False)
            for channels in self.fused_channels[0]:
                yield self._trial(element, Type.F32, channels, is_fused=True)
        for channels in self.fused_channels[1] * is_tf32:
            yield self._trial(element, element, channels, is_fused=True)._replace(
                has_gradients=False
            )

    def _trial(self, element: Type, stored: Type, channels: int, is_fused: bool) -> Trial:
        sizes = {"C": channels, **self.trial_sizes(channels, is_fused)}
        inputs = {"x": Values((_TRIAL_SIDE, _TRIAL_SIDE, channels), stored)}
        if self.takes_pairs:
            inputs["mask"] = Values((_TRIAL_SIDE, _TRIAL_SIDE), Type.BOOL, dropped=0.2)
        for name, axes in self.axes.items():
            shape = tuple(sizes[axis] for axis in axes)
            is_gain = name.startswith("norm") and name.endswith("weight")
            inputs[name] = Values(shape, stored, shape[1] ** -0.5 if axes[1:] else 0.3, is_gain)
        where = self.function + " under autocast" * (stored is not element)
        options = Options(element, 1e-5, transposed=False, residual=True, bias_transposed=False)
        return Trial(f"{where}, with {channels} channels", inputs, options)

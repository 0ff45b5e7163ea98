"""AlphaFold 3's diffusion transformer, over tokens or atoms. It is for prediction, in float32.

Each weight is a stack of all the layers'. Tokens have a `condition`, and attend to all the others.
Atoms have an `atom_condition`, and attend in windows of 32 to their `keys`, where a negative index
stands for a key and a value of zeros. `pair` is the bias of each layer and head or, with a
`pair_weight`, what that projects. RF3 has layer norms over its projected queries and keys.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from evoformer._ops.diffusion_transformer import abi, formula, fused
from evoformer._ops.diffusion_transformer.forward import Forward
from evoformer._ops.diffusion_transformer.operands import TENSOR_CORES, Arithmetic, Options
from evoformer._ops.diffusion_transformer.prepare import NORMS, PREPARED, Preparation
from evoformer._ops.op import Arguments, KernelSet, PredictionOp, Trial, UnitSource, Values, unit
from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import Shape
from evoformer.archs.families import Family, Feature
from evoformer.runtime.abi import Type

_CONDITIONED = {
    "norm_weight": ("condition",),
    "scale_weight": ("channels", "condition"),
    "scale_bias": ("channels",),
    "shift_weight": ("channels", "condition"),
}
# Layer norms over all the heads' projected queries, and keys.
HEAD_NORMS = "q_norm_weight", "k_norm_weight", "q_norm_bias", "k_norm_bias"
_OF_A_LAYER = {
    **{f"{name}_weight": ("hidden", "channels") for name in ("q", "k", "v", "gate")},
    "q_bias": ("hidden",),
    **dict.fromkeys(HEAD_NORMS, ("hidden",)),
    "out_weight": ("channels", "hidden"),
    # The hidden units are silu(swish) * up, and in Boltz a third factor too.
    **{f"{name}_weight": ("width", "channels") for name in ("swish", "up", "factor")},
    "down_weight": ("channels", "width"),
    "pair_weight": ("heads", "pair"),
    **{f"{norm}_{name}": axes for norm in NORMS for name, axes in _CONDITIONED.items()},
    **{f"{half}_output_weight": ("channels", "condition") for half in NORMS[::2]},
    **{f"{half}_output_bias": ("channels",) for half in NORMS[::2]},
}
WEIGHTS = {name: ("layers", *axes) for name, axes in _OF_A_LAYER.items()}
# A condition's samples may be 1. Atoms' queries may be more than the atoms, to whole windows.
_CHANGING = {
    "x": ("batch", "samples", "tokens", "channels"),
    "condition": ("batch", "samples", "tokens", "condition"),
    "update_mask": ("batch", "tokens"),  # multiplies the transition's update
}
_CONSTANT = {
    "pair": ("batch", "queries", "keys", "pair"),
    "mask": ("batch", "windows", "keys"),  # added to the logits. Tokens have one window
    "keys": ("batch", "windows", "keys"),
    "atom_condition": _CHANGING["condition"],
}
AXES = _CHANGING | _CONSTANT | WEIGHTS
_OPTIONAL = ("_bias", "mask", "keys", "condition", "norm_weight", "factor_weight", "pair_weight")
_TYPES = {"keys": (Type.I32,), "pair": (Type.F32, Type.BF16, Type.F16)}
_MOST_TOKENS, _MOST_LINES = 2**19, 2**29


class DiffusionTransformer(PredictionOp):
    name = function = "diffusion_transformer"
    inputs = tuple(AXES)
    needs = tuple(n for n in inputs if not (n.endswith(_OPTIONAL) or n.startswith("key_")))
    options_type = Options
    gradients = {"": ("x",)}
    constants, prepared = (*_CONSTANT, *WEIGHTS), PREPARED

    def check(self, arguments: Arguments, options: Options, is_on_gpu: bool) -> bool:
        sizes = _sizes(arguments, options)
        _check_limits(sizes, arguments)
        return True

    def results(self, arguments: Any, options: Options) -> Mapping[str, tuple[Shape, Type]]:
        return {"out": (arguments["x"].shape, Type.F32)}

    def prepare(self, r: Recorder, views: Views, options: Options) -> Views:
        return Preparation(r, views, options).record()

    def forward(self, r: Recorder, views: Any, options: Options, is_saving: bool) -> Views:
        if not views["x"].size:
            return {"out": r.empty(Type.F32, *views["x"].shape)}
        factors = views["hidden_lines"].shape[1] // views["down_lines"].shape[2]
        arithmetic = Arithmetic(r, options, views["x"].shape[3], factors)
        kind = fused.BY_CHANNELS[arithmetic.channels] if arithmetic.is_fused else Forward
        return {"out": kind(r, views, options, arithmetic).record()}

    def formula(self, xp: Any, options: Options, **inputs: Any) -> Any:
        return formula.transform(xp, options, inputs)

    def trials(self, element: Type, is_tf32: bool, is_brief: bool) -> Iterator[Trial]:
        if element is not Type.F32:
            return
        common = {"layers": 2, "batch": 1, "samples": 2, "condition": 24, "windows": 1, "pair": 8}
        tokens = {"tokens": 9, "queries": 9, "keys": 9, "heads": 11, "hidden": 11 * 48}
        tokens |= {"channels": 136, "width": 264, "layers": 1}
        yield _trial("9 tokens", common | tokens, ("keys", "atom_condition", "key_"))
        if not is_brief:
            atoms = {"tokens": 19, "queries": 32, "keys": 40, "heads": 2, "hidden": 64}
            yield _trial(
                "19 atoms",
                common | atoms | {"channels": 128, "width": 48},
                ("condition", "factor_"),
            )


def _trial(where: str, sizes: Mapping[str, int], absent: tuple[str, ...]) -> Trial:
    inputs = {}
    for name, axes in AXES.items():
        shape = tuple(sizes[axis] for axis in axes)
        if name == "keys":
            values = Values(shape, Type.I32, sizes["tokens"] / 4, sizes["tokens"] / 2)
        else:
            deviation = shape[2] ** -0.5 if name in WEIGHTS and len(shape) == 3 else 1.0
            values = Values(shape, Type.F32, deviation, dropped=0.2 if name == "mask" else None)
        if not name.startswith(absent):
            inputs[name] = values
    options = Options(1e-5, sizes["heads"], False, False, False)
    return Trial(where, inputs, options, has_gradients=False)


def _sizes(arguments: Any, options: Options) -> dict[str, int]:
    has_windows = arguments["keys"] is not None
    given = [arguments[name] is not None for name in ("condition", "atom_condition")]
    if given != [not has_windows, has_windows]:
        raise ValueError("tokens need a condition, and atoms an atom_condition and keys. Give one.")
    if (arguments["key_scale_weight"] is None) != (arguments["key_shift_weight"] is None):
        raise ValueError("the keys' norm has a scale or a shift alone. Give both, or neither.")
    of_norms = [arguments[name] is not None for name in HEAD_NORMS]
    if any(of_norms) and not all(of_norms[:2]):
        raise ValueError("the heads' norms need q_norm_weight and k_norm_weight. Give both.")
    sizes = {"heads": options.heads}
    for name, axes in AXES.items():
        if (argument := arguments[name]) is None:
            continue
        types = _TYPES.get(name, (Type.F32,))
        if argument.type not in types:
            raise TypeError(f"{name} is {argument.dtype}. Cast it to {types[0].name.lower()}.")
        fits = len(argument.shape) == len(axes)
        for index, axis in enumerate(axes if fits else ()):
            size = argument.shape[index]
            fits &= sizes.setdefault(axis, size) == size or (axis == "samples" and size == 1)
        if not fits:
            raise ValueError(
                f"{name} has shape {list(argument.shape)}, but must be [{', '.join(axes)}], "
                f"where {sizes}."
            )
    tokens, windows = sizes["tokens"], sizes.get("windows", 1)
    if has_windows:
        fits = windows == -(-tokens // abi.WINDOW) and sizes["queries"] >= tokens
        fits = fits and sizes["keys"] > 0
    else:
        fits = windows == 1 and sizes["queries"] == tokens and sizes["keys"] == tokens
    if arguments["pair_weight"] is None:
        fits = fits and sizes["pair"] == sizes["layers"] * options.heads
    if not (fits and sizes["layers"] and sizes["pair"]):
        raise ValueError(f"pair, mask and keys do not suit x and the layers, where {sizes}.")
    return sizes


def _check_limits(sizes: Mapping[str, int], arguments: Arguments) -> None:
    longest = abi.LONG_LINE if arguments["key_scale_weight"] is None else abi.SHORT_LINE
    limits = {"channels": longest, "condition": abi.LONG_LINE, "hidden": abi.LONG_LINE}
    for axis, most in (limits | {"width": 2 * abi.LONG_LINE}).items():
        if sizes[axis] % abi.VECTOR or not 0 < sizes[axis] <= most:
            raise ValueError(
                f"the size of {axis} is {sizes[axis]}, but must be a multiple of {abi.VECTOR} up "
                f"to {most}. Run the model's own layers."
            )
    heads, hidden = sizes["heads"], sizes["hidden"]
    widths = abi.HEAD_WIDTHS[: 2 if arguments["keys"] is None else 1]
    if not any(hidden == heads * width for width in widths):
        raise ValueError(
            f"q_weight's {hidden} lines do not make {heads} heads of "
            f"{' or '.join(map(str, widths))}. Run the model's own layers."
        )
    tokens = sizes["tokens"]
    if tokens > _MOST_TOKENS or sizes["batch"] * sizes["samples"] * tokens > _MOST_LINES:
        raise ValueError(
            f"x has more than {_MOST_TOKENS} tokens in a sample, or {_MOST_LINES} in all. Split "
            "the call."
        )


def _units(family: Family) -> Iterator[UnitSource]:
    common = ["stage_weights", "bound_norms", "stage_bias", "condition"]
    of_lines = "normalise", "activate", "heads"
    common += [f"{stem}_{line}" for stem in of_lines for line in ("short", "long")]
    common += ["attend_narrow"]
    is_hopper = family.has(Feature.WGMMA | Feature.TMA)
    splits = any(map(family.has, TENSOR_CORES))
    extras = {"f32": {"EXACT": ["keys_short", "keys_long"], "WIDE": ["attend_wide"]}}
    if splits:
        extras["f32"]["SPLITS"] = ["measure_weights", "split"]
        extras["f16"] = {} if is_hopper else {"WIDE": ["attend_wide"]}
    for precision, more in extras.items():
        stems = [*common, *(stem for stems in more.values() for stem in stems)]
        defines = f"EVO_TYPE={precision}", *(f"EVO_{name}" for name in more)
        yield unit(f"{OP.name}_{precision}", f"{OP.name}/kernels.cu", stems, *defines)
    if is_hopper:
        stems = [f"{stem}_{n}" for stem, count in abi.HOPPER_TILINGS.items() for n in range(count)]
        stems += ["update", "normalise", "add_floats", "add_halves"]
        yield unit(f"{OP.name}_sm90", f"{OP.name}/sm90/kernels.cu", stems, "EVO_TYPE=f16")


OP = DiffusionTransformer()
KERNELS = KernelSet(
    OP.name, (abi.Weights, abi.Bias, abi.Lines, abi.Attention, abi.Projection, abi.Update), _units
)

"""What is done once for a whole prediction: the weights become operands, and the bias is staged.

The atoms' condition does not depend on the step either, so where there are windows it is projected.
"""

from typing import Any

from evoformer._ops.diffusion_transformer import abi
from evoformer._ops.diffusion_transformer.abi import UNITS, WeightKernel, Weights
from evoformer._ops.diffusion_transformer.operands import Arithmetic, Options
from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import View
from evoformer.runtime.abi import Type

NORMS = "attention", "key", "transition"
# By product: its projections, whose outputs lie side by side.
PROJECTIONS = {
    "conditioning": (
        *("attention_scale", "attention_shift", "key_scale", "key_shift", "attention_output"),
        *("transition_scale", "transition_shift", "transition_output"),
    ),
    "heads": ("q", "gate", "k", "v"),
    "out": ("out",),
    "hidden": ("swish", "up", "factor"),
    "down": ("down",),
}
PREPARED = (
    *(f"{product}_{part}" for product in PROJECTIONS for part in ("lines", "columns", "balance")),
    *("bounds", "bias", "conditioning", "moments", "keys_of_windows", "normed_columns"),
)
_BIAS_BLOCK = 2**26  # values that are projected at a time


class Preparation:
    def __init__(self, r: Recorder, views: Any, options: Options) -> None:
        self.r, self.views, self.options = r, views, options
        self.layers, _, channels = views["q_weight"].shape
        self.arithmetic = Arithmetic(r, options, channels, 3 if views["factor_weight"] else 2)
        self.bounds = r.fill(r.empty(Type.F32, self.layers, len(NORMS)), 1)
        self.units: dict[str, View] = {}  # of each projection's outputs
        self.prepared: dict[str, View | None] = dict.fromkeys(PREPARED) | {"bounds": self.bounds}

    def record(self) -> Views:
        for product in PROJECTIONS:
            self._stage(product)
            for index, norm in enumerate(NORMS if product == "conditioning" else ()):
                if units := self.units.get(f"{norm}_shift"):
                    reads = {"weight": units[:, None]}
                    self._launch(WeightKernel.BOUND_NORMS, reads, {"result": self.bounds[:, index]})
        if self.views["q_norm_weight"]:
            self.prepared["normed_columns"] = self._stage_head_norms()
        self.prepared["bias"] = self._stage_bias()
        if keys := self.views["keys"]:
            self.prepared["keys_of_windows"] = self.r.contiguous(keys)
        if (condition := self.views["atom_condition"]) and condition.size:
            operand, moments = self.arithmetic.normalise_condition(condition, self.prepared)
            weights: Any = (self.prepared[f"conditioning_{part}"] for part in ("lines", "columns"))
            sums = self.arithmetic.condition(operand, moments, *weights)
            self.prepared |= {"conditioning": sums, "moments": moments}
        return self.prepared

    def _stage(self, product: str) -> None:
        r, names = self.r, [name for name in PROJECTIONS[product] if self.views[f"{name}_weight"]]
        sources = [self._source(name) for name in names]
        sizes = [source["weight"].shape[1] for source in sources]
        channels = sources[0]["weight"].shape[2]
        lines = self.arithmetic.operand(self.layers, sum(sizes), channels)
        columns, balance = r.empty(Type.F32, UNITS + 1, self.layers, sum(sizes)), None
        if self.arithmetic.splits(channels):
            # Every layer multiplies the same condition.
            count = 1 if product == "conditioning" else self.layers
            balance = r.fill(r.empty(Type.F32, count, channels), 0)
            for source in sources:
                reads = {"weight": source["weight"], "gain": source["gain"]}
                self._launch(WeightKernel.MEASURE_WEIGHTS, reads, {"result": balance})
        places = zip(names, sources, lines.split(sizes, 1), columns.split(sizes, 2), strict=True)
        for name, source, operand, result in places:
            self._launch(
                WeightKernel.STAGE_WEIGHTS, source | {"balance": balance},
                {"operand": operand, "result": result},
                lines_step=sum(sizes), columns_pitch=columns.strides[0],
                bound=channels**0.5 if product == "conditioning" else 1,
            )  # fmt: skip
            self.units[name] = result[UNITS]
        self.units[product] = columns[UNITS]
        parts = {"lines": lines, "columns": columns, "balance": balance}
        self.prepared |= {f"{product}_{part}": view for part, view in parts.items()}

    def _stage_head_norms(self) -> View:
        """The columns of the heads' product, once its queries and keys are normalised."""
        r, hidden = self.r, self.views["q_weight"].shape[1]
        columns = r.fill(r.empty(Type.F32, abi.OFFSETS + 1, self.layers, 4 * hidden), 0)
        unused = r.empty(self.arithmetic.type, self.layers, 4 * hidden, abi.VECTOR)[:, :hidden]
        for name, part in zip(PROJECTIONS["heads"], columns.split(hidden, 2), strict=True):
            if not (gain := self.views.get(f"{name}_norm_weight")):
                r.copy(self.units[name], part[UNITS])
                scales = part[abi.SCALES]
                r.fill(scales, 1) if self.arithmetic.is_exact else r.copy(self.units[name], scales)
                continue
            # An output is the product of (gain, offset) with (standardised, 1), which is no longer
            # than a norm. So it gets its unit as a projection's does.
            pairs = r.fill(r.empty(Type.F32, self.layers, hidden, abi.VECTOR), 0)
            for index, values in enumerate((gain, self.views[f"{name}_norm_bias"])):
                if values:
                    r.copy(r.copy(values, part[abi.GAINS + index]), pairs[..., index])
            self._launch(
                WeightKernel.STAGE_WEIGHTS, {"weight": pairs},
                {"operand": unused, "result": part[: UNITS + 1]},
                lines_step=4 * hidden, columns_pitch=columns.strides[0], bound=hidden**0.5,
            )  # fmt: skip
        return columns

    def _source(self, name: str) -> dict[str, Any]:
        norm, _, kind = name.partition("_")
        gain = self.views[f"{norm}_norm_weight"] if kind in ("scale", "shift") else None
        views = {"weight": self.views[f"{name}_weight"], "bias": self.views.get(f"{name}_bias")}
        source = {
            n: view and self.r.contiguous(view) for n, view in (views | {"gain": gain}).items()
        }
        if name == "out":
            source["gain"] = self.units["v"]
        elif name == "down" and self.arithmetic.is_fused:
            source["gain"] = self.units["hidden"]
        elif name in PROJECTIONS["hidden"]:
            source["bounds"] = self.bounds[:, NORMS.index("transition")]
        elif name in PROJECTIONS["heads"]:
            has_own = name in "kv" and self.views["key_scale_weight"]
            source["bounds"] = self.bounds[:, NORMS.index("key" if has_own else "attention")]
        return source

    def _launch(self, kernel: WeightKernel, reads: Any, writes: Views, **fields: Any) -> None:
        weight, result = reads["weight"], writes["result"]
        steps = {name: reads.get(name) for name in ("weight", "gain", "bounds", "balance")}
        if kernel != WeightKernel.STAGE_WEIGHTS:
            steps["balance" if kernel == WeightKernel.MEASURE_WEIGHTS else "bounds"] = result
        fields |= {f"{n}_step": v.strides[0] * (len(v) > 1) for n, v in steps.items() if v}
        if gain := steps["gain"]:
            fields["gains"] = gain.shape[1] // weight.shape[2]
        self.r.launch(Weights(kernel, self.arithmetic.type, *weight.shape, **fields), reads, writes)

    def _stage_bias(self) -> View:
        """[batch, layers * heads, queries, keys], whose last two axes are padded and tiled."""
        r, pair, mask, weight = self.r, *(self.views[n] for n in ("pair", "mask", "pair_weight"))
        batch, queries, keys, _ = pair.shape
        if condition := self.views["atom_condition"]:
            queries = condition.shape[2]
        planes = self.layers * self.options.heads
        shape = planes, _rounded(queries, abi.WINDOW), _rounded(keys, abi.PADDED_KEYS)
        staged = r.empty(self.arithmetic.type, batch, *shape)
        window = abi.WINDOW if self.views["keys"] else queries
        mask, weight = (view and r.contiguous(view) for view in (mask, weight))
        is_whole = not weight and pair.type is not Type.F16 and _is_matrix(pair[:1])
        most = queries if is_whole else _BIAS_BLOCK // max(keys * planes, 1) + 1
        step = _rounded(max(most, 1), abi.WINDOW)
        for entry in range(batch if staged.size else 0):
            for first in range(0, queries, step):
                block = pair[entry, first : min(first + step, queries)]
                rows = len(block)
                block = (block if is_whole else r.contiguous(block, Type.F32)).view(rows * keys, -1)
                if weight:
                    block = r.product(block, weight.view(planes, -1).T)
                sizes = rows, keys, planes, window, block.strides[0]
                r.launch(
                    abi.Bias(staged.strides[1], self.arithmetic.type, block.type, *sizes),
                    {"pair": block, "mask": mask and mask[entry, first // window :]},
                    {"result": staged[entry, :, first : first + _rounded(rows, abi.WINDOW)]},
                )
        return staged


def _is_matrix(view: View) -> bool:
    """Whether its last axis is dense, and the others are one."""
    return view.size > 0 and view.strides[-1] == 1 and bool(view.try_view(-1, view.shape[-1]))


def _rounded(count: int, step: int) -> int:
    return -(-count // step) * step

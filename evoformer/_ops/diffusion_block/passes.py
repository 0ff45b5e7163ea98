"""The block as five matrix products, attention, and a kernel between each two of those.

Tensor cores multiply float16. Lines that are scaled into its range have TF32's precision, and three
products of their high and low halves have float32's. Those three are one product, thrice as long.
"""

from typing import Any, NamedTuple

from evoformer._ops.attention import passes as attention
from evoformer._ops.diffusion_block.abi import Kernel, Problem
from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import View
from evoformer.archs.families import Feature
from evoformer.runtime.abi import Type

HALVES = "attention", "transition"
# By product: its projections, whose outputs lie side by side.
PROJECTIONS = {
    "conditioning": tuple(f"{h}_{name}" for h in HALVES for name in ("scale", "shift", "output")),
    "heads": ("q", "k", "v", "gate"),
    "out": ("out",),
    "hidden": ("swish", "up", "factor"),
    "down": ("down",),
}
_PARTS = "lines", "columns", "balance"
PREPARED = tuple(f"{product}_{part}" for product in PROJECTIONS for part in _PARTS)
# In a shorter sum, float32 rounds so little that three parts would have twice its error.
SHORTEST_SPLIT = 512
TENSOR_CORES = Feature.MMA_M8N8K4, Feature.MMA_M16N8K8, Feature.MMA_M16N8K16


class _Operand(NamedTuple):
    operand: View
    scales: View


class _Product(NamedTuple):
    sums: View
    line_scales: View
    columns: View


def _count_parts(r: Recorder, channels: int) -> int:
    """Before Ampere torch has no TF32, whatever it allows."""
    if r.has(Feature.MMA_TF32) and r.precision_flags(Type.F32):
        return 1
    return 3 if channels >= SHORTEST_SPLIT and any(map(r.has, TENSOR_CORES)) else 0


def _empty_lines(r: Recorder, lines: int, channels: int) -> View:
    parts = _count_parts(r, channels)
    return r.empty(Type.F16 if parts else Type.F32, lines, max(parts, 1) * channels)


def prepare(r: Recorder, weights: Views) -> Views:
    """Each product's weights as one operand. A norm's gain goes into the weights that follow it."""
    prepared: dict[str, View | None] = {}
    for product, names in PROJECTIONS.items():
        matrices = [_projection(r, weights, name) for name in names if weights[f"{name}_weight"]]
        sizes, channels = [len(matrix["x"]) for matrix in matrices], matrices[0]["x"].shape[1]
        lines, columns = _empty_lines(r, sum(sizes), channels), r.empty(Type.F32, 3, sum(sizes))
        parts = _count_parts(r, channels)
        balance = r.fill(r.empty(Type.F32, channels), 0) if parts == 3 else None
        for matrix, size in zip(matrices, sizes, strict=True) if balance else ():
            r.launch(Problem(Kernel.MEASURE_WEIGHT, 3, size, channels), matrix, {"result": balance})
        places = map(_Operand, lines.split(sizes), columns.split(sizes, 1))
        for matrix, size, place in zip(matrices, sizes, places, strict=True):
            problem = Problem(Kernel.STAGE_WEIGHT, parts, size, channels, pitch=sum(sizes))
            r.launch(problem, matrix | {"balance": balance}, place._asdict())
        prepared |= {f"{product}_lines": lines, f"{product}_columns": columns}
        prepared[f"{product}_balance"] = balance
    return prepared


def _projection(r: Recorder, weights: Views, name: str) -> dict[str, Any]:
    half, _, kind = name.partition("_")
    gain = weights[f"{half}_norm_weight"] if kind in ("scale", "shift") else None
    views = {"x": weights[f"{name}_weight"], "gain": gain, "bias": weights.get(f"{name}_bias")}
    return {operand: view and r.contiguous(view) for operand, view in views.items()}


class Forward:
    def __init__(self, r: Recorder, views: Any, eps: float) -> None:
        self.r, self.views, self.eps = r, views, eps
        self.shape = views["x"].shape
        self.tokens, self.channels = self.shape[2:]

    def record(self) -> View:
        r, channels = self.r, self.channels
        x = r.contiguous(self.views["x"]).view(-1, channels)
        condition = self._once_if_shared(self.views["condition"])
        lines, width = condition.view(-1, condition.shape[-1]).shape
        reads = {"x": condition.view(lines, width)}
        conditioning = self._project(Kernel.CONDITION, lines, reads, "conditioning", rows=3)

        # The conditioning's columns are a scale, a shift and an output gate for each half.
        reads = {f"conditioning_{name}": view for name, view in conditioning._asdict().items()}
        fields: Any = {"condition_samples": len(x) // lines, "conditioning_pitch": 6 * channels}
        normalise = Kernel.ADD_AND_NORMALISE, len(x)

        heads = self._project(*normalise, reads | {"x": x}, "heads", **fields)
        attended = {"x": self._attend(heads)} | heads._asdict()
        update = self._project(Kernel.GATE_ATTENDED, len(x), attended, "out")
        middle, result = (r.empty(Type.F32, *x.shape) for _ in range(2))
        hidden = self._project(
            *normalise, reads | {"x": x} | update._asdict(), "hidden", middle, **fields,
            gate_column=2 * channels, scale_column=3 * channels,
        )  # fmt: skip
        update = self._project(Kernel.ACTIVATE, len(x), hidden._asdict(), "down")

        mask = self.views["update_mask"] and self._once_if_shared(self.views["update_mask"])
        self._launch(
            *normalise, channels,
            reads | {"x": middle, "update_mask": mask} | update._asdict(),
            {"result": result}, **fields,
            gate_column=5 * channels, mask_samples=len(x) // mask.size if mask else 1,
        )  # fmt: skip
        return result.view(*self.shape)

    def _once_if_shared(self, view: View) -> View:
        return self.r.contiguous(view if view.strides[1] else view[:, :1], Type.F32)

    def _project(
        self,
        kernel: Kernel,
        lines: int,
        reads: Views,
        product: str,
        result: View | None = None,
        rows: int = 1,
        **fields: int,
    ) -> _Product:
        """The kernel writes an operand, with so many rows of scales, for this product's weights."""
        r, (weights, columns, balance) = self.r, (self.views[f"{product}_{p}"] for p in _PARTS)
        channels = len(balance) if balance else weights.shape[1]
        tokens = _Operand(_empty_lines(r, lines, channels), r.empty(Type.F32, rows, lines))
        reads, writes = {**reads, "balance": balance}, tokens._asdict() | {"result": result}
        self._launch(kernel, lines, channels, reads, writes, **fields)
        sums = r.product(tokens.operand, weights.T, r.empty(Type.F32, lines, len(weights)))
        return _Product(sums, tokens.scales, columns)

    def _launch(
        self, kernel: Kernel, lines: int, channels: int, reads: Views, writes: Views, **fields: int
    ) -> None:
        sums = reads.get("sums")
        problem = Problem(
            kernel, _count_parts(self.r, channels), lines, channels, self.tokens, **fields
        )
        problem.pitch, problem.eps = sums.shape[1] if sums else 0, self.eps
        self.r.launch(problem, reads, writes)

    def _attend(self, heads: _Product) -> View:
        """The samples of a complex are attention's rows, which share its bias."""
        bias, mask, lines = self.views["bias"], self.views["mask"], len(heads.sums)
        hidden = heads.sums.shape[1] // 4
        self._launch(Kernel.UNSCALE, lines, hidden, heads._asdict(), {"result": heads.sums})
        by_head = (*self.shape[:3], bias.shape[1], -1)
        q, k, v, _ = (part.view(*by_head) for part in heads.sums.chunk(4, 1))
        inputs = attention.Inputs(q, k, v, bias[:, None], mask and mask[:, :, None, None])
        return attention.forward(self.r, inputs)[0].view(lines, hidden)

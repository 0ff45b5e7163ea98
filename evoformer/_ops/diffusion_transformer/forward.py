"""A layer as four matrix products, with attention or a kernel on whole lines between each two."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from evoformer._ops.diffusion_transformer import abi, hopper
from evoformer._ops.diffusion_transformer.abi import LineKernel, Lines
from evoformer._ops.diffusion_transformer.operands import Arithmetic, Options
from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import View
from evoformer.runtime.abi import Type

# Several layers' conditioning is one product, while it is small enough to stay in L2.
_CONDITIONING_BYTES = 2**24


class Product(NamedTuple):
    sums: View
    line_scales: View | None
    columns: View

    def part(self, start: int, stop: int) -> "Product":
        return self._replace(sums=self.sums[:, start:stop], columns=self.columns[:, start:stop])


class Forward:
    def __init__(self, r: Recorder, views: Any, options: Options, arithmetic: Arithmetic) -> None:
        self.r, self.views, self.options, self.arithmetic = r, views, options, arithmetic
        self.batch, self.samples, self.tokens, self.channels = views["x"].shape
        self.x = r.contiguous(views["x"]).view(-1, self.channels)
        self.result = r.empty(Type.F32, *self.x.shape)
        self.update_mask = views["update_mask"] and r.contiguous(views["update_mask"])
        # The conditioning has a scale and a shift for each norm, and a gate for each half.
        self.norm_count = views["conditioning_columns"].shape[2] // self.channels // 2 - 2

    def record(self) -> View:
        c, split = self.channels, 2 * self.norm_count * self.channels
        pending: Views = {}
        for layer, conditioning in enumerate(self._conditioning()):
            norms, gates = conditioning.part(0, split), conditioning.part(split, split + c)
            heads = self._normalise(layer, "heads", pending, norms)
            if normed := self.views["normed_columns"]:
                heads = list(
                    map(self._normalise_heads, heads, normed[:, layer].chunk(len(heads), 1))
                )
            pending = self._gated(self._project_out(layer, self._attend(layer, heads)), gates)
            norms = conditioning.part(split + c, split + 3 * c)
            (hidden,) = self._normalise(layer, "hidden", pending, norms)
            gates = conditioning.part(split + 3 * c, split + 4 * c)
            pending = self._gated(self._project_down(layer, hidden), gates)
            pending = {**pending, "update_mask": self.update_mask}
        self._add(pending)
        return self.result.view(*self.views["x"].shape)

    def _conditioning(self) -> Iterator[Product]:
        sums, moments = self.views["conditioning"], self.views["moments"]
        weights, columns = self.views["conditioning_lines"], self.views["conditioning_columns"]
        layers, width, _ = weights.shape
        step = layers
        if is_changing := sums is None:
            condition = self.views["condition"]
            operand, moments = self.arithmetic.normalise_condition(condition, self.views)
            step = max(
                _CONDITIONING_BYTES // (len(operand) * width * self.arithmetic.type.bytes), 1
            )
        for layer in range(layers):
            if is_changing and layer % step == 0:
                group = slice(layer, layer + step)
                sums = self.arithmetic.condition(
                    operand, moments, weights[group], columns[:, group]
                )
            yield Product(sums.split(width, 1)[layer % step], moments, columns[:, layer])

    def _add(self, pending: Views) -> None:
        reads = {"x": self.x, **pending}
        self._launch(LineKernel.NORMALISE, self.channels, reads, {"result": self.result})

    def _gated(self, update: Views, gates: Product) -> Views:
        conditioning = {"gates": gates.sums, "gate_columns": gates.columns}
        return {**update, **conditioning, "moments": gates.line_scales}

    def _weights(self, product: str, layer: int) -> tuple[View, View, View | None]:
        lines, columns, balance = (
            self.views[f"{product}_{part}"] for part in ("lines", "columns", "balance")
        )
        return lines[layer], columns[:, layer], balance and balance[layer]

    def _normalise(self, layer: int, product: str, pending: Views, norms: Product) -> list[Product]:
        """Adds any pending update to x, and gives a product for each norm."""
        weights, columns, balance = self._weights(product, layer)
        count, lines = norms.sums.shape[1] // (2 * self.channels), len(self.x)
        operand = self.arithmetic.operand(count, lines, self.channels)
        scales = balance and self.r.empty(Type.F32, count, lines)
        bounds = self.views["bounds"][layer, 0 if product == "heads" else 2 :]
        reads = {"x": self.x, "balance": balance, "bounds": bounds, **pending}
        reads |= {"norms": norms.sums, "norm_columns": norms.columns, "moments": norms.line_scales}
        writes = {"operand": operand, "scales": scales, "result": self.result if pending else None}
        self._launch(
            LineKernel.NORMALISE, self.channels, reads, writes, key_norm=self._key_norm(count),
            is_parallel=self.options.is_parallel and product == "hidden",
        )  # fmt: skip
        self.x = self.result if pending else self.x
        sums = self.arithmetic.project(operand, weights.view(count, -1, weights.shape[-1]))
        return [
            Product(sums[index], scales and scales[index], part)
            for index, part in enumerate(columns.chunk(count, 1))
        ]

    def _key_norm(self, count: int) -> int:
        kind = abi.KEY_NORM_OF_QUERIES if self.options.is_chained else abi.KEY_NORM_OF_X
        return kind if count > 1 else abi.NO_KEY_NORM

    def _normalise_heads(self, heads: Product, columns: View) -> Product:
        hidden = self.views["normed_columns"].shape[2] // 4
        reads, sums = heads._asdict() | {"norm_columns": columns}, heads.sums
        self._launch(LineKernel.HEADS, hidden, reads, {"result": sums}, lines=sums.size // hidden)
        return Product(sums, None, columns)

    def _attend(self, layer: int, heads: list[Product]) -> View:
        r, arithmetic, count = self.r, self.arithmetic, self.options.heads
        hidden = heads[0].sums.shape[1] * len(heads) // 4
        queries, keys = heads[0].part(0, 2 * hidden), heads[-1].part(-2 * hidden, 4 * hidden)
        staged = keys.sums
        if arithmetic.is_exact:
            kind, parts = (Type.F16, 4) if arithmetic.has_tensor_cores else (Type.F32, 2)
            staged = r.empty(kind, len(self.x), parts * hidden)
            self._launch(LineKernel.KEYS, 2 * hidden, keys._asdict(), {"result": staged})
        bias = self.views["bias"][:, layer * count : (layer + 1) * count]
        indices = self.views["keys_of_windows"]
        problem = abi.Attention(
            bias.strides[0], arithmetic.type, self.batch, self.samples, self.tokens,
            indices.shape[2] if indices else self.tokens, count, hidden // count,
            queries.sums.strides[0], queries.columns.strides[0], staged.strides[0],
            hopper.tiling("attend"), math.log2(math.e) / math.sqrt(hidden // count),
        )  # fmt: skip
        reads = {"keys": staged, "key_units": keys.columns[abi.UNITS], "bias": bias}
        attended = r.empty(arithmetic.type, len(self.x), hidden)
        r.launch(problem, queries._asdict() | reads | {"indices": indices}, {"result": attended})
        return attended

    def _project_out(self, layer: int, attended: View) -> Views:
        weights, columns, balance = self._weights("out", layer)
        if balance:
            return self._project(LineKernel.SPLIT, {"x": attended}, weights, columns, balance)
        return self._update(attended, weights, None, columns)

    def _project_down(self, layer: int, hidden: Product) -> Views:
        return self._project(LineKernel.ACTIVATE, hidden._asdict(), *self._weights("down", layer))

    def _project(
        self, kernel: LineKernel, reads: Views, weights: View, columns: View, balance: View | None
    ) -> Views:
        """The kernel writes an operand whose lines each have a scale of their own."""
        lines, channels = len(self.x), len(balance) if balance else weights.shape[1]
        operand, scales = self.arithmetic.operand(lines, channels), self.r.empty(Type.F32, lines)
        writes = {"operand": operand, "scales": scales}
        self._launch(kernel, channels, {**reads, "balance": balance}, writes)
        return self._update(operand, weights, scales, columns)

    def _update(self, operand: View, weights: View, scales: View | None, columns: View) -> Views:
        halvings = self.arithmetic.update_halvings
        sums = self.r.empty(Type.F16 if halvings else Type.F32, *self.x.shape)
        self.r.product(operand, weights.T, sums, halvings=halvings)
        return Product(sums, scales, columns)._asdict()

    def _launch(
        self, kernel: LineKernel, channels: int, reads: Views, writes: Views, **fields: int
    ) -> None:
        def pitch(*names: str) -> int:
            return next((view.strides[0] for view in map(reads.get, names) if view), 0)

        conditioning = reads.get("gates") or reads.get("norms")
        problem = Lines(
            kernel, self.arithmetic.type, channels=channels, samples=self.samples,
            tokens=self.tokens, conditions=len(conditioning or ()),
            pitch=pitch("sums"), columns_pitch=pitch("columns"), gates_pitch=pitch("gates"),
            norms_pitch=pitch("norms"), eps=self.options.eps,
            conditioning_columns_pitch=pitch("gate_columns", "norm_columns"),
            **{"lines": len(self.x)} | fields,
        )  # fmt: skip
        self.r.launch(problem, reads, writes)

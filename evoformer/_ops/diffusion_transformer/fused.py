"""A layer on Hopper: attention, and four products of our own that hold the rest in their epilogues.

A pending update is its two operands, since the kernel that adds it multiplies them too.
"""

from evoformer._ops.diffusion_transformer import abi, hopper
from evoformer._ops.diffusion_transformer.forward import Forward, Product
from evoformer._program.recorder import Views
from evoformer._program.view import View
from evoformer.runtime.abi import Type


class FusedForward(Forward):
    def _normalise(self, layer: int, product: str, pending: Views, norms: Product) -> list[Product]:
        r, (weights, columns, _) = self.r, self._weights(product, layer)
        count, lines = norms.sums.shape[1] // (2 * self.channels), len(self.x)
        operand = r.empty(Type.F16, count, lines, self.channels)
        squares = r.empty(Type.F32, lines, abi.LENGTH_PARTS) if product == "hidden" else None
        reads = {"norms": norms.sums, "norm_units": norms.columns[abi.SCALES]}
        reads["bounds"] = self.views["bounds"][layer, 2 if squares else 0 :]
        writes = {"normalised": operand, "squares": squares}
        if squares and self.options.is_parallel:
            self._launch_update(reads, writes)
            self._add(pending)
        else:
            self._launch_update({**pending, **reads}, writes, self._key_norm(count))
        if squares:
            factors = len(weights) // self.views["down_lines"].shape[2]
            return [
                Product(*hopper.activate(r, operand, squares, weights, columns, factors), columns)
            ]
        sums = hopper.project(r, operand, weights)
        return [Product(sums[i], None, part) for i, part in enumerate(columns.chunk(count, 1))]

    def _add(self, pending: Views) -> None:
        self._launch_update(pending, {})

    def _gated(self, update: Views, gates: Product) -> Views:
        return {**update, "gates": gates.sums}

    def _project_down(self, layer: int, hidden: Product) -> Views:
        weights, columns, _ = self._weights("down", layer)
        return self._update(hidden.sums, weights, hidden.line_scales, columns)

    def _update(self, operand: View, weights: View, scales: View | None, columns: View) -> Views:
        sides = {"operand": operand, "weights": weights}
        return sides | {"line_scales": scales, "column_scales": columns[abi.SCALES]}

    def _launch_update(self, reads: Views, writes: Views, key_norm: int = abi.NO_KEY_NORM) -> None:
        operand, gates, norms = map(reads.get, ("operand", "gates", "norms"))
        problem = abi.Update(
            hopper.tiling("down" if reads.get("line_scales") else "out"), *self.x.shape,
            operand.shape[1] if operand else 0, self.samples, self.tokens,
            len(gates or norms or ()), *(view.strides[0] if view else 0 for view in (gates, norms)),
            key_norm, self.options.eps,
        )  # fmt: skip
        self.r.launch(
            problem, {"x": self.x, **reads}, {**writes, "result": operand and self.result}
        )
        self.x = self.result if operand else self.x

"""A layer on Hopper, where the norms' products are our own and take the sigmoids and SiLU."""

from evoformer._ops.diffusion_transformer import abi, hopper
from evoformer._ops.diffusion_transformer.forward import Forward, Product
from evoformer._program.recorder import Views
from evoformer._program.view import View
from evoformer.runtime.abi import Type


class LongLines(Forward):
    """cuBLAS takes the two updates of x. A tile of ours could not span a line, to take its norm."""

    def _normalise(self, layer: int, product: str, pending: Views, norms: Product) -> list[Product]:
        r, (weights, columns, _) = self.r, self._weights(product, layer)
        count, lines = norms.sums.shape[1] // (2 * self.channels), len(self.x)
        operand = r.empty(Type.F16, count, lines, self.channels)
        squares = r.empty(Type.F32, lines) if product == "hidden" else None
        reads = {"norms": norms.sums, "norm_columns": norms.columns[abi.SCALES]}
        reads["bounds"] = self.views["bounds"][layer, 2 if squares else 0 :]
        if squares and self.options.is_parallel:
            self._add_and_normalise(reads, operand, squares)
            self._add(pending)
        else:
            self._add_and_normalise({**pending, **reads}, operand, squares)
        if squares:
            factors = self.arithmetic.factors
            hidden, scales = hopper.activate(r, operand, squares, weights, columns, factors)
            return [Product(hidden, scales, columns)]
        sums = hopper.project(r, operand, weights)
        return [Product(sums[i], None, part) for i, part in enumerate(columns.chunk(count, 1))]

    def _add(self, pending: Views) -> None:
        self._add_and_normalise(pending, None, None)

    def _add_and_normalise(self, reads: Views, norm: View | None, squares: View | None) -> None:
        result = self.result if "gates" in reads else None
        self._launch_between({"x": self.x, **reads}, result, norm, squares)
        self.x = result or self.x

    def _launch_between(
        self, reads: Views, result: View | None, norm: View | None, squares: View | None
    ) -> None:
        writes = {"result": result, "operand": norm, "scales": squares}
        halvings = self.arithmetic.update_halvings if "sums" in reads else 0
        self._launch(abi.LineKernel.HOPPER_NORM, self.channels, reads, writes, halvings=halvings)

    def _gated(self, update: Views, gates: Product) -> Views:
        return {**update, "gates": gates.sums}

    def _project_down(self, layer: int, hidden: Product) -> Views:
        weights, columns, _ = self._weights("down", layer)
        return self._update(hidden.sums, weights, hidden.line_scales, columns)


class ShortLines(LongLines):
    """One kernel multiplies, adds and normalises. So a pending update is its two operands."""

    def _update(self, operand: View, weights: View, scales: View | None, columns: View) -> Views:
        sides = {"operand": operand, "weights": weights}
        return sides | {"line_scales": scales, "columns": columns[abi.SCALES]}

    def _launch_between(
        self, reads: Views, result: View | None, norm: View | None, squares: View | None
    ) -> None:
        operand, gates, norms = map(reads.get, ("operand", "gates", "norms"))
        problem = abi.Update(
            len(self.x), operand.shape[1] if operand else 0, self.samples, self.tokens,
            len(gates or norms or ()), *(view.strides[0] if view else 0 for view in (gates, norms)),
            self._key_norm(len(norm or ())), self.options.eps,
        )  # fmt: skip
        self.r.launch(problem, reads, {"result": result, "normalised": norm, "squares": squares})


BY_CHANNELS = {abi.SHORT_LINE: ShortLines, abi.LONG_LINE: LongLines}

"""Records one call's fused kernels, and takes its weights' gradients from what they leave."""

from evoformer._ops.fused import abi, units
from evoformer._ops.fused.abi import FusedFlag, Layout, Settings
from evoformer._ops.layer.call import Call, Gradients
from evoformer._ops.tokenwise.steps import Grid
from evoformer._program.recorder import Views
from evoformer._program.view import View
from evoformer.archs.families import Feature
from evoformer.runtime.abi import StepProblem, Type


def has_fused_kernels(call: Call, is_training: bool) -> bool:
    if not call.r.has(units.FUSING) or call.options.ranks:
        return False
    if call.type is not Type.F32:
        return call.channels in units.CHANNELS
    is_tf32 = bool(call.r.precision_flags(call.type))
    return is_tf32 and call.channels in units.TF32_CHANNELS and not is_training


class Fused:
    def __init__(self, call: Call, problem: type[StepProblem], heads: int = 0) -> None:
        self.call, self.r, self.channels, self.heads = call, call.r, call.channels, heads
        self._problem, self.weights = problem, call.readable_weights()
        self.has_adders = self.r.has(Feature.WGMMA) and self.channels == abi.ADDER_CHANNELS
        self.flags = self.r.precision_flags(call.type) | FusedFlag.RESIDUAL * call.options.residual

    def launch(
        self,
        kernel: int,
        grid: Grid,
        reads: Views,
        writes: Views,
        *,
        lines: int = 0,
        first_line: int = 0,
        flags: int = 0,
    ) -> View | None:
        """Returns the packed weights."""
        real = x.shape[1:3] if (x := reads.get("x")) else (0, 0)
        sizes = *grid, *real, self.channels, self.heads, first_line, lines
        settings = Settings(*sizes, kernel, self.flags | int(flags), self.call.type, self.call.eps)
        problem, reads = self._problem(settings), {**self.weights, **reads}
        for name, view in {**reads, **writes}.items():
            if view:
                problem.layouts[problem.operands.index(name)] = _layout(view)
        return self.r.launch(problem, reads, writes)

    def shares(self, more_lines: int = 0) -> View | None:
        """Room for each block's share of one square weight's `sums`, if adders find them."""
        shape = abi.SHARES, self.channels + more_lines, self.channels + abi.ONES
        return self.r.empty(Type.F32, *shape) if self.has_adders else None

    def standardised(self, tokens: int) -> View:
        """Room for standardised tokens, which a kernel follows with ones."""
        return self.call.empty(tokens, self.channels + abi.ONES)

    def sums(self, lines: int) -> View:
        """Room for the product of some projections' gradients with standardised tokens."""
        return self.r.empty(Type.F32, lines, self.channels + abi.ONES)

    def dupdate(self, dout: View, update_mask: View | None) -> tuple[View, View | None]:
        """The update's gradient as a matrix, and the same again if a kernel must write it."""
        if matrix := self.call.as_matrix(dout, update_mask):
            return matrix, None
        matrix = self.call.empty(dout.size // self.channels, self.channels)
        return matrix, matrix

    def weight_gradients(self, kernel: int, sums: View, lines: int = 0, but: str = "") -> Gradients:
        """From the `sums` of each linear layer after a norm. `but` names the one that is not."""
        gradients = {
            name: self.r.empty(weight.type, *weight.shape)
            for name, weight in self.weights.items()
            if weight and name.rpartition("_")[0] != but
        }
        writes = {f"d{name}": gradient for name, gradient in gradients.items()}
        flags = FusedFlag.WEIGHT_GRADIENTS
        self.launch(kernel, Grid(1, 1, 16), {"sums": sums}, writes, lines=lines, flags=flags)
        return gradients


def _layout(view: View) -> Layout:
    if view.rank < 3:
        return Layout(pitch=view.strides[0], type=view.type)
    has_channels = view.rank > 3 and view.shape[3] > 1
    return Layout(*view.strides[:3], view.strides[3] if has_channels else 0, type=view.type)

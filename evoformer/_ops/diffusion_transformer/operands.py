"""How a call's products take their operands, and the conditioning, which is one such product."""

from typing import NamedTuple

from evoformer._ops.diffusion_transformer import abi, hopper
from evoformer._ops.diffusion_transformer.abi import RANGE_BITS, LineKernel, Lines
from evoformer._program.recorder import Recorder, Views
from evoformer._program.view import View
from evoformer.archs.families import Feature
from evoformer.runtime.abi import Type

# In a shorter sum, float32 rounds so little that three parts would have twice its error.
SHORTEST_SPLIT = 512
# Each of up to 1,536 terms is under 2^15, and so is the length of a line of the weights.
_UPDATE_HALVINGS = 20
TENSOR_CORES = Feature.MMA_M8N8K4, Feature.MMA_M16N8K8, Feature.MMA_M16N8K16


class Options(NamedTuple):
    eps: float
    heads: int
    is_chained: bool  # the keys' norm is of the queries' norm, and not of x
    is_fast: bool  # float16 operands, whatever the framework allows
    is_parallel: bool  # the transition reads the layer's input, and not attention's result


class Arithmetic:
    def __init__(self, r: Recorder, options: Options, channels: int, factors: int) -> None:
        """Of x, and of a hidden unit."""
        self.r, self.eps, self.channels, self.factors = r, options.eps, channels, factors
        self.has_tensor_cores = any(map(r.has, TENSOR_CORES))
        # Before Ampere torch has no TF32, whatever it allows.
        is_tf32 = r.has(Feature.MMA_TF32) and bool(r.precision_flags(Type.F32))
        self.is_exact = not (is_tf32 or (options.is_fast and self.has_tensor_cores))
        self.type = Type.F32 if self.is_exact else Type.F16
        # Hopper's own products scale hidden units by a bound, which each factor makes looser.
        self.is_fused = (
            r.has(Feature.WGMMA | Feature.TMA)
            and not self.is_exact
            and channels in (abi.SHORT_LINE, abi.LONG_LINE)
            and (factors == 2 or options.is_fast)
        )
        # There the fast mode's updates are float16, unless a third factor leaves them too small.
        self.update_halvings = _UPDATE_HALVINGS * (
            self.is_fused and options.is_fast and factors == 2
        )

    def splits(self, channels: int) -> bool:
        return self.is_exact and self.has_tensor_cores and channels >= SHORTEST_SPLIT

    def operand(self, *shape: int) -> View:
        if self.splits(shape[-1]):
            return self.r.empty(Type.F16, *shape[:-1], 3 * shape[-1])
        return self.r.empty(self.type, *shape)

    def project(self, operand: View, weights: View) -> View:
        """Sums of this precision's type, for an operand whose lines have a bound."""
        sums = self.r.empty(self.type, *operand.shape[:-1], weights.shape[-2])
        return self.r.product(operand, weights.T, sums, halvings=0 if self.is_exact else RANGE_BITS)

    def condition(self, operand: View, moments: View, weights: View, columns: View) -> View:
        """Some layers' conditioning, side by side."""
        weights = weights.view(-1, weights.shape[-1])
        if self.is_fused:
            return hopper.condition(self.r, operand, moments, weights, columns, self.channels)
        return self.project(operand, weights)

    def normalise_condition(self, condition: View, prepared: Views) -> tuple[View, View]:
        """An operand, and its moments. Samples that share a condition share its lines."""
        once = self.r.contiguous(condition if condition.strides[1] else condition[:, :1])
        x = once.view(-1, once.shape[-1])
        operand, moments = self.operand(*x.shape), self.r.empty(Type.F32, 3, len(x))
        self.r.launch(
            Lines(LineKernel.CONDITION, self.type, *x.shape, eps=self.eps),
            {"x": x, "balance": prepared["conditioning_balance"]},
            {"operand": operand, "scales": moments},
        )
        return operand, moments

"""What csrc/ops/multiplication/shrinkage.cu finds. That explains each term."""

import torch
from torch import Tensor

from evoformer._ops.multiplication.abi import Shrinkage

_LARGEST_FLOAT16, _WIDEST_GATE = 65504.0, 4.0


def find(problem: Shrinkage, result: Tensor, **weights: Tensor) -> None:
    (value_spread, value), (gate_spread, gate) = (_reach(weights, n) for n in ("p_in", "g_in"))
    largest = value.abs().add_(value_spread, alpha=problem.channels**0.5)
    left, right = largest.mul_(gate.add(gate_spread, alpha=_WIDEST_GATE).sigmoid_()).chunk(2)
    excess = (left * right).amax().mul_(problem.side / _LARGEST_FLOAT16).clamp_(1, 2.0**40)
    result.copy_(excess.log2_().mul_(-0.5).floor_().exp2_())


def _reach(weights: dict[str, Tensor], linear: str) -> tuple[Tensor, Tensor]:
    """Each output's deviation and mean."""
    weight, bias = weights[f"{linear}_weight"].float(), weights.get(f"{linear}_bias")
    gain, offset = weights.get("norm_in_weight"), weights.get("norm_in_bias")
    spread: Tensor = (weight if gain is None else weight * gain.float()).norm(dim=1)
    mean = torch.zeros_like(spread) if offset is None else (weight * offset.float()).sum(1)
    return spread, mean if bias is None else mean.add_(bias)

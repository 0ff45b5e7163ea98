"""What the kernels in csrc/ops/diffusion_block do. With no tensor cores, every scale is 1."""

import torch
from torch import Tensor

from evoformer._ops.diffusion_block.abi import Kernel, Problem


def run(problem: Problem, **t: Tensor) -> None:
    channels = problem.channels
    if "scales" in t:
        t["scales"][0] = 1
    if problem.kernel == Kernel.STAGE_WEIGHT:
        t["operand"].copy_(t["x"] * t.get("gain", 1))
        t["scales"][1], t["scales"][2] = t.get("bias", 0), t["operand"].sum(1)
    elif problem.kernel == Kernel.CONDITION:
        normalised, t["scales"][1], t["scales"][2] = _standardised(t["x"], problem.eps)
        t["operand"].copy_(normalised)
    elif problem.kernel == Kernel.ADD_AND_NORMALISE:
        _add_and_normalise(problem, t)
    elif problem.kernel == Kernel.UNSCALE:
        t["result"][:, : 3 * channels] += t["columns"][1, : 3 * channels]
    elif problem.kernel == Kernel.GATE_ATTENDED:
        t["operand"].copy_(t["x"] * (t["sums"] + t["columns"][1])[:, 3 * channels :].sigmoid())
    else:
        swish, *factors = (t["sums"] + t["columns"][1]).split(channels, 1)
        t["operand"].copy_(torch.nn.functional.silu(swish) * torch.stack(factors).prod(0))


def _standardised(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """And the deviation and the mean."""
    variance, mean = torch.var_mean(x.double(), 1, correction=0)
    deviation = (variance + eps).sqrt()
    return ((x - mean[:, None]) / deviation[:, None]).float(), deviation, mean


def _add_and_normalise(problem: Problem, t: dict[str, Tensor]) -> None:
    def for_each_sample(shared: Tensor, samples: int) -> Tensor:
        by_complex = shared.reshape(-1, 1, problem.tokens, shared.shape[-1])
        return by_complex.expand(-1, samples, -1, -1).flatten(0, 2)

    x, channels, samples = t["x"], problem.channels, problem.condition_samples
    sums, (_, biases, totals) = t["conditioning_sums"], t["conditioning_columns"]
    if "sums" in t:
        part = slice(problem.gate_column, problem.gate_column + channels)
        _, deviation, mean = t["conditioning_line_scales"][..., None]
        gate = (sums[:, part] * deviation + biases[part] + mean * totals[part]).sigmoid()
        update = for_each_sample(gate, samples) * (t["sums"] + t["columns"][1])
        if "update_mask" in t:
            update *= for_each_sample(t["update_mask"][..., None], problem.mask_samples)
        x = t["result"].copy_(x + update)
    if "operand" in t:
        part = slice(problem.scale_column, problem.scale_column + 2 * channels)
        scale, shift = for_each_sample(sums[:, part] + biases[part], samples).chunk(2, 1)
        t["operand"].copy_(scale.sigmoid() * _standardised(x, problem.eps)[0] + shift)

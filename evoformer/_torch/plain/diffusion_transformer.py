"""What the kernels in csrc/ops/diffusion_transformer do. Every scale and unit here is 1, and the
staged bias is a plain matrix."""

import math

import torch
from torch import Tensor

from evoformer._ops.diffusion_transformer import abi
from evoformer._ops.diffusion_transformer.abi import BIASES, WEIGHT_SUMS, LineKernel, Lines


def stage_weights(problem: abi.Weights, weight: Tensor, result: Tensor, **t: Tensor) -> None:
    result.fill_(1)
    if problem.kernel == abi.WeightKernel.STAGE_WEIGHTS:
        t["operand"].copy_(weight * t["gain"][:, None] if "gain" in t else weight)
        result[BIASES], result[WEIGHT_SUMS] = t.get("bias", 0), t["operand"].sum(-1)


def stage_bias(problem: abi.Bias, pair: Tensor, result: Tensor, mask: Tensor | None = None) -> None:
    rows, keys = problem.rows, problem.keys
    staged = result[:, :rows, :keys].copy_(pair.view(rows, keys, -1).movedim(-1, 0))
    if mask is not None:
        staged += mask[torch.arange(rows, device=mask.device) // problem.window]


def run_lines(problem: Lines, **t: Tensor) -> None:
    if "scales" in t:
        t["scales"].fill_(1)
    if problem.kernel == LineKernel.CONDITION:
        normalised, t["scales"][1], t["scales"][2] = _standardised(t["x"], problem.eps)
        t["operand"].copy_(normalised)
    elif problem.kernel == LineKernel.NORMALISE:
        _add_and_normalise(problem, t)
    elif problem.kernel == LineKernel.HEADS:
        _normalise_heads(problem, **t)
    elif problem.kernel == LineKernel.KEYS:
        t["result"].copy_(t["sums"])
    else:
        swish, *factors = t["sums"].split(problem.channels, 1)
        t["operand"].copy_(torch.nn.functional.silu(swish) * torch.stack(factors).prod(0))


def attend(problem: abi.Attention, sums: Tensor, keys: Tensor, bias: Tensor, **t: Tensor) -> None:
    tokens, count = problem.tokens, problem.key_count
    shape = problem.batch, problem.samples, tokens, 2, problem.heads, problem.width
    q, gate = (sums + t["columns"][BIASES]).view(shape).unbind(3)
    both = torch.nn.functional.pad(keys.view(shape), (0, 0) * 3 + (0, 1))  # for absent keys
    size = abi.WINDOW if "indices" in t else tokens
    padding = -tokens % size
    for entry in range(problem.batch):
        chosen = both[entry, :, None, :tokens]
        if "indices" in t:
            indices = t["indices"][entry].long()
            chosen = both[entry][:, indices.where((indices >= 0) & (indices < tokens), tokens)]
        queries = torch.nn.functional.pad(q[entry], (0, 0, 0, 0, 0, padding)).unflatten(
            1, (-1, size)
        )
        addends = torch.nn.functional.pad(bias[entry, :, :tokens, :count], (0, 0, 0, padding))
        logits = torch.einsum("swihd,swjhd->shwij", queries, chosen[:, :, :, 0])
        logits = logits / math.sqrt(problem.width) + addends.unflatten(1, (-1, size))
        out = torch.einsum("shwij,swjhd->swihd", logits.softmax(-1), chosen[:, :, :, 1])
        t["result"].view(q.shape)[entry] = out.flatten(1, 2)[:, :tokens] * gate[entry].sigmoid()


def _standardised(x: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """And the deviation and the mean."""
    variance, mean = torch.var_mean(x.double(), -1, correction=0)
    deviation = (variance + eps).sqrt()
    return ((x - mean[..., None]) / deviation[..., None]).float(), deviation, mean


def _normalise_heads(problem: Lines, result: Tensor, **t: Tensor) -> None:
    def with_norms(matrix: Tensor) -> Tensor:
        return torch.unflatten(matrix, 1, (-1, problem.channels))[:, ::2]

    gains, offsets = with_norms(t["norm_columns"][abi.GAINS :])
    standardised = _standardised(with_norms(result + t["columns"][BIASES]), problem.eps)[0]
    with_norms(result).copy_(standardised * gains + offsets)


def _add_and_normalise(problem: Lines, t: dict[str, Tensor]) -> None:
    def by_sample(matrix: Tensor) -> Tensor:
        batch = problem.lines // (problem.samples * problem.tokens)
        return torch.unflatten(matrix, 0, (batch, -1, problem.tokens))

    def conditioned(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return scale.sigmoid() * _standardised(x, problem.eps)[0] + shift

    x = by_sample(t["x"])
    before = x.clone() if problem.is_parallel else None  # the result may take its place
    if "sums" in t:
        _, deviation, mean = t["moments"][..., None]
        columns = t["gate_columns"]
        gate = t["gates"] * deviation + columns[BIASES] + mean * columns[WEIGHT_SUMS]
        update = by_sample(gate.sigmoid()) * by_sample(t["sums"])
        if "update_mask" in t:
            update *= t["update_mask"][:, None, :, None]
        x = by_sample(t["result"]).copy_(x + update)
    if "operand" in t:
        x = x if before is None else before
        norms = by_sample(t["norms"] + t["norm_columns"][BIASES]).split(problem.channels, -1)
        y = by_sample(t["operand"][0]).copy_(conditioned(x, *norms[:2]))
        if problem.key_norm:
            source = y if problem.key_norm == abi.KEY_NORM_OF_QUERIES else x
            by_sample(t["operand"][1]).copy_(conditioned(source, *norms[2:]))

"""Runs attention forward and backward on a GPU, and compares it with float64 on the CPU."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from evoformer._ops import kernels
from evoformer._ops.api import attention
from evoformer.doctor.report import Check

# The largest error allowed, as a share of a result's largest element. Each is several times what
# rounding gives, and far below what one misplaced element gives.
LIMITS = {"float16": 8e-3, "bfloat16": 5e-2, "float32": 5e-5, "tf32": 2e-2}

# Rows and lengths. Each spans several tiles and ends in a partial one. An odd length misaligns the
# pair bias, and a single row can have kernels of its own.
SHAPES = ((3, 136), (3, 77), (1, 70))
_HEADS = 2
_RESULTS = ("out", "dq", "dk", "dv", "dbias")


def torch_device(ordinal: int) -> torch.device:
    return torch.device("cuda", ordinal)


def run_torch_kernel(ordinal: int) -> None:
    """Raises if torch itself cannot use the GPU, so that its faults are not taken for ours."""
    total = torch.ones(64, device=torch_device(ordinal)).sum().item()
    if total != 64:
        raise RuntimeError(f"it summed 64 ones to {total}")


def check_dtype(ordinal: int, name: str, widths: tuple[int, ...]) -> Check:
    """The worst error over `widths`. `name` is a key of LIMITS."""
    dtype = torch.float32 if name == "tf32" else getattr(torch, name)
    with _matmul_precision("high" if name == "tf32" else "highest"):
        # The environment can overrule the setting, as NVIDIA's containers do.
        is_tf32 = kernels.precision_flags(torch.empty(0, dtype=dtype))
        errors = [
            (error, f"{result} at width {width} and length {length}")
            for width in widths
            for rows, length in SHAPES
            for result, error in _measure(torch_device(ordinal), dtype, rows, width, length).items()
        ]
    error, where = max(errors)
    return Check(name, error, LIMITS["tf32" if is_tf32 else name], where)


@contextmanager
def _matmul_precision(precision: str) -> Iterator[None]:
    previous = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous)


def _measure(
    device: torch.device, dtype: torch.dtype, rows: int, width: int, length: int
) -> dict[str, float]:
    generator = torch.Generator().manual_seed(width * length)
    q, k, v, dout = torch.randn(4, 1, rows, length, _HEADS, width, generator=generator).to(dtype)
    bias = torch.randn(1, 1, _HEADS, length, length, generator=generator).to(dtype)
    is_masked = torch.rand(1, rows, 1, 1, length, generator=generator) < 0.2
    mask = (is_masked * -1e9).to(dtype)

    inputs = [tensor.to(device, copy=True).requires_grad_() for tensor in (q, k, v, bias)]
    out = attention(inputs[0], inputs[1], inputs[2], inputs[3], mask.to(device))
    found = [out, *torch.autograd.grad(out, inputs, dout.to(device))]

    inputs = [tensor.double().requires_grad_() for tensor in (q, k, v, bias)]
    out = _plain_attention(inputs[0], inputs[1], inputs[2], inputs[3] + mask.double())
    expected = [out, *torch.autograd.grad(out, inputs, dout.double())]
    return dict(zip(_RESULTS, map(_error, found, expected), strict=True))


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, addend: Tensor) -> Tensor:
    logits = torch.einsum("bnqhd,bnkhd->bnhqk", q, k) / math.sqrt(q.shape[-1]) + addend
    return torch.einsum("bnhqk,bnkhd->bnqhd", logits.softmax(-1), v)


def _error(found: Tensor, expected: Tensor) -> float:
    difference = found.detach().cpu().double() - expected.detach()
    error = (difference.abs().max() / expected.detach().abs().max()).item()
    return math.inf if math.isnan(error) else error

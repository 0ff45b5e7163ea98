"""What is measured: the suites, and each case's inputs."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from benchmarks.op import BaseCase


@dataclass(frozen=True)
class Case(BaseCase):
    rows: int
    length: int
    heads: int = 4
    width: int = 32
    # scattered: a tenth of the keys, so that no tile can be skipped. half: the last tokens.
    padding: Literal["scattered", "none", "half"] = "scattered"
    bool_mask: bool = False
    permuted_bias: bool = False
    deviation: float = 1  # of the scaled products of q and k
    masked_at: float = -1e9
    summed: bool = False  # the loss is out.sum(), whose gradient is broadcast


def _triangle(length: int) -> Case:
    return Case(f"tri{length}", length, length)


def _like_tri768(name: str, **changes: Any) -> Case:
    return Case(name, 768, 768, baseline="tri768", **changes)


SWEEP = (32, 47, 64, 96, 127, 128, 129, 192, 255, 256, 257, 320, 384, 437, 512, 513, 640, 768)
LONG_SWEEP = (1000, 1024, 1025, 1536, 2047, 2048)

SUITES: dict[str, list[Case]] = {
    "models": [
        *map(_triangle, (128, 256, 384, 437, 768, 1536)),
        Case("msa_row", 512, 384, 8, 32),
        Case("extra_msa", 1024, 256, 8, 8),
        Case("template", 384, 384, 4, 16),
        Case("diffusion", 48, 384, 16, 48),
        Case("wide", 384, 384, 4, 64),
    ],
    # Past 768 the rows stop growing, as they do under chunking.
    "sweep": [Case(f"L{length}", min(length, 768), length) for length in SWEEP + LONG_SWEEP],
    "shapes": [
        *(Case(f"single{length}", 1, length, 16, 24) for length in (384, 768, 2048)),
        *(Case(f"chunk{rows}", rows, 768) for rows in (1, 4, 16, 64)),
        Case("permuted_single768", 1, 768, 16, 24, permuted_bias=True, baseline="single768"),
        _triangle(384),
        Case("permuted384", 384, 384, permuted_bias=True, baseline="tri384"),
        Case("permuted_chunk4", 4, 768, permuted_bias=True, baseline="chunk4"),
    ],
    # What leaves the quick loops or the 16-bit tensor cores.
    "values": [
        _triangle(768),
        _like_tri768("large_logits", deviation=20),
        _like_tri768("mask_of_100", masked_at=-100),
        _like_tri768("float16", dtype="float16"),
        _like_tri768("float16_large_logits", dtype="float16", deviation=3),
        *(_like_tri768(f"float16_deviation_{n}", dtype="float16", deviation=n) for n in (8, 20)),
        _like_tri768("tf32", dtype="float32", tf32=True),
        _like_tri768("float32", dtype="float32"),
        _like_tri768("summed", summed=True),
    ],
    "padding": [
        Case("full", 768, 768, padding="none"),
        Case("half_bool", 768, 768, padding="half", bool_mask=True, baseline="full"),
        Case("half_additive", 768, 768, padding="half", baseline="full"),
    ],
    "deterministic": [
        _triangle(384),
        Case("ordered384", 384, 384, deterministic=True, baseline="tri384"),
        _triangle(768),
        Case("ordered768", 768, 768, deterministic=True, baseline="tri768"),
        Case("msa_row", 512, 384, 8, 32),
        Case("ordered_msa_row", 512, 384, 8, 32, deterministic=True, baseline="msa_row"),
    ],
    # So small that the GPU waits for the host. Timed by the host's clock.
    "host": [Case("tiny", 8, 32)],
}


@dataclass(frozen=True)
class Inputs:
    q: Tensor  # [1, N, L, H, D], as are k, v and dout
    k: Tensor
    v: Tensor
    dout: Tensor
    bias: Tensor  # [1, 1, H, L, L]
    keep: Tensor  # bool [1, N, 1, 1, L]
    additive: Tensor  # keep, as 0 and a large negative value
    prefers_bool: bool


def make_inputs(case: Case, dtype: torch.dtype, device: str) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    rows, length = case.rows, case.length
    q, k, v, dout = (normal(1, rows, length, case.heads, case.width) for _ in range(4))
    q *= case.deviation
    if case.summed:
        dout = dout.new_ones(()).expand_as(dout)
    bias = normal(1, 1, length, length, case.heads).movedim(-1, 2)
    if case.padding == "half":
        is_token = torch.arange(length, device=device) < length // 2
        keep = is_token[:rows, None] & is_token
    else:
        dropped = 0.1 if case.padding == "scattered" else 0
        keep = torch.rand(rows, length, generator=generator, device=device) >= dropped
    keep = keep.view(1, rows, 1, 1, length)
    additive = torch.where(keep, 0.0, case.masked_at).to(dtype)
    bias = bias if case.permuted_bias else bias.contiguous()
    return Inputs(q, k, v, dout, bias, keep, additive, case.bool_mask)

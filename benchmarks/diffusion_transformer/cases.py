"""What is measured: the suites, and each case's inputs.

A transformer is timed for one step of diffusion, without the work that is the same for every step.
Its stream is always float32, and the run's dtype is only the peers' in the fast mode.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from benchmarks.op import BaseCase

WINDOW, KEYS = 32, 128
ATOMS_A_TOKEN = 8


@dataclass(frozen=True)
class Case(BaseCase):
    tokens: int = 0  # or atoms
    samples: int = 1
    layers: int = 24
    channels: int = 768
    condition: int = 384
    heads: int = 16
    has_windows: bool = False
    has_factor: bool = False  # a third one, in the transition
    has_key_norm: bool = False
    is_fast: bool = False


_ATOMS = Case("", layers=3, channels=128, condition=128, heads=4, has_windows=True)
# Protenix's also stand for OpenFold3's, which have the same widths and precision.
_BOLTZ, _PROTENIX = Case("boltz", condition=768, has_factor=True), Case("protenix", tf32=True)
_BOLTZ_ATOMS = replace(_ATOMS, name="boltz_atoms", has_factor=True)
_PROTENIX_ATOMS = replace(_ATOMS, name="protenix_atoms", has_key_norm=True, tf32=True)


def _sized(like: Case, tokens: int, samples: int) -> Case:
    """Atoms are named for their tokens."""
    length = tokens * (ATOMS_A_TOKEN if like.has_windows else 1)
    return replace(like, name=f"{like.name}{tokens}x{samples}", tokens=length, samples=samples)


def _fast(case: Case) -> Case:
    return replace(case, name=f"{case.name}_fast", is_fast=True, baseline=case.name)


_OF_BOLTZ = [
    _sized(like, *size)
    for like in (_BOLTZ, _BOLTZ_ATOMS)
    for size in ((256, 1), (768, 1), (768, 5))
]
# Six layers are one call of ours, and keep the longest case's biases to a few GB.
_SWEPT = replace(_PROTENIX, name="N", layers=6)

SUITES: dict[str, list[Case]] = {
    "models": [
        *_OF_BOLTZ,
        *map(_fast, _OF_BOLTZ),
        *(_sized(like, n, 5) for like in (_PROTENIX, _PROTENIX_ATOMS) for n in (256, 768)),
    ],
    "sweep": [
        _sized(_SWEPT, n, 1)
        for n in (30, 65, 128, 193, 256, 257, 384, 437, 513, 768, 1025, 1536, 2047, 3000)
    ],
    "samples": [
        replace(_sized(replace(_SWEPT, name="S"), n, samples), baseline=f"S{n}x1")
        for n in (30, 257, 768)
        for samples in (1, 2, 3, 5, 8, 13, 25)
    ],
}

Layer = dict[str, nn.Module]  # by the op's names


@dataclass(frozen=True)
class Inputs:
    case: Case
    x: Tensor  # [1, S, N, C]
    condition: Tensor  # [1, 1, N, its channels], since the samples share their noise level
    pair: Tensor  # [1, 1, N, keys, layers * heads]
    mask: Tensor  # [1, 1, windows, keys], to add to the logits. Tokens have one window
    keys: Tensor | None  # of that shape
    layers: list[Layer]
    dtype: torch.dtype  # of the peers' products


def make_inputs(case: Case, dtype: torch.dtype, device: str) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    def linear(inputs: int, outputs: int, has_bias: bool = False) -> nn.Module:
        layer = nn.Linear(inputs, outputs, has_bias, device="meta")
        layer.weight = nn.Parameter(normal(outputs, inputs) * inputs**-0.5)
        if has_bias:
            layer.bias = nn.Parameter(normal(outputs) / 10)
        return layer.requires_grad_(False)

    def draw() -> Layer:
        c, s = case.channels, case.condition
        layer = {name: linear(c, c, name == "q") for name in ("q", "k", "v", "gate", "out")}
        layer |= {name: linear(c, 2 * c) for name in ["swish", "up", *["factor"] * case.has_factor]}
        layer |= {f"{name}_output": linear(s, c, True) for name in ("attention", "transition")}
        for name in "attention", "transition", *["key"] * case.has_key_norm:
            layer[f"{name}_norm"] = nn.LayerNorm(s, bias=False, device=device).requires_grad_(False)
            layer |= {f"{name}_scale": linear(s, c, True), f"{name}_shift": linear(s, c)}
        return layer | {"down": linear(2 * c, c)}

    n, keys = case.tokens, None
    mask = torch.zeros(1, 1, 1, n, device=device)
    if case.has_windows:
        starts = torch.arange(0, n, WINDOW, device=device) - (KEYS - WINDOW) // 2
        keys = (starts[:, None] + torch.arange(KEYS, device=device)).int()[None, None]
        mask = ((keys < 0) | (keys >= n)) * -1e4
    x, condition = normal(1, case.samples, n, case.channels), normal(1, 1, n, case.condition)
    pair = normal(1, 1, n, mask.shape[-1], case.layers * case.heads)
    layers = [draw() for _ in range(case.layers)]
    dtype = dtype if case.is_fast else torch.float32
    return Inputs(case, x, condition, pair, mask, keys, layers, dtype)

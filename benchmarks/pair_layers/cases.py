"""What is measured: the suites, and each case's inputs.

A layer is timed from x to x + update, with float32 weights under autocast, as the models run it.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks.op import BaseCase

MULTIPLYING, ATTENDING = ("outgoing", "incoming"), ("starting", "ending")
BLOCK = (*MULTIPLYING, *ATTENDING, "transition")


@dataclass(frozen=True)
class Case(BaseCase):
    layers: tuple[str, ...]
    tokens: int
    channels: int = 128
    heads: int = 4
    factor: int = 4  # of the transition
    float32_x: bool = False


SUITES: dict[str, list[Case]] = {
    "models": [
        *(Case(f"pair{tokens}", BLOCK, tokens) for tokens in (256, 384, 437, 768, 1536)),
        Case("template_pair", BLOCK, 384, 64, factor=2),
        Case("wide_pair", BLOCK, 384, 256, 8),
        Case("pair768_float32_x", BLOCK, 768, float32_x=True, baseline="pair768"),
        Case("pair768_tf32", BLOCK, 768, dtype="float32", tf32=True, baseline="pair768"),
    ],
    "layers": [
        Case(f"{layer}{tokens}", (layer,), tokens) for tokens in (384, 768) for layer in BLOCK
    ],
    "sweep": [
        Case(f"N{n}", BLOCK, n)
        for n in (32, 65, 128, 255, 257, 384, 437, 513, 768, 1025, 1536, 2047, 2048)
    ],
    # So small that the GPU waits for the host. Timed by the host's clock.
    "host": [Case(f"tiny_{layer}", (layer,), 16) for layer in BLOCK[::2]],
}


@dataclass(frozen=True)
class Inputs:
    x: Tensor  # [1, N, N, C], as is dout
    dout: Tensor
    mask: Tensor  # bool [1, N, N]
    weights: dict[str, dict[str, Tensor]]  # by layer
    dtype: torch.dtype  # of autocast


def make_inputs(case: Case, dtype: torch.dtype, device: str) -> Inputs:
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    def draw(layer: str) -> dict[str, Tensor]:
        c, hidden = case.channels, case.factor * case.channels
        norms, heights = ["norm"], {"up": hidden, "gate": hidden}
        if layer in MULTIPLYING:
            norms = ["norm_in", "norm_out"]
            heights = {"p_in": 2 * c, "g_in": 2 * c, "p_out": c, "g_out": c}
        elif layer in ATTENDING:
            heights = {"q": c, "k": c, "v": c, "gate": c, "out": c, "bias": case.heads}
        weights = {f"{name}_weight": normal(n, c) * c**-0.5 for name, n in heights.items()}
        if layer == "transition":
            weights["down_weight"] = normal(c, hidden) * hidden**-0.5
        for name in norms:
            weights |= {f"{name}_weight": 1 + normal(c) / 10, f"{name}_bias": normal(c) / 10}
        return weights

    shape = 1, case.tokens, case.tokens, case.channels
    x, dout = (normal(*shape).to(torch.float32 if case.float32_x else dtype) for _ in range(2))
    mask = torch.ones(shape[:3], dtype=torch.bool, device=device)
    return Inputs(x, dout, mask, {layer: draw(layer) for layer in case.layers}, dtype)

"""Runs a block's five layers in place on one large pair tensor, of 128 channels in bfloat16.

python -m benchmarks.large_complex 10000            on all of the GPU's memory
python -m benchmarks.large_complex 4800 --gb 14     on no more than that

Sampled rows of each result are held to float32. A tensor that fits many times over is also timed
in the ordinary call.
"""

import argparse
import dataclasses
import sys
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import evoformer
from benchmarks.measure import gpu_milliseconds
from benchmarks.pair_layers.cases import ATTENDING, BLOCK, MULTIPLYING, Case, make_inputs
from benchmarks.pair_layers.implementations import Weights, plain, sdpa

CHANNELS = 128
ROWS_AT_A_TIME = 64
# Of the update. Attention's is a mean over many keys, so x is made small enough not to hide it.
LARGEST_ERROR, X_DEVIATION = 2e-2, 0.02
ORDINARY_PAIR_TENSORS = 16


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("tokens", type=int)
    parser.add_argument("--gb", type=float, help="the most that torch may allocate")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        raise SystemExit("Measuring needs an NVIDIA GPU, and torch finds none.")
    room = torch.cuda.get_device_properties(0).total_memory
    if arguments.gb:
        share = min(arguments.gb * 1e9 / room, 1.0)
        torch.cuda.set_per_process_memory_fraction(share)
        room *= share
    print(f"{torch.cuda.get_device_name()}, {arguments.tokens} tokens in {room / 1e9:.1f} GB\n")
    print("| Layer | In place, ms | Ordinary, ms | Pair tensors beyond x | Error |")
    print("|---" * 5 + "|")

    x = torch.empty(1, arguments.tokens, arguments.tokens, CHANNELS, dtype=torch.bfloat16, device=0)
    mask = torch.rand(x.shape[:3], device=x.device) > 0.1
    weights = make_inputs(Case("large", BLOCK, 1), x.dtype, "cuda").weights
    has_room = ORDINARY_PAIR_TENSORS * x.nbytes < room
    with torch.no_grad():
        errors = [_print_row(layer, x, mask, weights[layer], has_room) for layer in BLOCK]
    return not all(error < LARGEST_ERROR for error in errors)


def _print_row(layer: str, x: Tensor, mask: Tensor, weights: Weights, has_room: bool) -> float:
    def call(x: Tensor, mask: Tensor, **options: bool) -> Tensor:
        if layer in MULTIPLYING:
            return evoformer.triangle_multiplicative_update(x, layer, mask, **weights, **options)
        if layer in ATTENDING:
            return evoformer.triangle_self_attention(x, layer, mask, **weights, **options)
        return evoformer.transition(x, **weights, **options)

    x.normal_(std=X_DEVIATION)
    call(x[:, :64, :64], mask[:, :64, :64])  # loads the kernels
    # The ending node works along columns.
    lines, keep = (x[0].transpose(0, 1), mask[0].T) if layer == "ending" else (x[0], mask[0])
    rows = [0, len(lines) // 3, len(lines) - 1]
    before, expected = lines[rows].float(), Rows(layer, lines, keep, weights).updates(rows)

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    resting, (start, end) = torch.cuda.memory_allocated(), (torch.cuda.Event(True) for _ in "ab")
    start.record()
    call(x, mask, inplace=True)
    end.record()
    extra = (torch.cuda.max_memory_allocated() - resting) / x.nbytes
    error = float((lines[rows] - before - expected).norm() / expected.norm())
    times = [f"{start.elapsed_time(end):.0f}", ""]
    if has_room:
        calls = (partial(call, x, mask, **{option: True}) for option in ("inplace", "residual"))
        times = [f"{gpu_milliseconds(timed, 100):.2f}" for timed in calls]
    print("|", " | ".join([layer, *times, f"{extra:.2f}", f"{error:.1e}"]), "|", flush=True)
    return error


@dataclasses.dataclass
class Rows:
    """A few rows of a layer's update in float32, with no whole pair tensor made."""

    layer: str
    x: Tensor  # [N, N, C]
    keep: Tensor
    weights: Weights

    def updates(self, rows: list[int]) -> Tensor:
        x = self.x[rows].float()
        if self.layer in MULTIPLYING:
            product = self._norm("norm_out", self._products(rows))
            gate = self._linear("g_out", self._norm("norm_in", x)).sigmoid()
            return self._linear("p_out", product) * gate
        if self.layer in ATTENDING:
            y = self._norm("norm", x)
            return self._linear("out", self._attended(rows, y) * self._linear("gate", y).sigmoid())
        return plain(self.layer, x, self.keep, self.weights, sdpa) - x

    def _products(self, rows: list[int]) -> Tensor:
        x, keep = self.x, self.keep
        if self.layer == "incoming":
            x, keep = x.transpose(0, 1), keep.T

        def edges(side: int, part: list[int] | slice) -> Tensor:
            y = self._norm("norm_in", x[part].float())
            both = self._linear("p_in", y) * self._linear("g_in", y).sigmoid()
            return both.chunk(2, -1)[side] * keep[part].unsqueeze(-1)

        left = edges(0, rows)
        return torch.cat(
            [torch.einsum("ikc,jkc->ijc", left, edges(1, p)) for p in self._parts()], 1
        )

    def _attended(self, rows: list[int], y: Tensor) -> Tensor:
        heads = len(self.weights["bias_weight"])
        q, k, v = (self._linear(n, y).unflatten(-1, (heads, -1)).transpose(1, 2) for n in "qkv")
        found = []
        for part in self._parts():
            bias = self._linear("bias", self._norm("norm", self.x[part].float())).movedim(-1, 0)
            logits = q[:, :, part] @ k.mT * q.shape[-1] ** -0.5 + bias
            found.append(logits.masked_fill(~self.keep[rows][:, None, None], -1e9).softmax(-1) @ v)
        return torch.cat(found, 2).transpose(1, 2).flatten(2)

    def _parts(self) -> list[slice]:
        return [slice(i, i + ROWS_AT_A_TIME) for i in range(0, len(self.x), ROWS_AT_A_TIME)]

    def _norm(self, name: str, x: Tensor) -> Tensor:
        weight, bias = self.weights[f"{name}_weight"], self.weights[f"{name}_bias"]
        return functional.layer_norm(x, weight.shape, weight, bias)

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self.weights[f"{name}_weight"])


if __name__ == "__main__":
    sys.exit(main())

"""Times OpenFold3's triangle attention layer, unmodified, on each route that it offers.

EVOFORMER_REPLACE=deepspeed,cuequivariance evoformer run -m benchmarks.client_layer
                                             its library routes reach evoformer
python -m benchmarks.client_layer            they reach the libraries, where those are installed
"""

import argparse
import importlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.measure import gpu_milliseconds, peak_mebibytes

CHANNELS, HEADS, WIDTH = 128, 4, 32  # as in its Pairformer

# The layer's option for each route, and the name under which it imports the op.
ROUTES = {
    "pytorch": None,
    "deepspeed": ("use_deepspeed_evo_attention", "DS4Sci_EvoformerAttention"),
    "cuequivariance": ("use_cueq_triangle_kernels", "triangle_attention"),
    "triton": ("use_triton_triangle_kernels", "TritonEvoformer"),
}
_COLUMNS = (
    *("Tokens", "Route", "Kernels", "Inference, ms", "Training, ms"),
    *("Inference, MiB", "Training, MiB", "Difference"),
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=[384, 768])
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=list(ROUTES))
    parser.add_argument("--budget-ms", type=float, default=200, help="time spent on each figure")
    arguments = parser.parse_args(argv)
    if not torch.cuda.is_available():
        raise SystemExit("Measuring needs an NVIDIA GPU, and torch finds none.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bfloat16 autocast\n")
    return print_table(arguments.routes, arguments.tokens, "cuda", arguments.budget_ms)


def print_table(routes: Sequence[str], lengths: Sequence[int], device: str, budget: float) -> int:
    """A row at a time, so that a run cut short keeps its figures. Returns 1 if ours failed."""
    layer = _openfold3("layers.triangular_attention").TriangleAttention(CHANNELS, WIDTH, HEADS)
    layer = randomise(layer).to(device)
    _print_row(_COLUMNS)
    _print_row(["---"] * len(_COLUMNS))
    status = 0
    for route in routes:
        options, owner = _look_up(route)
        if owner is None:
            print(f"{route}: OpenFold3 does not find it", file=sys.stderr)
            continue
        for tokens in lengths:
            try:
                _print_row([tokens, route, owner, *_measure(layer, options, tokens, budget)])
            except Exception as error:  # a peer can fail to compile, or run out of memory
                print(f"{route}, {tokens} tokens: {error!r}", file=sys.stderr)
                status |= owner == "evoformer"
    return status


def randomise(layer: nn.Module) -> nn.Module:
    """Models start their output projections at zero, which would hide any error."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in layer.named_parameters():
        values = torch.randn(parameter.shape, generator=generator)
        if parameter.dim() > 1:
            parameter.data = values * parameter.shape[-1] ** -0.5
        else:
            parameter.data = values * 0.1 + name.endswith("weight")
    return layer


def _openfold3(module: str) -> Any:
    try:
        return importlib.import_module(f"openfold3.core.model.{module}")
    except ModuleNotFoundError as error:
        raise SystemExit(f"{error}. Install openfold3, whose layer this times.") from None


def _look_up(route: str) -> tuple[dict[str, bool], str | None]:
    """The layer's options, and the package whose op it will then call."""
    if (names := ROUTES[route]) is None:
        return {}, "torch"
    op = getattr(_openfold3("primitives.attention"), names[1], None)
    op = getattr(op, "__self__", op)  # an autograd class's apply
    return {names[0]: True}, op and op.__module__.partition(".")[0]


def _measure(layer: nn.Module, options: dict[str, bool], tokens: int, budget: float) -> list[str]:
    device = next(layer.parameters()).device
    torch.manual_seed(0)
    pair, upstream = torch.randn(2, 1, tokens, tokens, CHANNELS, device=device)
    pair, upstream = pair.requires_grad_(), upstream.bfloat16()
    mask = torch.ones(1, tokens, tokens, device=device)  # no padding, which a kernel could skip

    def forward(**route: bool) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            update: Tensor = layer(pair, mask, **route)
        return update

    infer: Callable[[], Tensor] = torch.no_grad()(lambda: forward(**options))

    def train() -> object:
        return torch.autograd.grad(forward(**options), [pair, *layer.parameters()], upstream)

    with torch.no_grad():
        plain = forward().float()
    difference = (infer() - plain).norm() / plain.norm()
    train()  # anything that compiles does so now
    times = [f"{gpu_milliseconds(call, budget):.2f}" for call in (infer, train)]
    memory = [f"{peak_mebibytes(call):.0f}" for call in (infer, train)]
    return [*times, *memory, f"{difference:.1e}"]


def _print_row(cells: Sequence[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    sys.exit(main())

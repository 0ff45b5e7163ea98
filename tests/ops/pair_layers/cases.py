"""A layer's inputs, drawn at random, and a way to run them forward and backward."""

import contextlib
import dataclasses
from dataclasses import dataclass

import pytest
import torch

import evoformer
from tests.ops.common import BF16, F16, F32, label

MULTIPLYING, ATTENDING = ("outgoing", "incoming"), ("starting", "ending")
TRANSITIONS = ("swiglu", "relu")
LAYERS = (*MULTIPLYING, *ATTENDING, *TRANSITIONS)
# The axes along which each kind of dropout is shared.
DROPOUTS = {"rows": (-3,), "columns": (-2,), "whole rows": (-2, -1), "tokens": (-1,), "each": ()}
ONE_OF_EACH = ("incoming", "ending", "swiglu")


@dataclass(frozen=True)
class Precision:
    x: torch.dtype
    weights: torch.dtype
    autocast: torch.dtype | None = None

    @property
    def products(self):
        return self.autocast if self.autocast and self.x == F32 else self.x

    def __str__(self):
        return "-".join(label(dtype) for dtype in dataclasses.astuple(self) if dtype)


EXACT, MIXED = Precision(F32, F32), Precision(F32, F32, BF16)
# Each has kernels of its own.
PRECISIONS = (EXACT, MIXED, Precision(F32, F32, F16), Precision(BF16, F32), Precision(F16, F16))


@dataclass(frozen=True)
class Case:
    layer: str
    x: torch.Tensor
    mask: torch.Tensor | None
    weights: dict
    dout: torch.Tensor
    precision: Precision
    residual: bool = False
    eps: float = 1e-5
    update_mask: torch.Tensor | None = None

    def but(self, **changes):
        return dataclasses.replace(self, **changes)

    def with_weights(self, **changes):
        return self.but(weights=self.weights | changes)

    def to(self, device):
        names = "x", "mask", "update_mask", "dout"
        moved = {n: t.to(device) for n in names if (t := getattr(self, n)) is not None}
        weights = {name: weight.to(device) for name, weight in self.weights.items()}
        return self.but(weights=weights, **moved)

    def autocast(self):
        if self.precision.autocast is None:
            return contextlib.nullcontext()
        if (self.precision.autocast, self.x.is_cpu) == (F16, True) and torch.__version__ < "2.2":
            pytest.skip("this torch has no float16 autocast on a CPU")
        return torch.autocast(self.x.device.type, self.precision.autocast)


def weight_shapes(layer, channels, hidden, heads):
    square, narrowing, widening = (channels, channels), (channels, hidden), (hidden, channels)
    if layer in MULTIPLYING:
        both = (2 * hidden, channels)
        inward = {"norm_in": (channels,), "p_in": both, "g_in": both}
        return inward | {"norm_out": (hidden,), "p_out": narrowing, "g_out": square}
    if layer in ATTENDING:
        projections = dict.fromkeys(("q", "k", "v", "gate"), widening)
        return {"norm": (channels,), **projections, "bias": (heads, channels), "out": narrowing}
    projections = dict.fromkeys(("up", "gate") if layer == "swiglu" else ("up",), widening)
    return {"norm": (channels,), **projections, "down": narrowing}


def draw(
    layer,
    side=7,
    channels=24,
    hidden=32,
    precision=EXACT,
    *,
    batch=(),
    heads=2,
    biases=True,
    mask="scattered",
    offset=0,
    deviations=0,
    outliers=0,
    residual=False,
    dropout=None,
    seed=0,
):
    """`offset` moves x off centre, and makes a few of its channels far larger than the rest.

    As in a trained model, each channel can have an offset of its own, of about `deviations`, and
    `outliers` of them one near 1,000.
    """
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    weights = {}
    for name, shape in weight_shapes(layer, channels, hidden, heads).items():
        is_norm = len(shape) == 1
        weights[f"{name}_weight"] = (
            normal(*shape) * (0.2 if is_norm else shape[1] ** -0.5) + is_norm
        )
        if (biases or is_norm) and name not in ("q", "k", "v", "bias"):
            weights[f"{name}_bias"] = 0.3 * normal(shape[0])
    weights = {name: weight.to(precision.weights) for name, weight in weights.items()}

    x, dout = (normal(*batch, side, side, channels) for _ in range(2))
    if offset:
        x = x * offset / 100 * normal(channels).exp() + offset
    if deviations or outliers:
        levels = deviations * normal(channels)
        large = torch.randperm(channels, generator=generator)[:outliers]
        levels[large] = normal(outliers).sign() * (1000 + 100 * normal(outliers))
        x = x + levels
    keep = None if layer in TRANSITIONS else draw_mask(mask, (*batch, side, side), generator)
    dout = dout.to(precision.x if residual else precision.products)
    case = Case(layer, x.to(precision.x), keep, weights, dout, precision, residual)
    if dropout is None:
        return case
    shape = [1 if axis - x.dim() in DROPOUTS[dropout] else n for axis, n in enumerate(x.shape)]
    return case.but(update_mask=(torch.rand(shape, generator=generator) > 0.25) / 0.75)


def draw_mask(kind, shape, generator):
    if kind is None:
        return None
    if kind == "padded":
        is_token = torch.arange(shape[-1]) < (2 * shape[-1] + 2) // 3
        return (is_token[:, None] & is_token).expand(shape).float()
    assert kind == "scattered"
    return torch.rand(shape, generator=generator) > 0.25


LAYOUTS = ("transposed", "batch last", "wider", "strided channels", "misaligned", "negated")


def arrange(tensor, layout):
    """A copy with the same values, laid out differently in memory."""
    if layout == "contiguous":
        return tensor.clone()
    if layout == "transposed":
        return (
            tensor.transpose(-3, -2).clone(memory_format=torch.contiguous_format).transpose(-3, -2)
        )
    if layout == "batch last":
        return tensor.movedim(0, -2).clone(memory_format=torch.contiguous_format).movedim(-2, 0)
    if layout == "wider":
        return torch.cat([tensor, tensor], -1)[..., tensor.shape[-1] :]
    if layout == "strided channels":
        return torch.stack([tensor, tensor], -1)[..., 0]
    if layout == "misaligned":
        return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
    assert layout == "negated"
    return torch._neg_view(-tensor)


def ours(case, x, weights, **options):
    options = {
        "eps": case.eps,
        "residual": case.residual,
        "update_mask": case.update_mask,
    } | options
    if case.layer in MULTIPLYING:
        return evoformer.triangle_multiplicative_update(
            x, case.layer, case.mask, **weights, **options
        )
    if case.layer in ATTENDING:
        return evoformer.triangle_self_attention(x, case.layer, case.mask, **weights, **options)
    return evoformer.transition(x, **weights, **options)


def _forward(case, call):
    leaves = {
        name: t.detach().requires_grad_() for name, t in {"x": case.x, **case.weights}.items()
    }
    x, *parameters = leaves.values()
    with case.autocast():
        out = call(case, x, dict(zip(case.weights, parameters, strict=True)))
    return out, {f"d{name}": leaf for name, leaf in leaves.items()}


def run(case, call=ours):
    """The output and every gradient, by name."""
    out, leaves = _forward(case, call)
    gradients = torch.autograd.grad(out, list(leaves.values()), case.dout)
    return {"out": out.detach()} | dict(zip(leaves, gradients, strict=True))


def run_each(case, douts, call):
    """The same with a first axis, which for a gradient goes over the douts."""
    out, leaves = _forward(case, call)
    each = [torch.autograd.grad(out, list(leaves.values()), d, retain_graph=True) for d in douts]
    gradients = map(torch.stack, zip(*each, strict=True))
    return {"out": out.detach()[None]} | dict(zip(leaves, gradients, strict=False))


def predict(case, **options):
    with torch.no_grad(), case.autocast():
        return ours(case, case.x, case.weights, **options)

"""Seeded inputs, and the ways in which callers lay them out and pass them."""

import math
from dataclasses import dataclass, replace

import torch

import evoformer
from tests.ops.common import BF16, F32, normal

INPUTS = ("q", "k", "v", "bias", "mask")
USUAL_GRADIENTS = ("q", "k", "v", "bias")
MASK_KINDS = ("bool", "-1e9", "-inf", "-1e4", "min")
LAYOUTS = ("contiguous", "heads first", "reversed", "odd offset", "gaps", "padded", "packed")


@dataclass(frozen=True)
class Case:
    """Arguments for evoformer.attention, and the gradient of its output."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    bias: torch.Tensor | None
    mask: torch.Tensor | None
    dout: torch.Tensor
    scale: float | None = None

    def but(self, **changes):
        return replace(self, **changes)

    def to(self, device):
        return self.but(**{name: t.to(device) for name, t in self.tensors().items()})

    def tensors(self):
        return {name: t for name in (*INPUTS, "dout") if (t := getattr(self, name)) is not None}

    def masked(self, keep, kind):
        """With `keep`, a bool [*, N, Lk], as its mask."""
        return self.but(mask=as_mask(keep[..., None, None, :], kind, self.q.dtype))

    def rows(self, span):
        """Some rows of a case whose bias is shared."""
        tensors = self.tensors()
        del tensors["bias"]
        return self.but(**{name: t[..., span, :, :, :] for name, t in tensors.items()})


def draw(
    rows=3, queries=21, heads=2, width=32, dtype=BF16, *,
    keys=None, batch=(1,), mask="-1e9", seed=0, device="cpu",
):  # fmt: skip
    """Normal values, a shared pair bias, and a mask that drops a sixth of the keys.

    With fewer than three rows, Hopper's own kernels would not be the ones to run.
    """
    keys = queries if keys is None else keys
    seeds = iter(range(8 * seed, 8 * seed + 8))
    q, k, v, dout = (
        normal((*batch, rows, length, heads, width), dtype, next(seeds), device)
        for length in (queries, keys, keys, queries)
    )
    bias = normal((*batch, 1, heads, queries, keys), dtype, next(seeds), device)
    keep = normal((*batch, rows, keys), F32, next(seeds), device) > -1
    return Case(q, k, v, bias, None, dout).masked(keep, mask)


def as_mask(keep, kind, dtype):
    if kind is None or kind == "bool":
        return keep if kind else None
    value = torch.finfo(dtype).min if kind == "min" else float(kind)
    # Through float32, as models do: -1e9 becomes -inf in float16.
    return torch.where(keep, 0.0, value).to(dtype)


def spans(keys, *kept):
    """A row for each (begin, end), which keeps those keys."""
    index = torch.arange(keys)
    return torch.stack([(begin <= index) & (index < end) for begin, end in kept])[None]


def arrange(tensor, layout):
    """The same values in other memory. What lies between them is NaN, or True in a mask."""

    def blank(*shape):
        return tensor.new_full(shape, math.nan if tensor.is_floating_point() else 1)

    if layout == "contiguous" or tensor.dim() < 3:
        return tensor.clone()
    *outer, last = tensor.shape
    axes = list(range(tensor.dim()))
    match layout:
        case "heads first":
            return tensor.transpose(-2, -3).contiguous().transpose(-2, -3)
        case "heads last":  # a pair bias, as a linear layer leaves it
            return tensor.movedim(-3, -1).contiguous().movedim(-1, -3)
        case "reversed":
            return tensor.permute(axes[::-1]).contiguous().permute(axes[::-1])
        case "odd offset":
            return blank(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
        case "gaps":
            return blank(*outer, 2 * last)[..., ::2].copy_(tensor)
        case "padded":
            return blank(*outer, last + 3)[..., :last].copy_(tensor)
        case "packed":  # one third of a fused projection
            return blank(*outer[:-1], 3, outer[-1], last)[..., 1, :, :].copy_(tensor)
        case "negated":  # lazily, as the imaginary part of a conjugate is
            return torch._neg_view(-tensor)
    raise ValueError(layout)


def via_attention(q, k, v, bias, mask, scale):
    return evoformer.attention(q, k, v, bias, mask, scale)


def via_deepspeed(q, k, v, bias, mask, scale):
    assert scale is None
    return evoformer.DS4Sci_EvoformerAttention(q, k, v, [mask, bias])


def via_triangle(q, k, v, bias, mask, scale):
    """An int32 mask holds each row's length."""
    q, k, v = [t.transpose(-2, -3) for t in (q, k, v)]
    if mask is not None and mask.dtype == torch.int32:
        out = evoformer.triangle_attention(q, k, v, bias, scale=scale, kv_lengths=mask)
    else:
        out = evoformer.triangle_attention(q, k, v, bias, mask, scale)
    return out.transpose(-2, -3)


def run(case, call=via_attention, layouts=None, wanted=USUAL_GRADIENTS):
    """The output and the wanted gradients, by name. `layouts` maps a tensor's name to its own."""
    tensors = case.tensors()
    for name in tensors.keys() & (layouts or {}).keys():
        tensors[name] = arrange(tensors[name], layouts[name])
    leaves = {
        name: tensors[name].detach().requires_grad_()
        for name in wanted
        if name in tensors and tensors[name].is_floating_point()
    }
    out = call(*map((tensors | leaves).get, INPUTS), case.scale)
    gradients = torch.autograd.grad(out, list(leaves.values()), tensors["dout"]) if leaves else ()
    return {"out": out.detach()} | {f"d{n}": g for n, g in zip(leaves, gradients, strict=True)}

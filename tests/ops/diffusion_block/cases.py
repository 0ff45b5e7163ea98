"""Inputs for a diffusion block, the block in plain PyTorch, and the bound on our error."""

from typing import NamedTuple

import torch
from torch.nn import functional

from evoformer._ops.diffusion_block import OP, WEIGHTS
from evoformer._torch import dispatch

EPS = 1e-5
SHARED = "condition", "mask", "update_mask"


class Case(NamedTuple):
    tokens: int = 11
    batch: int = 2
    samples: int = 3
    channels: int = 40
    condition: int = 24
    heads: int = 2
    hidden: int = 32
    width: int = 80
    is_shared: bool = False  # the samples have one condition, and one of each mask
    absent: tuple[str, ...] = ()


BOLTZ = Case(150, 1, 2, 768, 768, 16, 768, 1536, absent=("update_mask",))
PROTENIX = BOLTZ._replace(condition=384, absent=("factor_weight", "mask", "update_mask"))
OPENFOLD3 = PROTENIX._replace(is_shared=True, absent=("factor_weight",))


def inputs_of(case, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    shared = case.batch, 1 if case.is_shared else case.samples, case.tokens
    keep = (normal(*shared) > -1).float()
    keep[..., :1] = 1
    inputs = {
        "x": normal(case.batch, case.samples, case.tokens, case.channels),
        "condition": normal(*shared, case.condition),
        "bias": normal(case.batch, case.heads, case.tokens, case.tokens),
        "mask": (keep - 1) * 1e6,
        "update_mask": keep,
    }
    for name, axes in WEIGHTS.items():
        weight = normal(*(getattr(case, axis) for axis in axes))
        inputs[name] = weight * weight.shape[1] ** -0.5 if weight.dim() == 2 else weight
    return {name: tensor for name, tensor in inputs.items() if name not in case.absent}


def ours(inputs):
    return dispatch.call(OP, [inputs.get(name) for name in OP.inputs], (EPS,))


def plain(t):
    def linear(name, x):
        return functional.linear(x, t[f"{name}_weight"], t.get(f"{name}_bias"))

    def norm(x, weight=None):
        return functional.layer_norm(x, x.shape[-1:], weight, None, EPS)

    def conditioned(half, x):
        s = norm(t["condition"], t.get(f"{half}_norm_weight"))
        y = linear(f"{half}_scale", s).sigmoid() * norm(x) + linear(f"{half}_shift", s)
        return y, linear(f"{half}_output", t["condition"]).sigmoid()

    y, gate = conditioned("attention", t["x"])
    heads = t["bias"].shape[1]
    q, k, v = (linear(name, y).unflatten(-1, (heads, -1)).transpose(2, 3) for name in "qkv")
    logits = q @ k.mT / q.shape[-1] ** 0.5 + t["bias"][:, None]
    logits = logits + t["mask"][:, :, None, None] if "mask" in t else logits
    attended = (logits.softmax(-1) @ v).transpose(2, 3).flatten(-2)
    x = t["x"] + gate * linear("out", attended * linear("gate", y).sigmoid())

    y, gate = conditioned("transition", x)
    hidden = functional.silu(linear("swish", y)) * linear("up", y)
    update = gate * linear("down", hidden * linear("factor", y) if "factor_weight" in t else hidden)
    return x + (update * t["update_mask"][..., None] if "update_mask" in t else update)


def errors(inputs, device):
    """Ours and PyTorch's, against float64."""
    placed = {name: tensor.to(device) for name, tensor in inputs.items()}
    truth = plain({name: tensor.double() for name, tensor in placed.items()})
    return [float((block(placed) - truth).norm() / truth.norm()) for block in (ours, plain)]


def assert_as_accurate(inputs, device):
    """At most twice PyTorch's error. Below float32's rounding, a ratio would mean nothing."""
    error, own = errors(inputs, device)
    assert error <= 2 * max(own, 2**-24), (error, own)

"""Inputs for a diffusion transformer, the same in plain PyTorch, and the bound on our error."""

import contextlib
from typing import NamedTuple
from unittest import mock

import torch
from torch.nn import functional

from evoformer._ops.diffusion_transformer import AXES, HEAD_NORMS, OP, WEIGHTS, abi, hopper
from evoformer._torch import dispatch, programs
from evoformer._torch.cache import Cache

EPS = 1e-5
KEY_NORM = tuple(name for name in WEIGHTS if name.startswith("key_"))


class Case(NamedTuple):
    tokens: int = 11
    batch: int = 2
    samples: int = 3
    layers: int = 2
    channels: int = 40
    condition: int = 24
    heads: int = 2
    hidden: int = 64
    width: int = 80
    pair: int = 0  # its channels, if it is projected
    keys: int = 0  # of each window, if these are atoms
    is_shared: bool = False  # the samples have one condition
    is_chained: bool = False
    is_fast: bool = False
    absent: tuple[str, ...] = KEY_NORM
    has_head_norms: bool = False
    is_parallel: bool = False


_TOKENS = Case(150, 1, 2, 2, 768, 384, 16, 768, 1536, 128)
_ATOMS = Case(333, 1, 2, 3, 128, 128, 4, 128, 256, 16, 128, is_shared=True)
_RF3 = {"absent": (*KEY_NORM, "factor_weight", "update_mask", "q_bias")}
_RF3 |= {"has_head_norms": True, "is_parallel": True}
MODELS = {
    "boltz": _TOKENS._replace(condition=768, pair=0, absent=(*KEY_NORM, "update_mask")),
    "protenix": _TOKENS._replace(absent=(*KEY_NORM, "factor_weight", "mask", "update_mask")),
    "openfold3": _TOKENS._replace(is_shared=True, absent=(*KEY_NORM, "factor_weight")),
    "boltz atoms": _ATOMS._replace(pair=0),
    "protenix atoms": _ATOMS._replace(is_chained=True, absent=("factor_weight", "update_mask")),
    "openfold3 atoms": _ATOMS._replace(absent=("factor_weight",)),
    "rf3": _TOKENS._replace(**_RF3),
    "rf3 atoms": _ATOMS._replace(**_RF3),
}


def inputs_of(case, seed=0):
    generator = torch.Generator().manual_seed(seed)
    windows = -(-case.tokens // 32) if case.keys else 1
    sizes = case._asdict() | {"windows": windows, "keys": case.keys or case.tokens}
    sizes |= {"queries": 32 * windows if case.keys else case.tokens}
    sizes |= {"pair": case.pair or case.layers * case.heads}
    absent = {*case.absent, *(["condition"] if case.keys else ["atom_condition", "keys"])}
    inputs = {}
    for name, axes in AXES.items():
        if name in HEAD_NORMS and not case.has_head_norms:
            continue
        shared = {"samples": 1} if case.is_shared and "condition" in name else {}
        t = torch.randn([(sizes | shared)[axis] for axis in axes], generator=generator)
        if name.endswith("mask"):
            keep = (t > -1).float().index_fill(-1, torch.arange(min(t.shape[-1], 1)), 1)
            t = keep if name == "update_mask" else (keep - 1) * 1e6
        elif name == "keys":  # some past each end
            t = (32 * torch.arange(windows)[:, None] + 16 + 20 * t).int()
        elif name in WEIGHTS and t.dim() == 3:
            t *= t.shape[2] ** -0.5
        if name not in absent and (name != "pair_weight" or case.pair):
            inputs[name] = t
    return inputs


def options_of(case):
    return EPS, case.heads, case.is_chained, case.is_fast, case.is_parallel


def ours(case, inputs):
    return dispatch.call(OP, [inputs.get(name) for name in OP.inputs], options_of(case))


@contextlib.contextmanager
def with_tiling(index):
    """On Hopper, each step that has so many takes that one."""

    def tiling(stem):
        return index % abi.HOPPER_TILINGS[stem] + 1

    with mock.patch.object(hopper, "tiling", tiling), mock.patch.object(programs, "cache", Cache()):
        yield


def plain(case, inputs, matmul=torch.matmul):
    x = inputs["x"]
    for layer in range(case.layers):
        t = {name: t[layer] if name in WEIGHTS else t for name, t in inputs.items()}
        if not case.pair:
            t["pair"] = t["pair"].unflatten(-1, (-1, case.heads))[..., layer, :]
        x = _layer(case, t, x, matmul)
    return x


def _layer(case, t, x, matmul):
    condition = t["atom_condition" if case.keys else "condition"]

    def linear(name, x):
        return matmul(x, t[f"{name}_weight"].T) + t.get(f"{name}_bias", 0)

    def norm(x, weight=None):
        return functional.layer_norm(x, x.shape[-1:], weight, None, EPS)

    def projected(name, x):
        x, gain, offset = linear(name, x), *(t.get(f"{name}_norm_{n}") for n in ("weight", "bias"))
        return x if gain is None else functional.layer_norm(x, x.shape[-1:], gain, offset, EPS)

    def conditioned(name, x):
        s = norm(condition, t.get(f"{name}_norm_weight"))
        return linear(f"{name}_scale", s).sigmoid() * norm(x) + linear(f"{name}_shift", s)

    def by_head(x):
        """[batch, samples, windows, heads, tokens, width]"""
        return x.unflatten(-1, (case.heads, -1)).transpose(-3, -2)

    def in_windows(x):
        if not case.keys:
            return x.unsqueeze(2)
        return functional.pad(x, (0, 0, 0, -case.tokens % 32)).unflatten(2, (-1, 32))

    def of_keys(x):
        if not case.keys:
            return x.unsqueeze(2)
        x, places = functional.pad(x, (0, 0, 0, 1)), t["keys"].long().clamp(-1, case.tokens)
        return torch.stack([one[:, own] for one, own in zip(x, places, strict=True)])

    y = others = conditioned("attention", x)
    if "key_scale_weight" in t:
        others = conditioned("key", y if case.is_chained else x)
    q = by_head(in_windows(projected("q", y)))
    k, v = (by_head(of_keys(projected(name, others))) for name in "kv")
    bias = linear("pair", t["pair"]) if case.pair else t["pair"]
    bias = bias.unflatten(1, (q.shape[2], -1)).movedim(-1, 2)[:, None]
    logits = matmul(q, k.mT) / q.shape[-1] ** 0.5 + bias
    logits = logits + t["mask"][:, None, :, None, None] if "mask" in t else logits
    attended = matmul(logits.softmax(-1), v).transpose(-3, -2).flatten(-2).flatten(2, 3)
    update = linear("out", attended[:, :, : case.tokens] * linear("gate", y).sigmoid())
    x, before = x + linear("attention_output", condition).sigmoid() * update, x

    y = conditioned("transition", before if case.is_parallel else x)
    hidden = functional.silu(linear("swish", y)) * linear("up", y)
    update = linear("down", hidden * linear("factor", y) if "factor_weight" in t else hidden)
    update = linear("transition_output", condition).sigmoid() * update
    return x + (update * t["update_mask"][:, None, :, None] if "update_mask" in t else update)


def in_tf32(a, b):
    """A CPU has none, so the operands are rounded to it here."""
    return torch.matmul(*((t.view(torch.int32) + 4096 & -8192).view(t.dtype) for t in (a, b)))


def in_bfloat16(a, b):
    return torch.matmul(a.bfloat16(), b.bfloat16()).float()


def errors(case, inputs, device, matmul=torch.matmul):
    """Ours and PyTorch's, against float64."""
    placed = {name: tensor.to(device) for name, tensor in inputs.items()}
    truth = plain(case, {n: t.double() if t.is_floating_point() else t for n, t in placed.items()})
    results = ours(case, placed), plain(case, placed, matmul)
    return [float((result - truth).norm() / truth.norm()) for result in results]


def assert_as_accurate(case, inputs, device, matmul=torch.matmul):
    """At most twice PyTorch's error. Below float32's rounding, a ratio would mean nothing."""
    error, own = errors(case, inputs, device, matmul)
    assert error <= 2 * max(own, 2**-24), (error, own)

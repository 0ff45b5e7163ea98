"""Each implementation of the layers. The leaves are x and then every weight."""

import importlib
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.op import Contender
from benchmarks.pair_layers import bionemo
from benchmarks.pair_layers.cases import ATTENDING, MULTIPLYING, Inputs

Weights = dict[str, Tensor]
# Takes the layer's name, x, the mask and the weights, and gives x + update.
Layers = Callable[[str, Tensor, Tensor, Weights], Tensor]


def contender(layers: Layers, inputs: Inputs) -> Contender:
    x = inputs.x.detach().requires_grad_()
    weights = {
        layer: {name: weight.detach().requires_grad_() for name, weight in named.items()}
        for layer, named in inputs.weights.items()
    }

    def forward() -> Tensor:
        stream = x
        with torch.autocast(x.device.type, inputs.dtype, inputs.dtype != torch.float32):
            for layer, named in weights.items():
                stream = layers(layer, stream, inputs.mask, named)
        return stream

    leaves = x, *(weight for named in weights.values() for weight in named.values())
    return Contender(forward, leaves, inputs.dout, lambda out: out)


def plain(
    layer: str, x: Tensor, mask: Tensor, weights: Weights, attend: Callable[..., Tensor]
) -> Tensor:
    """`attend` takes cuEquivariance's arguments."""

    def apply(name: str, y: Tensor) -> Tensor:
        weight = weights[f"{name}_weight"]
        if name.startswith("norm"):
            return functional.layer_norm(y, weight.shape, weight, weights[f"{name}_bias"])
        return functional.linear(y, weight)

    if layer == "ending":
        return plain("starting", x.transpose(1, 2), mask.mT, weights, attend).transpose(1, 2)
    if layer == "starting":
        y = apply("norm", x)
        bias = apply("bias", y).movedim(-1, 1).unsqueeze(1)
        q, k, v = (apply(n, y).unflatten(-1, (bias.shape[2], -1)).transpose(2, 3) for n in "qkv")
        attended = attend(q, k, v, bias, mask[:, :, None, None]).transpose(2, 3).flatten(-2)
        return x + apply("out", attended * apply("gate", y).sigmoid())
    if layer in MULTIPLYING:
        y = apply("norm_in", x)
        edges = (apply("p_in", y) * apply("g_in", y).sigmoid() * mask[..., None]).movedim(-1, 1)
        left, right = edges.chunk(2, 1)
        product = left @ right.mT if layer == "outgoing" else left.mT @ right
        update = apply("p_out", apply("norm_out", product.movedim(1, -1)))
        return x + update * apply("g_out", y).sigmoid()
    y = apply("norm", x)
    return x + apply("down", functional.silu(apply("gate", y)) * apply("up", y))


def sdpa(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, keep: Tensor) -> Tensor:
    addend = bias[0].masked_fill(~keep[0], -1e4).contiguous()
    return functional.scaled_dot_product_attention(q[0], k[0], v[0], addend).unsqueeze(0)


def _evoformer(layer: str, x: Tensor, mask: Tensor, weights: Weights) -> Tensor:
    import evoformer

    if layer in MULTIPLYING:
        return evoformer.triangle_multiplicative_update(x, layer, mask, **weights, residual=True)
    if layer in ATTENDING:
        return evoformer.triangle_self_attention(x, layer, mask, **weights, residual=True)
    return evoformer.transition(x, **weights, residual=True)


def _cuequivariance(layer: str, x: Tensor, mask: Tensor, weights: Weights) -> Tensor:
    """As the models call it. It has no transition."""
    library = importlib.import_module("cuequivariance_torch")
    if layer in MULTIPLYING:
        return x + library.triangle_multiplicative_update(x, layer, mask, **weights)
    return plain(layer, x, mask, weights, library.triangle_attention)


def _compiled(inputs: Inputs) -> Contender:
    """Around our attention, which is faster than any that torch can compile."""
    from evoformer import triangle_attention

    torch.compiler.reset()  # past its limit of recompilations, torch would run it unfused
    return contender(
        torch.compile(partial(plain, attend=triangle_attention), dynamic=False), inputs
    )


# The module that each one needs, and how to set it up.
IMPLEMENTATIONS: dict[str, tuple[str, Callable[[Inputs], Contender]]] = {
    "evoformer": ("evoformer", partial(contender, _evoformer)),
    "sdpa": ("torch", partial(contender, partial(plain, attend=sdpa))),
    "cuequivariance": ("cuequivariance_torch", partial(contender, _cuequivariance)),
    "bionemo": ("bionemo_ir", bionemo.contender),
    "compiled": ("triton", _compiled),
}

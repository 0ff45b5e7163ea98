"""The layers of NVIDIA's BioNeMo inference runtime, which has no backward pass.

It is set up for its fastest kernels: 16-bit weights, and masks that are summarised beforehand.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.op import Contender
from benchmarks.pair_layers.cases import ATTENDING, MULTIPLYING, Inputs

_BACKEND = "Heuristic"
# Its linear layers and norms that have other names than ours, or that stack several of ours.
_OUR_NAMES = {
    "layer_norm": ["norm"],
    "pair_bias_proj": ["bias"],
    "mha.in_proj": ["q", "k", "v", "gate"],
    "mha.o_proj": ["out"],
    "fused_fc2_fc1": ["up", "gate"],
    "fc3": ["down"],
}


def contender(inputs: Inputs) -> Contender:
    if inputs.x.dtype != inputs.dtype or inputs.dtype == torch.float32:
        raise NotImplementedError("its fused kernels take only a 16-bit x")
    layers = [_layer(name, inputs) for name in inputs.weights]

    def forward() -> Tensor:
        x = inputs.x
        for layer in layers:
            x = layer(x, residual=True)
        return x

    return Contender(forward, (), inputs.dout, lambda out: out)


def _layer(name: str, inputs: Inputs) -> Callable[..., Tensor]:
    weights, dtype, channels = inputs.weights[name], inputs.dtype, inputs.x.shape[-1]
    nodes, mask = _import("layers.triangle_nodes"), inputs.mask.to(dtype)
    summary = _import("attention_backend.utils").precompute_pair_masks(_BACKEND, mask, dtype=dtype)
    lengths = summary.mask_bias, summary.mask_bias_transposed
    if name in MULTIPLYING:
        module = nodes.TriangleMultiplicationNode(
            dim=channels,
            multiplication_type=nodes.TriangleMultiplicationNodeType[name.upper()],
            dtype=dtype,
            high_precision=False,
            pad_tokens=True,
        )
        options = {"mask": mask}
        options["trimul_metadata"] = nodes.precompute_trimul_metadata(inputs.x, *lengths)
        return partial(_loaded(module, weights), **options)
    if name in ATTENDING:
        heads, node = len(weights["bias_weight"]), nodes.TriangleAttentionNodeType[name.upper()]
        module = nodes.TriangleAttentionNode(
            channels, channels // heads, heads, node, dtype=dtype, attn_backend=_BACKEND
        )
        return partial(_loaded(module, weights), mask=mask, mask_bias=lengths[node], buffers={})
    module = _import("layers.transition").Transition(
        channels, len(weights["up_weight"]), dtype=dtype
    )
    return _loaded(module, weights)


def _loaded(module: Any, weights: dict[str, Tensor]) -> Callable[..., Tensor]:
    module.requires_grad_(False).eval().cuda()
    for path, parameter in module.named_parameters():
        theirs, kind = path.rsplit(".", 1)
        parts = [weights[f"{ours}_{kind}"] for ours in _OUR_NAMES.get(theirs, [theirs])]
        torch.cat([part.to(parameter.dtype) for part in parts], out=parameter.data)
    if hasattr(module, "post_load_weights"):
        module.post_load_weights()
    call: Callable[..., Tensor] = module
    return call


def _import(module: str) -> Any:
    return importlib.import_module(f"bionemo_ir._torch.{module}")

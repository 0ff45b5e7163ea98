"""Protenix, and its v2. Its attention with a pair bias is already fused, by torch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from evoformer.compat.models import fused, lineage
from evoformer.compat.models.replacement import Adapter, Draw, Replacement

_PAIR_LAYERS = ("tri_mul_out", "tri_mul_in", "tri_att_start", "tri_att_end", "pair_transition")


def _transition_of(layer: Any) -> fused.Fused:
    gate, up = layer.linear_no_bias_a, layer.linear_no_bias_b
    return fused.transition(layer.layernorm1, up, gate, layer.linear_no_bias)


def _transition(layer: Any, x: Tensor) -> Tensor:
    out = fused.update(_transition_of(layer), x)
    return out if layer.training else out.to(torch.promote_types(out.dtype, x.dtype))


def _block(
    block: Any, s: Tensor | None, z: Tensor, pair_mask: Tensor | None, inplace_safe: bool = False
) -> tuple[Tensor | None, Tensor]:
    has_dropout = block.training and block.p_drop > 0 and not inplace_safe
    layers = [lineage.multiplication_of(layer) for layer in (block.tri_mul_out, block.tri_mul_in)]
    layers += [lineage.attention_of(block.tri_att_start)]
    # The block transposes z for its second attention, which is itself a starting node.
    ending = lineage.attention_of(block.tri_att_end)
    for index, layer in enumerate(
        [*layers, ending._replace(is_transposed=not ending.is_transposed)]
    ):
        dropout = None
        if has_dropout:
            dropout = fused.shared_dropout(partial(functional.dropout, p=block.p_drop), z)
            dropout = dropout.transpose(-3, -2) if index == 3 else dropout
        z = fused.added(layer, z, pair_mask, inplace_safe, update_mask=dropout)
    z = fused.added(_transition_of(block.pair_transition), z, None, inplace_safe)
    if block.c_s > 0:
        s = s + block.attention_pair_bias(a=s, s=None, z=z)
        s = s + block.single_transition(s)
    return s, z


def _block_example(block: Any, draw: Draw) -> dict[str, Any]:
    s = draw.single(block.c_s) if block.c_s > 0 else None
    return {"s": s, "z": draw.pair(block.tri_mul_out.c_z), "pair_mask": draw.pair_mask()}


ADAPTER = Adapter(
    (
        lineage.multiplication("protenix.model.triangular.triangular"),
        lineage.triangle_attention("protenix.model.triangular.triangular"),
        lineage.layer_norm("protenix.model.triangular.layers", "OpenFoldLayerNorm"),
        Replacement(
            "protenix.model.modules.primitives",
            ("Transition",),
            _transition,
            lambda layer, draw: {"x": draw.pair(layer.c_in)},
        ),
        Replacement(
            "protenix.model.modules.pairformer",
            ("PairformerBlock",),
            _block,
            _block_example,
            lambda block, s, z, pair_mask, **_: fused.is_pair(z, pair_mask),
            _PAIR_LAYERS,
        ),
    ),
    primitives=("Linear", "OpenfoldLinear", "FusedLayerNorm", "Attention"),
)

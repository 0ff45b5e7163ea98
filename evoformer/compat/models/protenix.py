"""Protenix, and its v2. Its attention with a pair bias is already fused, by torch."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from evoformer.compat.models import fused, lineage, settings
from evoformer.compat.models.replacement import Adapter, Draw, Replacement

_TRIANGULAR = "protenix.model.triangular"
_BEFORE_1 = "protenix.openfold_local.model"  # where those layers were before version 1


def _transition_of(layer: Any) -> fused.Fused:
    gate, up = layer.linear_no_bias_a, layer.linear_no_bias_b
    return fused.transition(layer.layernorm1, up, gate, layer.linear_no_bias)


def _transition(layer: Any, x: Tensor) -> Tensor:
    out = fused.update(_transition_of(layer), x)
    return out if layer.training else out.to(torch.promote_types(out.dtype, x.dtype))


def _check_transition(layer: Any) -> None:
    settings.expect_taken(_transition_of(layer), layer.layernorm1)


def _check_block(block: Any) -> None:
    lineage.check_triangles(block)
    _check_transition(block.pair_transition)
    settings.expect(block.dropout_row, batch_dim=[-3])


def _dropout_rate(block: Any) -> Any:
    if hasattr(block, "p_drop"):
        return block.p_drop if block.training else 0
    dropout = block.dropout_row.dropout
    return dropout.p if dropout.training else 0


def _block(
    block: Any, s: Tensor | None, z: Tensor, pair_mask: Tensor | None, inplace_safe: bool = False
) -> tuple[Tensor | None, Tensor]:
    rate = 0 if inplace_safe else _dropout_rate(block)
    layers = [lineage.multiplication_of(layer) for layer in (block.tri_mul_out, block.tri_mul_in)]
    layers += [lineage.attention_of(block.tri_att_start)]
    # The block transposes z for its second attention, which is itself a starting node.
    ending = lineage.attention_of(block.tri_att_end)
    for index, layer in enumerate(
        [*layers, ending._replace(is_transposed=not ending.is_transposed)]
    ):
        dropout = None
        if rate > 0:
            dropout = fused.shared_dropout(partial(functional.dropout, p=rate), z)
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
        lineage.multiplication(f"{_TRIANGULAR}.triangular"),
        lineage.triangle_attention(f"{_TRIANGULAR}.triangular"),
        lineage.biased_attention(f"{_TRIANGULAR}.layers"),
        lineage.layer_norm(f"{_TRIANGULAR}.layers", "OpenFoldLayerNorm"),
        lineage.multiplication(f"{_BEFORE_1}.triangular_multiplicative_update"),
        lineage.triangle_attention(f"{_BEFORE_1}.triangular_attention"),
        lineage.biased_attention(f"{_BEFORE_1}.primitives"),
        Replacement(
            "protenix.model.modules.primitives",
            ("Transition",),
            _transition,
            lambda layer, draw: {"x": draw.pair(layer.c_in)},
            check=_check_transition,
        ),
        Replacement(
            "protenix.model.modules.pairformer",
            ("PairformerBlock",),
            _block,
            _block_example,
            lambda block, s, **rest: lineage.fits_block(block, **rest),
            _check_block,
            called=("attention_pair_bias", "single_transition"),
            is_block=True,
        ),
    ),
    sources=("protenix.",),
)

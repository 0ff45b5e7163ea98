"""Layers that several models have from OpenFold, under its names for their children."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from evoformer.compat.models import fused
from evoformer.compat.models.replacement import BATCH, TOKENS, Draw, Replacement

MULTIPLICATIONS = tuple(
    f"TriangleMultiplicat{end}" for end in ("iveUpdate", "ionOutgoing", "ionIncoming")
)
FUSED_MULTIPLICATIONS = tuple(f"Fused{name}" for name in MULTIPLICATIONS)
ATTENTIONS = tuple(f"TriangleAttention{end}" for end in ("", "StartingNode", "EndingNode"))


def multiplication_of(layer: Any) -> fused.Fused:
    if hasattr(layer, "linear_ab_p"):
        values, gates = layer.linear_ab_p, layer.linear_ab_g
    else:
        values = fused.stacked(layer.linear_a_p, layer.linear_b_p)
        gates = fused.stacked(layer.linear_a_g, layer.linear_b_g)
    return fused.multiplication(
        layer.layer_norm_in, values, gates,
        layer.layer_norm_out, layer.linear_z, layer.linear_g, not layer._outgoing,
    )  # fmt: skip


def attention_of(layer: Any) -> fused.Fused:
    heads, bias = layer.mha, layer.linear_z if hasattr(layer, "linear_z") else layer.linear
    projections = heads.linear_q, heads.linear_k, heads.linear_v, bias
    return fused.self_attention(
        layer.layer_norm, projections, heads.linear_g, heads.linear_o, not layer.starting, layer.inf
    )


def multiplication(module: str, classes: tuple[str, ...] = MULTIPLICATIONS) -> Replacement:
    def forward(
        layer: Any,
        z: Tensor,
        mask: Tensor | None = None,
        inplace_safe: bool = False,
        _add_with_inplace: bool = False,
    ) -> Tensor:
        if inplace_safe:
            return fused.added(multiplication_of(layer), z, mask, may_overwrite=True)
        return fused.update(multiplication_of(layer), z, mask)

    def fits(layer: Any, z: Tensor, **rest: Any) -> bool:
        # With no sum, some versions overwrite z with the update and some do not.
        is_clear = not rest.get("inplace_safe") or bool(rest.get("_add_with_inplace"))
        return is_clear and fused.is_pair(z, rest.get("mask"))

    def example(layer: Any, draw: Draw) -> dict[str, Any]:
        return {"z": draw.pair(layer.linear_g.in_features), "mask": draw.pair_mask()}

    return Replacement(module, classes, forward, example, fits)


def triangle_attention(module: str, classes: tuple[str, ...] = ATTENTIONS) -> Replacement:
    def forward(
        layer: Any,
        x: Tensor,
        mask: Tensor | None = None,
        transpose_bias: bool = False,
        inplace_safe: bool = False,  # it lets the layer reuse its own memory, never x
    ) -> Tensor:
        return fused.update(attention_of(layer), x, mask, is_bias_transposed=bool(transpose_bias))

    def example(layer: Any, draw: Draw) -> dict[str, Any]:
        return {"x": draw.pair(layer.c_in), "mask": draw.pair_mask()}

    return Replacement(module, classes, forward, example, fits_pair)


def biased_attention(module: str) -> Replacement:
    """The class Attention, which serves the single track, diffusion and MSA rows."""

    def forward(
        layer: Any,
        q_x: Tensor,
        kv_x: Tensor,
        biases: Sequence[Tensor] | None = None,
        use_high_precision: bool = False,
    ) -> Tensor:
        q = fused.by_head(layer.linear_q, q_x, layer.no_heads)
        k, v = [fused.by_head(f, kv_x, layer.no_heads) for f in (layer.linear_k, layer.linear_v)]
        out: Tensor = layer._wrap_up(fused.attend(q, k, v, biases or (), use_high_precision), q_x)
        return out

    def fits(layer: Any, q_x: Tensor, **rest: Any) -> bool:
        has_few_biases = len(rest.get("biases") or ()) <= 2
        return has_few_biases and fused.is_worth_attending(q_x, rest["kv_x"], layer.c_hidden)

    def example(layer: Any, draw: Draw) -> dict[str, Any]:
        biases = draw.normal(BATCH, 1, 1, TOKENS), draw.normal(1, layer.no_heads, TOKENS, TOKENS)
        return {"q_x": draw.single(layer.c_q), "kv_x": draw.single(layer.c_k), "biases": [*biases]}

    return Replacement(module, ("Attention",), forward, example, fits, parts=())


def layer_norm(module: str, name: str) -> Replacement:
    """Its large inputs are pair tensors, on their way to a pair bias or an outer product."""

    def forward(layer: Any, x: Tensor) -> Tensor:
        return fused.layer_norm(layer, x)

    return Replacement(
        module,
        (name,),
        forward,
        example=lambda layer, draw: {"x": draw.pair(*layer.c_in)},
        fits=lambda layer, x: fused.is_worth_a_norm(x),
        is_announced=False,
    )


def fits_pair(layer: Any, x: Tensor, **rest: Any) -> bool:
    return fused.is_pair(x, rest.get("mask"))


def fits_tokens(layer: Any, x: Tensor, **rest: Any) -> bool:
    return fused.is_mask_of(x, rest.get("mask"))

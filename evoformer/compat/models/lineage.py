"""Layers that several models have from OpenFold, under its names for their children."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from evoformer._torch import precision
from evoformer.compat.models import fused, settings
from evoformer.compat.models.replacement import BATCH, Draw, Replacement, Unserved

MULTIPLICATIONS = tuple(
    f"TriangleMultiplicat{end}" for end in ("iveUpdate", "ionOutgoing", "ionIncoming")
)
FUSED_MULTIPLICATIONS = tuple(f"Fused{name}" for name in MULTIPLICATIONS)
ATTENTIONS = tuple(f"TriangleAttention{end}" for end in ("", "StartingNode", "EndingNode"))


def multiplication_of(layer: Any) -> fused.Fused:
    parts = layer._modules  # ten times as fast as its attributes
    if "linear_ab_p" in parts:
        values, gates = parts["linear_ab_p"], parts["linear_ab_g"]
    else:
        values = fused.stacked(parts["linear_a_p"], parts["linear_b_p"])
        gates = fused.stacked(parts["linear_a_g"], parts["linear_b_g"])
    return fused.multiplication(
        parts["layer_norm_in"], values, gates,
        parts["layer_norm_out"], parts["linear_z"], parts["linear_g"], not layer._outgoing,
    )  # fmt: skip


def attention_of(layer: Any) -> fused.Fused:
    norm, heads = layer._modules["layer_norm"], layer._modules["mha"]._modules
    projections = heads["linear_q"], heads["linear_k"], heads["linear_v"], _bias_projection(layer)
    # With no gating, it is None and no child.
    gate = heads.get("linear_g")
    return fused.self_attention(
        norm, projections, gate, heads["linear_o"], not layer.starting, layer.inf
    )


def projections_of(heads: Any) -> dict[str, Any]:
    linears = {"q": heads.linear_q, "k": heads.linear_k, "v": heads.linear_v}
    return linears | {"gate": heads.linear_g, "out": heads.linear_o}


def check_multiplication(layer: Any) -> None:
    if hasattr(layer, "linear_ab_p"):
        settings.expect(layer, c_hidden=len(layer.linear_ab_p.weight) / 2)
    else:
        pairs = (layer.linear_a_p, layer.linear_b_p), (layer.linear_a_g, layer.linear_b_g)
        if any((a.bias is None) != (b.bias is None) for a, b in pairs):
            raise Unserved("only one side of its product has a bias")
    settings.expect_taken(multiplication_of(layer), layer.layer_norm_in, layer.layer_norm_out)


def check_attention(layer: Any) -> None:
    heads, bias = layer.mha, _bias_projection(layer)
    count = len(bias.weight)
    settings.expect_no_bias(heads.linear_q, heads.linear_k, heads.linear_v, bias)
    settings.expect_taken(attention_of(layer), layer.layer_norm)
    settings.expect(heads, no_heads=count, c_hidden=len(heads.linear_q.weight) // count)


def check_triangles(block: Any) -> None:
    for layer in block.tri_mul_out, block.tri_mul_in:
        check_multiplication(layer)
    for layer in block.tri_att_start, block.tri_att_end:
        check_attention(layer)


def _bias_projection(layer: Any) -> Any:
    return layer._modules["linear_z" if "linear_z" in layer._modules else "linear"]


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
        return is_clear and fits_product(z, rest.get("mask"), rest.get("inplace_safe", False))

    def example(layer: Any, draw: Draw) -> dict[str, Any]:
        return {"z": draw.pair(layer.linear_g.in_features), "mask": draw.pair_mask()}

    return Replacement(module, classes, forward, example, fits, check_multiplication)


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

    return Replacement(module, classes, forward, example, fits_pair, check_attention)


def biased_attention(module: str, name: str = "Attention") -> Replacement:
    """The attention between a layer's projections, which it calls.

    It serves the single track, diffusion and MSA rows, and triangles whose parts are wrapped.
    """

    def forward(
        layer: Any,
        q_x: Tensor,
        kv_x: Tensor,
        biases: Sequence[Tensor] | None = None,
        use_high_precision: bool = False,
        use_flash: bool = False,
        flash_mask: Tensor | None = None,  # read only under use_flash
        tri_bias: Tensor | None = None,  # Boltz names its two biases
        mask_bias: Tensor | None = None,
        mask: Tensor | None = None,  # and gives its kernels mask_bias in this form
    ) -> Tensor:
        if tri_bias is not None and mask_bias is not None:
            biases = mask_bias, tri_bias
        q = fused.by_head(layer.linear_q, q_x, layer.no_heads)
        k, v = [fused.by_head(f, kv_x, layer.no_heads) for f in (layer.linear_k, layer.linear_v)]
        attended = fused.attend(q, k, v, biases or (), layer.c_hidden, use_high_precision)
        out: Tensor = layer._wrap_up(attended, q_x)
        return out

    def fits(layer: Any, q_x: Tensor, **rest: Any) -> bool:
        is_plain = len(rest.get("biases") or ()) <= 2 and not rest.get("use_flash")
        return is_plain and fused.is_worth_attending(q_x, rest["kv_x"], layer.c_hidden)

    def example(layer: Any, draw: Draw) -> dict[str, Any]:
        mask = draw.mask(BATCH, draw.length)[:, None, None]
        pair_bias = draw.normal(1, layer.no_heads, draw.length, draw.length)
        inputs = {"q_x": draw.single(layer.c_q), "kv_x": draw.single(layer.c_k), "mask": mask}
        biases = [draw.normal(*mask.shape) + 1e4 * (mask - 1), pair_bias]
        return inputs | {"biases": biases, "mask_bias": biases[0], "tri_bias": pair_bias}

    called = (*(f"linear_{letter}" for letter in "qkvgo"), "sigmoid")
    return Replacement(module, (name,), forward, example, fits, called=called)


def layer_norm(module: str, name: str) -> Replacement:
    """Its large inputs are pair tensors, on their way to a pair bias or an outer product."""

    def forward(layer: Any, x: Tensor) -> Tensor:
        return fused.layer_norm(layer, x)

    def fits(layer: Any, x: Tensor) -> bool:
        if not fused.is_worth_a_norm(x):
            return False
        if x.dtype.itemsize > 2 or precision.autocast_dtype(x) is None:
            return True
        # Autocast widens a norm's result. All versions stop it in bfloat16, but some not once
        # DeepSpeed has started.
        deepspeed = vars(sys.modules[module]).get("deepspeed")
        is_started = deepspeed is not None and deepspeed.comm.comm.is_initialized()
        return x.dtype == torch.bfloat16 and not is_started

    def example(layer: Any, draw: Draw) -> dict[str, Any]:
        return {"x": draw.pair(*layer.c_in)}

    return Replacement(
        module, (name,), forward, example, fits, settings.expect_norms, is_announced=False
    )


def fits_product(z: Tensor, mask: Tensor | None, inplace_safe: bool) -> bool:
    """Outside autocast, a mask of a wider dtype than z's widens all the rest of their layer."""
    if not fused.is_pair(z, mask):
        return False
    if mask is None or inplace_safe or z.dtype.itemsize > 2:
        return True
    is_wider = mask.is_floating_point() and mask.dtype != z.dtype
    return not is_wider or precision.autocast_dtype(z) is not None


def fits_block(block: Any, z: Tensor, pair_mask: Tensor | None, **rest: Any) -> bool:
    return fits_product(z, pair_mask, rest.get("inplace_safe", False))


def fits_pair(layer: Any, x: Tensor, **rest: Any) -> bool:
    return fused.is_pair(x, rest.get("mask"))


def fits_tokens(layer: Any, x: Tensor, **rest: Any) -> bool:
    return fused.is_mask_of(x, rest.get("mask"))

"""What Boltz and BoltzGen compute from the trunk's results, before their first step."""

from typing import Any

import torch
from torch import Tensor, nn

from evoformer.compat.models import atoms, diffusion, pairs
from evoformer.compat.models.diffusion import WINDOW
from evoformer.compat.models.replacement import BATCH, Draw, Replacement

_PROJECTIONS = "atom_enc_proj_z", "atom_dec_proj_z", "token_trans_proj_z"


def of_pairs(module: str) -> Replacement:
    """Its parts are called, but on blocks, so they must be ones that we know."""
    return Replacement(
        module, ("PairwiseConditioning",), _condition_pairs, _pairs_example,
        lambda layer, z, token_rel_pos_feats: _fits(layer, z, token_rel_pos_feats),
        is_block=True, has_gradients=False,
    )  # fmt: skip


def whole(module: str) -> Replacement:
    return Replacement(
        module, ("DiffusionConditioning",), _condition, _example,
        lambda layer, s, z_trunk, **_: _fits(layer, z_trunk, z_trunk), _check,
        ("pairwise_conditioner", "atom_encoder"), is_block=True, has_gradients=False,
    )  # fmt: skip


def _fits(layer: Any, z: Tensor, encoding: Tensor) -> bool:
    return diffusion.fits(layer, z, encoding) and z.dim() == 4 and z.shape[:3] == encoding.shape[:3]


def _condition_pairs(layer: Any, z_trunk: Tensor, token_rel_pos_feats: Tensor) -> Tensor:
    def condition(*parts: Tensor) -> Tensor:
        norm, linear = layer.dim_pairwise_init_proj
        return pairs.conditioned(parts, norm, linear, layer.transitions)

    return pairs.by_rows(condition, z_trunk, token_rel_pos_feats)


def _condition(
    layer: Any,
    s_trunk: Tensor,
    z_trunk: Tensor,
    relative_position_encoding: Tensor,
    feats: dict[str, Any],
) -> tuple[Any, ...]:
    z = layer.pairwise_conditioner(z_trunk, relative_position_encoding)
    q, c, p, to_keys = layer.atom_encoder(feats=feats, s_trunk=s_trunk, z=z)
    *of_atoms, of_tokens = (getattr(layer, name) for name in _PROJECTIONS)
    return q, c, to_keys, *(pairs.biases(one, p) for one in of_atoms), pairs.biases(of_tokens, z)


def _check(layer: Any) -> None:
    for name in _PROJECTIONS:
        pairs.check_biases(getattr(layer, name))


def _pairs_example(layer: Any, draw: Draw) -> dict[str, Any]:
    channels, both = layer.dim_pairwise_init_proj[1].weight.shape
    return {"z_trunk": draw.pair(channels), "token_rel_pos_feats": draw.pair(both - channels)}


def _example(layer: Any, draw: Draw) -> dict[str, Any]:
    encoder = layer.atom_encoder
    z, encoding = _pairs_example(layer.pairwise_conditioner, draw).values()
    single = draw.single(encoder.s_to_c_trans[1].in_features)
    feats = example_features(draw)
    feats |= example_reference(encoder, draw, feats["atom_pad_mask"], scalars=4)
    return {"s_trunk": single, "z_trunk": z, "relative_position_encoding": encoding, "feats": feats}


def example_features(draw: Draw) -> dict[str, Tensor]:
    """Padding follows the atoms, to a whole window."""
    owners = atoms.example_owners(draw.length)
    one_hot = torch.eye(draw.length, device="cpu")[owners].repeat(BATCH, 1, 1)
    one_hot = nn.functional.pad(one_hot, (0, 0, 0, -len(owners) % WINDOW))
    return {
        "atom_to_token": one_hot,
        "atom_pad_mask": one_hot.sum(-1),
        "token_pad_mask": draw.mask(BATCH, draw.length),
        "ref_pos": draw.normal(*one_hot.shape[:2], 3),
        "ref_space_uid": one_hot.argmax(-1),
        "res_type": draw.single(1),
    }


def example_reference(encoder: Any, draw: Draw, real: Tensor, scalars: int) -> dict[str, Tensor]:
    """The rest of what is embedded. Beside the name and the element there are so many scalars."""
    shape = real.shape
    letters = draw.normal(*shape, *atoms.NAME)
    elements = encoder.embed_atom_features.in_features - letters[0, 0].numel() - scalars
    reference = {"ref_charge": draw.normal(*shape), "ref_element": draw.normal(*shape, elements)}
    return reference | {"ref_atom_name_chars": letters}

"""What is particular to Hopper's kernels. Other modules take the same calls."""

import pytest
import torch

from evoformer._ops.diffusion_transformer.abi import HOPPER_TILINGS
from tests.ops.common import matmul_precision
from tests.ops.diffusion_transformer.cases import (
    MODELS,
    assert_as_accurate,
    in_tf32,
    inputs_of,
    with_tiling,
)


@pytest.mark.parametrize("tiling", range(max(HOPPER_TILINGS.values())))
@pytest.mark.parametrize("model", ["boltz", "protenix", "protenix atoms"])
def test_each_tiling(cuda, model, tiling):
    """A block takes several tiles, attention fills its stages again, and each axis is ragged."""
    case = MODELS[model]._replace(tokens=453, batch=2, condition=136, is_fast=True)
    case = case._replace(width=case.width - 8, pair=8)
    with with_tiling(tiling), matmul_precision("highest"):
        assert_as_accurate(case, inputs_of(case), "cuda", in_tf32)


def test_hidden_units_beside_channels_that_their_weights_ignore(cuda):
    """Their scale comes from the norm's length, which these channels make fifty times too large."""
    inputs = inputs_of(case := MODELS["protenix"]._replace(layers=1))
    inputs["x"][..., :2] += torch.tensor([1e3, -1e3])
    inputs["transition_shift_weight"] *= 0.01
    for name in "swish_weight", "up_weight":
        inputs[name] *= 50 * (torch.arange(case.channels) >= 2)
    with matmul_precision("high"):
        assert_as_accurate(case, inputs, "cuda")

"""Each of Hopper's tilings, which the launcher would choose only for many more tokens."""

import pytest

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

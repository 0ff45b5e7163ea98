"""A bias of q's own 16-bit type that no two rows share. From sm80 on it has its own kernels."""

import math

import pytest
import torch

from tests.ops.attention.cases import INPUTS, draw, run, spans
from tests.ops.attention.reference import assert_same_bits, check
from tests.ops.common import BF16, F16, label, normal

KEYS = 150


def _with_a_bias_for_each_row(case):
    rows, queries, heads, _ = case.q.shape[-4:]
    return case.but(bias=normal((1, rows, heads, queries, case.k.shape[-3]), case.q.dtype, 5))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=label)
@pytest.mark.parametrize("width", [8, 24, 64, 128])
@pytest.mark.parametrize("keys", [133, 134], ids=["odd", "even"])
def test_one_row_across_tiles(one_family, keys, width, dtype):
    check(one_family, draw(1, 75, 2, width, dtype, keys=keys), wanted=INPUTS)


@pytest.mark.parametrize("kind", ["bool", "-1e9", "-inf"])
@pytest.mark.parametrize("width", [32, 64])
def test_the_keys_that_are_skipped_have_a_gradient_too(one_family, width, kind):
    keep = spans(KEYS, (0, 3), (0, 64), (64, 65), (31, 129), (149, KEYS), (0, 0), (0, KEYS))
    check(
        one_family, _with_a_bias_for_each_row(draw(7, 18, 1, width, keys=KEYS).masked(keep, kind))
    )


@pytest.mark.parametrize("dtype", [F16, BF16], ids=label)
@pytest.mark.parametrize("value", ["-inf", "min", "40"])
def test_extreme_values(one_family, dtype, value):
    case = draw(1, 20, 2, dtype=dtype, keys=KEYS).masked(spans(KEYS, (70, KEYS)), "bool")
    case.bias[..., 1::4, 60:] = torch.finfo(dtype).min if value == "min" else float(value)
    case.bias[..., 2, :] = -math.inf
    check(one_family, case)


@pytest.mark.parametrize("layout", ["odd offset", "gaps", "heads last"])
def test_layouts(one_family, layout):
    case = draw(1, 18, 8, 8, keys=70, batch=(2,))
    check(one_family, case, layouts={"bias": layout, "k": "odd offset"})


def test_a_constant_bias(one_family):
    check(one_family, draw(1, 70, 2), wanted=("q", "k", "v"))


def test_every_gradient_is_the_same_each_time(cuda):
    case = draw(1, 700, 16, 24, device="cuda")
    assert_same_bits(run(case), run(case))

"""The forward first subtracts no maximum, and Hopper's dk/dv kernel first leaves the mask out.

These are the edges of where that is good enough.
"""

import pytest
import torch

import evoformer
from tests.ops.attention.cases import draw, run
from tests.ops.attention.reference import assert_same_bits, check
from tests.ops.common import BF16, F16, F32, label, normal


def lifted(case, amount):
    """With `amount`, which broadcasts against the bias, added to the logits."""
    return case.but(bias=case.bias.float() + amount)


@pytest.mark.parametrize("level", [-100, -88, -66, -62, -8, -5, 7, 10, 78, 82, 86, 90])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=label)
def test_every_logit_near_an_edge_of_the_range(one_family, dtype, level):
    check(one_family, lifted(draw(dtype=dtype), level))


@pytest.mark.parametrize(("level", "size"), [(-50, 2.0**-90), (-20, 2.0**-110), (60, 2.0**90)])
def test_outputs_that_leave_the_range_before_they_are_normalised(one_family, level, size):
    case = lifted(draw(), level)
    check(one_family, case.but(v=case.v * size), wanted=())


def with_a_long_light_tail(top, tail):
    """The first key has nearly all of the weight, and the other 4,095 all of the output."""
    case = draw(3, 9, keys=4096, dtype=F16, mask=None)
    bias = torch.zeros(case.bias.shape) + top + tail
    bias[..., 0] = top
    return case.but(q=case.q * 0, v=(case.v + 1).index_fill(2, torch.tensor([0]), 0), bias=bias)


@pytest.mark.parametrize("drop", [13, 14.8, 16])
@pytest.mark.parametrize("top", [-2.7, -1, 0.1])
def test_a_light_tail_is_not_lost_to_float16s_underflow(one_family, top, drop):
    check(one_family, with_a_long_light_tail(top, normal((9, 4096)) - drop))


@pytest.mark.parametrize("drop", [13, 14.8, 16])
def test_a_level_tail_gives_what_the_careful_loop_does(cuda, deterministic, drop):
    """Its weights all round the same way, which the rule for errors does not allow for."""

    def carefully(q, k, v, bias, mask, scale):
        q, k, v = (t.transpose(-2, -3) for t in (q, k, v))
        return evoformer.triangle_attention(q, k, v, bias, return_aux=True)[0].transpose(-2, -3)

    case = with_a_long_light_tail(-2.7, -drop).to("cuda")
    assert_same_bits(run(case), run(case, carefully))


@pytest.mark.parametrize("depth", [70, 270, 280, 1e4])
def test_a_masked_key_that_its_logit_lifts_back(one_family, depth):
    mask = torch.zeros(1, 3, 1, 1, 21)
    mask[..., 5] = -depth
    check(one_family, lifted(draw(), -mask[:, :1]).but(mask=mask))


@pytest.mark.parametrize("width", [16, 32, 64, 128])
@pytest.mark.parametrize("wild_rows", [slice(0, 1), slice(-1, None), slice(7, None, 23)], ids=str)
def test_scattered_failures_among_many_blocks(cuda, wild_rows, width):
    case = draw(rows=203, queries=140, heads=5, width=width)
    gain = torch.ones(203, 1, 5, 1)
    gain[wild_rows, :, 1::3] = 64
    case = case.but(q=(case.q * gain).to(BF16))
    out = check(cuda, case)["out"]
    assert_same_bits({"out": out}, {"out": run(case.to("cuda"), wanted=())["out"].cpu()})


@pytest.mark.parametrize("width", [16, 32, 64, 128])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=label)
def test_lifted_keys_among_many_blocks(cuda, dtype, width):
    case = draw(rows=103, queries=140, heads=5, width=width, dtype=dtype)
    case.bias[..., 1::3, :, [5, 133]] += 320
    check(
        cuda,
        case.but(mask=torch.zeros(1, 103, 1, 1, 140).index_fill(-1, torch.tensor([5, 133]), -320)),
    )


@pytest.mark.parametrize("kind", ["bool", "-inf", "-1e4"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=label)
def test_a_masked_key_whose_weight_would_overflow_has_no_gradient(one_family, dtype, kind):
    keep = (torch.arange(21) != 5).expand(1, 3, 21)
    results = check(one_family, lifted(draw(dtype=dtype).masked(keep, kind), 200.0 * ~keep[0, 0]))
    assert not results["dk"][:, :, 5].any()
    assert not results["dv"][:, :, 5].any()


def test_one_failing_query_leaves_the_others_right(one_family):
    case = draw(rows=5, queries=70, dtype=BF16)
    spike = torch.zeros(70, 1)
    spike[69] = 200
    check(one_family, lifted(case, spike * normal((70, 70), F32)))


@pytest.mark.parametrize("width", [16, 32, 64, 128])
@pytest.mark.parametrize("rise", [-30, 3, 10.5, 11.5, 43, 46, 200])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=label)
def test_logits_that_rise_with_each_tile_of_keys(cuda, dtype, rise, width):
    """The steady loop keeps its reference through some of these steps, and not others."""
    case = draw(rows=5, queries=70, keys=300, width=width, dtype=dtype)
    check(cuda, lifted(case, 100 + rise * (torch.arange(300) // 64)))


@pytest.mark.parametrize("rise", [10.5, 11.08, 11.1, 12, 44, 45, 200])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=label)
def test_one_key_that_rises_at_each_place_in_a_tile(cuda, dtype, rise):
    """The steady loop judges some keys by their weights, and the others by their exponents."""
    case = draw(rows=5, queries=64, keys=192, heads=64, dtype=dtype, mask=None)
    spikes = torch.arange(192) == 64 + torch.arange(64).view(64, 1, 1)
    bias = (100.0 + rise * spikes).expand(case.bias.shape)
    check(cuda, case.but(q=case.q * 0, bias=bias.contiguous()), wanted=())


@pytest.mark.parametrize("rise", [3, 9, 30])
def test_rising_logits_behind_masked_keys_in_float16(backend, rise):
    keep = torch.arange(200) >= torch.tensor([0, 70]).view(1, 2, 1)
    case = draw(rows=2, queries=9, heads=1, keys=200, dtype=F16).masked(keep, "bool")
    check(backend, lifted(case, rise * (torch.arange(200) // 32)))


def test_a_huge_v_behind_weights_above_one(cuda):
    case = lifted(draw(rows=5, queries=70, keys=200), 100 + 35.0 * (torch.arange(200) > 100))
    check(cuda, case.but(v=case.v * 2.0**90), wanted=())


@pytest.mark.parametrize("kind", ["bool", "-inf", "-1e4"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=label)
def test_large_logits_in_rows_whose_first_tiles_are_masked(cuda, dtype, kind):
    keep = torch.arange(300) >= torch.tensor([0, 64, 130, 299, 300]).view(1, 5, 1)
    check(cuda, lifted(draw(rows=5, queries=70, keys=300, dtype=dtype).masked(keep, kind), 100))


@pytest.mark.parametrize("level", [-1e4, 1.1e4, 1.2e4])
def test_a_large_reference_may_share_a_float_with_its_sum(one_family, level):
    check(one_family, lifted(draw(), level * (torch.arange(21) % 2).view(21, 1)))

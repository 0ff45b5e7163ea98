"""Each kind of mask, alone and beside extreme pair biases."""

import math

import pytest
import torch

import evoformer
from tests.ops.attention.cases import INPUTS, MASK_KINDS, USUAL_GRADIENTS, as_mask, draw, run, spans
from tests.ops.attention.reference import assert_same_bits, check
from tests.ops.common import BF16, DTYPES, F16, F32, F64, label, normal

KEYS = 150
NONE, ALL = (0, 0), (0, KEYS)

# Up to four neighbouring rows share a block, which skips the tiles that none of them needs.
PADDING = {
    "trailing": [(0, 70), (0, 3), (0, 64), (0, 129), (0, 16)],
    "leading": [(70, KEYS), (149, KEYS), (64, KEYS), (128, KEYS), (130, KEYS)],
    "disjoint": [(0, 10), (140, KEYS), (64, 96), (31, 33), (100, 101)],
    "some rows": [NONE, (66, 90), ALL, NONE, NONE],
    "empty beside short": [(0, 20), NONE, NONE, (130, KEYS), (70, 75)],
    "all rows": [NONE] * 5,
}


def _mean_of_v(case, row):
    return case.v[:, row].float().mean(-3, keepdim=True).expand_as(case.q[:, row]).to(case.q.dtype)


def _assert_mean_of_v(got, case, row):
    # v is of order 1 and its mean is not, so the error is relative to v.
    eps = torch.finfo(case.q.dtype).eps
    torch.testing.assert_close(got["out"][:, row], _mean_of_v(case, row), rtol=0, atol=2 * eps)


@pytest.mark.parametrize("kind", ["bool", "-1e9", "-inf"])
@pytest.mark.parametrize("padding", PADDING)
def test_padding(backend, padding, kind):
    # Only float16 runs on the tensor cores of the older families.
    dtype = F16 if backend.is_emulated else BF16
    case = draw(5, 9 if backend.is_emulated else 140, 1, 32, dtype, keys=KEYS)
    keep = spans(KEYS, *PADDING[padding])[..., None, None, :]
    check(backend, case.but(mask=as_mask(keep, kind, BF16)))


@pytest.mark.parametrize(("dtype", "width"), [(F16, 16), (BF16, 64), (F32, 32)], ids=label)
@pytest.mark.parametrize("kind", MASK_KINDS)
@pytest.mark.parametrize("wanted", [USUAL_GRADIENTS, INPUTS], ids=["constant", "learned"])
def test_every_padding_in_one_call(fast_backend, dtype, width, kind, wanted):
    keep = spans(KEYS, *(span for rows in PADDING.values() for span in rows))
    case = draw(keep.shape[1], 40, 1, width, dtype, keys=KEYS).masked(keep, kind)
    check(fast_backend, case, wanted=wanted)


@pytest.mark.parametrize("kind", ["bool", "-1e9"])
def test_holes_of_whole_tiles(backend, kind):
    keep = ~spans(KEYS, (10, 140), (64, 128), (1, 149))
    check(backend, draw(3, 9, 1, keys=KEYS).masked(keep, kind), wanted=INPUTS)


@pytest.mark.parametrize("kind", ["bool", "-1e9"])
def test_padded_tokens_of_a_pair_representation(fast_backend, kind):
    token = torch.arange(140) < 61
    case = draw(140, 140, 1).masked((token[:, None] & token)[None], kind)
    check(fast_backend, case)


@pytest.fixture(params=DTYPES, ids=label)
def second_row_masked(request):
    def make(kind, mask_dtype=F32):
        keep = spans(70, (0, 50), NONE, (0, 70))[..., None, None, :]
        case = draw(3, 9, 1, 16, request.param, keys=70)
        return case.but(mask=as_mask(keep, kind, mask_dtype))

    return make


@pytest.mark.parametrize(("kind", "dtype"), [("-1e9", F32), ("min", F32), ("min", BF16)], ids=label)
def test_a_row_at_a_finite_value_is_the_mean_and_has_gradients(
    backend, second_row_masked, kind, dtype
):
    case = second_row_masked(kind, dtype)
    got = check(backend, case, wanted=INPUTS)
    _assert_mean_of_v(got, case, 1)
    assert all(got[name][:, 1].any() for name in ("dq", "dk", "dv", "dmask"))


def test_a_row_at_the_smallest_float64_is_the_mean(backend):
    case = draw(3, 9, 1)
    mask = torch.zeros(1, 3, 1, 1, 9, dtype=F64)
    mask[:, 1] = torch.finfo(F64).min
    got = run(case.but(mask=mask).to(backend.device))
    _assert_mean_of_v({"out": got["out"].cpu()}, case, 1)
    assert all(result.isfinite().all() for result in got.values())


def test_a_row_at_minus_infinity_is_zero(backend, second_row_masked):
    got = check(backend, second_row_masked("-inf"), wanted=INPUTS)
    assert not any(got[name][:, 1].any() for name in ("out", "dq", "dk", "dv", "dmask"))


def test_a_false_row_is_the_mean_and_only_v_has_a_gradient(backend, second_row_masked):
    case = second_row_masked("bool").but(scale=30.0)  # logits in the hundreds are replaced too
    got = check(backend, case)
    _assert_mean_of_v(got, case, 1)
    assert got["dv"][:, 1].any()
    assert not got["dq"][:, 1].any() and not got["dk"][:, 1].any()


def test_no_gradient_reaches_the_bias_through_a_false_key(backend):
    case = draw(3, 9, 1, keys=70).masked(spans(70, NONE, (0, 30), (5, 20)), "bool")
    got = check(backend, case)
    assert got["dbias"][..., :30].any() and not got["dbias"][..., 30:].any()


def test_a_row_at_minus_1e9_with_large_logits_stays_finite(backend, second_row_masked):
    got = run(second_row_masked("-1e9").but(scale=30.0).to(backend.device), wanted=INPUTS)
    assert [name for name, result in got.items() if not result.isfinite().all()] == []


@pytest.mark.parametrize("kind", ["bool", "-1e9", "-inf"])
def test_a_masked_key_changes_nothing(backend, kind):
    keep = spans(70, (0, 41), (13, 70), (60, 69))
    case = draw(3, 9, 1, keys=70).masked(keep, kind)
    k, v = (t.where(keep[..., None, None], 100 * t) for t in (case.k, case.v))
    got = check(backend, case.but(k=k, v=v))
    assert not got["dk"][~keep].any() and not got["dv"][~keep].any()


@pytest.mark.parametrize("mask_dtype", [F16, BF16, F32, F64], ids=label)
def test_a_mask_of_any_values_has_a_gradient(backend, mask_dtype):
    mask = 3 * normal((1, 3, 1, 1, 37), mask_dtype)
    check(backend, draw(3, 20, 2, 16, F16, keys=37).but(mask=mask), wanted=INPUTS)


def test_the_least_masked_keys_win(backend):
    """Every key is masked, but not all alike."""
    mask = torch.full((1, 4, 1, 1, KEYS), -2e9)
    mask[:, 0, ..., 100:120] = -1e9
    mask[:, 1, ..., :70] = -math.inf
    mask[:, 2, ..., 140:] = -1e4
    mask[:, 3, ..., :140] = torch.finfo(F32).min
    check(backend, draw(4, 9, 1, keys=KEYS).but(mask=mask), wanted=INPUTS)


def _extreme_bias(case, pattern, value):
    bias = case.bias.float()
    query, key = torch.arange(bias.shape[-2])[:, None], torch.arange(KEYS)
    where = {
        "scattered": normal(bias.shape, seed=9) > 0.5,
        "leading tiles": (key < 128) & (query % 2 == 0),
        "whole queries": query % 4 == 1,
        "every kept key": (key >= 60) & (query % 4 == 1),
    }[pattern]
    return case.but(bias=bias.masked_fill(where, value))


@pytest.mark.parametrize("kind", [None, "bool", "-1e9", "-inf"])
@pytest.mark.parametrize(
    "pattern", ["scattered", "leading tiles", "whole queries", "every kept key"]
)
def test_minus_infinity_in_the_bias(backend, pattern, kind):
    """Where the bias removes every kept key, the masked ones win, so none may be skipped."""
    case = draw(3, 10, 1, keys=KEYS).masked(spans(KEYS, (70, KEYS), (130, 145), NONE), kind)
    check(backend, _extreme_bias(case, pattern, -math.inf), wanted=INPUTS)


@pytest.mark.parametrize("kind", [None, "bool", "-1e9", "-inf"])
@pytest.mark.parametrize(
    "pattern", ["scattered", "leading tiles", "whole queries", "every kept key"]
)
@pytest.mark.parametrize("value", [-1e9, -3e9])
def test_a_huge_finite_bias(one_family, pattern, kind, value):
    """At -1e9 the bias ties with the mask, and at -3e9 it outweighs it."""
    case = draw(3, 10, 1, keys=KEYS)
    keep = spans(KEYS, (70, KEYS), (130, 145), (64, 128))[..., None, None, :]
    case = case.but(mask=as_mask(keep, kind, F32))
    check(one_family, _extreme_bias(case, pattern, value))


@pytest.mark.parametrize("pattern", ["scattered", "whole queries"])
@pytest.mark.parametrize("value", ["-inf", "min"])
@pytest.mark.parametrize("width", [48, 128])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=label)
@pytest.mark.parametrize("dout", ["contiguous", "odd offset"])
def test_a_bias_gives_the_same_in_16_bits_as_in_32(cuda, dout, dtype, width, value, pattern):
    """Hopper stages it in 16 bits for wide heads; an unaligned dout takes the backward off that."""
    case = draw(3, 70, 2, width, dtype, keys=KEYS)
    lowest = -math.inf if value == "-inf" else torch.finfo(dtype).min
    wide = _extreme_bias(case, pattern, lowest).to("cuda")
    narrow = wide.but(bias=wide.bias.to(dtype))
    results = [run(c, layouts={"dout": dout}, wanted=("q", "k", "v")) for c in (narrow, wide)]
    assert_same_bits(*results)


def test_an_extreme_bias_in_one_tile_of_many(fast_backend):
    case = draw(6, 300, 2, keys=KEYS).masked(spans(KEYS, *[(0, 20)] * 5, NONE), "bool")
    case.bias[0, 0, 1, 200, :20] = -math.inf
    check(fast_backend, case)


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "mask"])
def test_a_nan_reaches_the_output_of_its_row_alone(backend, name):
    case = draw(3, 9, 1, 16, F16, mask=None)
    case = case.but(bias=case.bias.repeat(1, 3, 1, 1, 1), mask=torch.zeros(1, 3, 1, 1, 9))
    getattr(case, name)[0, 1, 0, 0, 0] = math.nan
    out = run(case.to(backend.device), wanted=())["out"]
    assert out.isnan().flatten(2).any(-1).tolist() == [[False, True, False]]


@pytest.mark.parametrize(
    "shape", [(21,), (1, 1, 21), (3, 1, 1, 21), (2, 1, 1, 1, 21), (3, 1, 1, 1), ()], ids=label
)
@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_a_mask_that_broadcasts(one_family, shape, kind):
    values = normal(shape, seed=3)
    mask = values > -0.5 if kind == "bool" else values
    check(one_family, draw(batch=(2,)).but(mask=mask), wanted=INPUTS)


@pytest.mark.parametrize("shape", [(1, 3, 2, 1, 21), (1, 3, 1, 21, 21), (21, 21)], ids=label)
@pytest.mark.parametrize("bias", [None, (1, 1, 2, 21, 21), (1, 3, 1, 1, 21)], ids=label)
def test_an_additive_mask_may_vary_over_heads_and_queries(one_family, shape, bias):
    case = draw().but(mask=normal(shape, BF16, 1), bias=bias and normal(bias, BF16, 2))
    check(one_family, case, wanted=INPUTS)


def test_an_expanded_bool_mask_is_a_mask_of_keys(one_family):
    case = draw(mask="bool").to(one_family.device)
    expanded = case.but(mask=case.mask.expand(1, 3, 2, 21, 21))
    assert_same_bits(run(expanded, wanted=()), run(case, wanted=()))


def test_the_cure_for_a_bool_mask_over_queries_works(one_family):
    case = draw(mask=None)
    causal = torch.ones(21, 21, dtype=torch.bool).tril()
    with pytest.raises(ValueError, match=r"torch.where\(mask, bias, -torch.inf\)"):
        evoformer.attention(case.q, case.k, case.v, case.bias, causal)
    got = check(one_family, case.but(bias=torch.where(causal, case.bias, -torch.inf)))
    assert torch.equal(got["out"][:, :, 0], case.v[:, :, 0])

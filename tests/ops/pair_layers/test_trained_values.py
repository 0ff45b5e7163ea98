"""Streams and weights like a trained model's, at a model's widths, by both forms of the rule."""

import pytest
import torch

from evoformer._ops.tokenwise import steps
from tests.ops.common import BF16, DTYPES, F16, F32, label, normal, recorded
from tests.ops.pair_layers.cases import ATTENDING, EXACT, MIXED, Precision, draw, predict, run
from tests.ops.pair_layers.lines import assert_each_line_right
from tests.ops.pair_layers.reference import ROUNDING, assert_right, check

MIXED_F16 = Precision(F32, F32, F16)
general_and_fused = pytest.mark.parametrize("channels", [96, 128])


def draw_wide(backend, layer, channels, precision, **options):
    side = 131 if backend.name == "cuda" else 12
    hidden = channels * (2 if layer == "swiglu" else 1)
    return draw(layer, side, channels, hidden, precision, heads=4, **options).to(backend.device)


@pytest.mark.parametrize("channels", [64, 96, 128, 256])
@pytest.mark.parametrize("layer", ["outgoing", "starting", "swiglu"])
def test_large_channels_do_not_drown_the_others(one_family, layer, channels):
    case = draw_wide(one_family, layer, channels, MIXED, outliers=2)
    assert_each_line_right(run(case), case)


@pytest.mark.parametrize("precision", [MIXED, MIXED_F16, EXACT], ids=str)
@pytest.mark.parametrize("deviations", [3, 30])
@general_and_fused
def test_attention_where_each_channel_has_an_offset(one_family, channels, deviations, precision):
    case = draw_wide(one_family, "ending", channels, precision, deviations=deviations)
    assert_each_line_right(check(one_family, case), case)


@pytest.mark.parametrize("node", ATTENDING)
@general_and_fused
def test_attention_where_each_row_has_its_own_and_padding_another(one_family, channels, node):
    case = draw_wide(one_family, node, channels, MIXED, mask="padded")
    offsets = 30 * (case.x[:, :1] if node == "starting" else case.x[:1])
    is_real = case.mask[..., None]
    case = case.but(x=(case.x + offsets) * is_real, dout=(case.dout * is_real).to(BF16))
    assert_each_line_right(check(one_family, case), case)


@pytest.mark.parametrize("shut_by", ["its bias", "the stream"])
@pytest.mark.parametrize("gain", [100, 2000])
@general_and_fused
def test_one_large_edge_behind_a_shut_gate_in_float16(one_family, channels, gain, shut_by):
    case = draw_wide(one_family, "outgoing", channels, MIXED_F16, mask="padded")
    case.weights["p_in_weight"][5] *= gain
    if shut_by == "its bias":
        case.weights["g_in_bias"][5] = -30
    else:
        case.x[..., 0] = 8
        case.weights["g_in_weight"][5, 0] = -8
    assert_each_line_right(got := run(case), case)
    assert_right({name: got[name] for name in ("out", "dx")}, case)


@pytest.mark.parametrize("level", [-5, -6, -8])
@pytest.mark.parametrize("channels", [56, 64])
def test_small_edges_in_float16(one_family, channels, level):
    side = 512 if one_family.name == "cuda" else 32
    case = draw("outgoing", side, channels, channels, MIXED_F16, mask=None).to(one_family.device)
    del case.weights["norm_out_bias"], case.weights["p_out_bias"]
    case.weights["g_in_bias"] += level
    assert_right({"out": predict(case)}, case)


@pytest.mark.parametrize("size", [2.0**-12, 2.0**4])
@general_and_fused
def test_float16_gradients_have_the_range_that_they_have_in_pytorch(one_family, channels, size):
    case = draw_wide(one_family, "incoming", channels, MIXED_F16, mask=None)
    case.weights["p_in_weight"] *= 8
    check(one_family, case.but(dout=case.dout * size))


@pytest.mark.parametrize("mask", [None, "padded"])
def test_a_fused_sum_over_the_tokens_may_exceed_float16(one_family, mask):
    case = draw("outgoing", 16, 64, 64, MIXED_F16, mask=mask).to(one_family.device)
    case.weights["p_in_weight"] *= 1000
    got, exact = run(case), run(case.but(precision=EXACT, dout=case.dout.float()))
    for name, result in got.items():
        assert torch.dist(result.float(), exact[name]) < 2**-8 * exact[name].norm(), name


@pytest.mark.parametrize("mask", [None, "bool", "added"])
@pytest.mark.parametrize("dtype", DTYPES, ids=label)
def test_centring_rows_longer_than_a_block_holds(one_family, dtype, mask):
    grid = steps.Grid(1, 3, 800)
    keep = torch.arange(800) < torch.tensor([800, 401, 0])[:, None]
    given = {None: None, "bool": keep[None], "added": (keep[None].float() - 1) * 1e9}[mask]
    shares = (keep | ~keep.any(1, True) | (mask is None)).double()[..., None]
    both = (normal((3, 800, 80)) + 30 * keep[..., None]).to(dtype)
    truth = (both[..., 40:] * shares).sum(1) / shares.sum(1)

    matrix = both.to(one_family.device, copy=True).view(-1, 80)
    given = None if given is None else given.to(matrix.device)
    (means,) = recorded(lambda r, y, mask: [steps.centre(r, y[:, 40:], grid, mask)], matrix, given)
    expected = torch.cat([both[..., :40], both[..., 40:] - truth[:, None]], -1).view(-1, 80)
    of_sum = 800**0.5 * 32 * 2**-23  # float32 adds up 800 values under 32
    for got, right in (means, truth), (matrix, expected):
        torch.testing.assert_close(got.cpu().double(), right, rtol=ROUNDING[dtype], atol=of_sum)

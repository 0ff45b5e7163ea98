"""Every token counts, on a cuBLAS that can drop the end of a sum. See long_sums.py."""

import pytest
import torch

from evoformer._program.long_sums import safe_parts
from tests.ops.common import BF16, F32, normal
from tests.ops.pair_layers.cases import Precision, draw, run
from tests.ops.pair_layers.reference import in_float64, plain
from tests.standin import blas

LAYERS = "outgoing", "starting", "swiglu"


def terms_summed(length, blocks):
    share = -(-(length // blocks) // 64) * 64
    return min(share * blocks, length) if share else length


def fewest_terms_summed(length, most_blocks=160):
    return min(terms_summed(length, blocks) for blocks in range(1, most_blocks + 1))


def test_the_model_of_cublas_drops_what_an_h200_did():
    assert [length - fewest_terms_summed(length) for length in (4225, 33800, 98596)] == [1, 8, 36]


@pytest.mark.parametrize(("results", "most_blocks"), [(64 * 64, 160), (384 * 144, 80)])
def test_the_parts_are_few_and_whole_and_cover_the_sum(results, most_blocks):
    for length in [side**2 for side in range(1, 800)] + list(range(8, 4200, 8)):
        parts = safe_parts(length, results)
        assert [0, *(p.stop for p in parts)] == [*(p.start for p in parts), length]
        counts = [p.stop - p.start for p in parts]
        assert [fewest_terms_summed(count, most_blocks) for count in counts] == counts
        assert len(parts) <= 4 and length - parts[0].stop < 8192


def assert_the_last_token_counts(case, last_row):
    """The last token's update follows from the last row alone."""
    dout = torch.zeros_like(case.x)
    dout[-1, -1] = last_row.dout[-1, -1]
    got, truth = run(case.but(dout=dout)), run(in_float64(last_row.but(dout=dout[-1:])), plain)
    errors = [(got[f"d{n}"] - truth[f"d{n}"]).norm() / truth[f"d{n}"].norm() for n in case.weights]
    # Without the last token, some gradient is all zeros.
    worst = torch.stack(errors).max()
    assert worst < 0.05, f"{len(case.x)} tokens: a gradient is off by {worst:.2g}"


def with_side(case, x, side):
    x = x[: side * side].view(side, side, -1)
    return case.but(x=x), case.but(x=x[-1:])


@pytest.mark.parametrize("channels", [24, 64], ids=["general", "fused"])
@pytest.mark.parametrize("layer", LAYERS)
def test_with_the_worst_that_cublas_could_do(one_family, monkeypatch, layer, channels):
    monkeypatch.setattr(blas, "terms_summed", fewest_terms_summed)
    side = 14 if layer == "outgoing" else 31  # 961 is 15 * 64 + 1
    case = draw(layer, side, channels, channels, Precision(BF16, F32), mask=None)
    case = case.to(one_family.device)
    assert_the_last_token_counts(*with_side(case, case.x.flatten(0, 1), side))


@pytest.mark.slow
@pytest.mark.parametrize("channels", [64, 96, 128])
@pytest.mark.parametrize("layer", LAYERS)
def test_every_side_up_to_500(cuda, layer, channels):
    hidden = channels * (4 if layer == "swiglu" else 1)
    case = draw(layer, 1, channels, hidden, Precision(BF16, F32), heads=4, mask=None).to("cuda")
    x = normal((500**2, channels), BF16, device="cuda")
    # With one or two keys, attention's gradients are zero, or too small to compare.
    for side in range(4 if layer == "starting" else 1, 501):
        assert_the_last_token_counts(*with_side(case, x, side))

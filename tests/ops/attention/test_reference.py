"""The rule that judges every other test must itself refuse wrong results."""

import math

import pytest
import torch

from tests.ops.attention.cases import INPUTS, draw, run, spans
from tests.ops.attention.reference import (
    assert_right,
    assert_right_statistics,
    exact,
    logits_of,
    plain,
)
from tests.ops.common import DTYPES, F32, label

RESULTS = ("out", "dq", "dk", "dv", "dbias", "dmask")


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("name", RESULTS)
@pytest.mark.parametrize("fault", ["scaled", "one element", "nan"])
def test_a_small_fault_is_refused(dtype, name, fault):
    case = draw(queries=40, dtype=dtype)
    got = run(case, plain, wanted=INPUTS)
    assert_right(got, case)
    size = max(8 * torch.finfo(dtype).eps, 1e-4)
    result = got[name] = got[name].contiguous()
    if fault == "scaled":
        result *= 1 + size
    else:
        result.view(-1)[7] += math.nan if fault == "nan" else size * result.abs().max()
    with pytest.raises(AssertionError, match=name):
        assert_right(got, case)


@pytest.mark.parametrize("name", RESULTS[:4])
def test_a_wrong_head_of_one_row_cannot_hide_among_larger_ones(name):
    case = draw(rows=9, queries=40)
    for tensor in (case.v, case.dout):
        tensor[:, 4, :, 1] /= 1024
    got = run(case, plain)
    got[name][:, 4, :, 1] *= 1.1
    with pytest.raises(AssertionError, match=name):
        assert_right(got, case)


@pytest.mark.parametrize("wrong", [0, 1], ids=["log-sum-exp", "maximum"])
def test_a_small_fault_in_the_statistics_is_refused(wrong):
    case = draw(dtype=F32, mask="bool")
    logits = logits_of(case.q, case.k, case.bias, case.mask, None)
    statistics = [logits.logsumexp(-1), logits.amax(-1)]
    assert_right_statistics(*statistics, case)
    statistics[wrong][0, 1, 1, 7] += 1e-4
    with pytest.raises(AssertionError, match="1 of"):
        assert_right_statistics(*statistics, case)


def test_one_lost_key_in_one_row_is_refused():
    case = draw(queries=130)
    whole, short = (spans(130, (0, 130), (0, end), (0, 130)) for end in (130, 129))
    with pytest.raises(AssertionError, match="out"):
        assert_right(run(case.masked(short, "bool")), case.masked(whole, "bool"))


@pytest.mark.parametrize("kind", ["-1e9", "-1e4", "min"])
def test_the_truth_for_a_masked_row_is_what_float32_gives(kind):
    case = draw(dtype=F32).masked(spans(21, (0, 0), (3, 9), (0, 21)), kind)
    truth = exact(case, INPUTS)
    for name, result in run(case, plain, wanted=INPUTS).items():
        assert (result - truth[name]).norm() < 1e-3 * truth[name].norm(), name

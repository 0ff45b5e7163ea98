"""DeepSpeed's autograd class and raw entry points. tests/clients calls them through DeepSpeed."""

import math

import pytest
import torch

from evoformer.compat import deepspeed_ops as raw
from tests.compat.raw import through
from tests.ops.attention.cases import INPUTS, draw, spans
from tests.ops.attention.reference import check, logits_of
from tests.ops.common import BF16, DTYPES, F32, label
from tests.ops.conftest import one_family  # noqa: F401


@pytest.fixture
def backend(one_family):  # noqa: F811
    return one_family


def poisoned(like, shape=None, dtype=None):
    return like.new_full(like.shape if shape is None else shape, math.nan, dtype=dtype)


def forward(q, k, v, mask, bias):
    *outer, length, heads, _ = q.shape
    out, lse = poisoned(q), poisoned(q, (math.prod(outer), heads, length + -length % 32), F32)
    raw.attention(q, k, v, mask, bias, out, lse)
    return out, lse


def backward(dout, q, k, v, out, lse, mask, bias, *wanted, start=0):
    gradients = [poisoned(t) for t in (q, k, v)]
    for addend, is_wanted in zip((mask, bias), wanted, strict=True):
        gradients.append(q.new_full(addend.shape if is_wanted else (0,), start, dtype=F32))
    raw.attention_bwd(dout, q, k, v, out, lse, poisoned(lse), mask, bias, *gradients)
    return gradients


def padded(dtype=BF16, kind="-1e9"):
    return draw(dtype=dtype).masked(spans(21, (0, 21), (0, 0), (3, 17)), kind)


@pytest.mark.parametrize("kind", ["-1e9", "-inf", "-1e4", "min"])
@pytest.mark.parametrize("dtype", DTYPES, ids=label)
def test_gradients_with_a_row_of_padding(backend, dtype, kind):
    check(backend, padded(dtype, kind), through(forward, backward), wanted=INPUTS)


def test_a_query_that_the_pair_bias_masks(backend):
    case = draw()
    case.bias[..., 4, :] = -1e9
    check(backend, case.but(mask=None), through(forward, backward))


@pytest.mark.parametrize("absent", [("mask",), ("bias",), ("mask", "bias")], ids=label)
def test_an_empty_tensor_is_an_absent_bias(backend, absent):
    case = draw(batch=(2,)).but(**dict.fromkeys(absent))
    check(backend, case, through(forward, backward), {"dout": "heads first"}, INPUTS)


def test_the_class(backend):
    def call(q, k, v, bias, mask, scale):
        return raw.EvoformerFusedAttention.apply(q, k, v, mask, bias)

    check(backend, padded(), call, wanted=INPUTS)


def test_lse_is_the_natural_log_sum_exp_padded_with_infinity(backend):
    case = padded(F32).to(backend.device)
    _, lse = forward(case.q, case.k, case.v, case.mask, case.bias)
    expected = logits_of(case.q, case.k, case.bias, case.mask, None).logsumexp(-1)[0]
    torch.testing.assert_close(lse[..., :21], expected)
    assert (lse[..., 21:] == math.inf).all()


def test_lse_may_be_empty():
    case = draw()
    inputs, out = (case.q, case.k, case.v, case.mask, case.bias), poisoned(case.q)
    raw.attention(*inputs, out, torch.empty(0))
    assert out.equal(forward(*inputs)[0])


def test_bias_gradients_are_added_in_float32():
    case = draw()
    operands, addends = (case.q, case.k, case.v), (case.mask, case.bias)
    arguments = (case.dout, *operands, *forward(*operands, *addends), *addends, True, True)
    pairs = zip(backward(*arguments)[3:], backward(*arguments, start=1)[3:], strict=True)
    for from_zero, from_one in pairs:
        assert from_one.equal(from_zero + 1)
        assert not from_zero.equal(from_zero.bfloat16().float())


def test_bad_buffers_are_named():
    case = draw()
    q, k, v, mask, bias = (case.q, case.k, case.v, case.mask, case.bias)
    out, lse = forward(q, k, v, mask, bias)
    with pytest.raises(ValueError, match=r"lse has shape \[3, 2, 21\]. Allocate it as \[3, 2, 32"):
        raw.attention(q, k, v, mask, bias, out, lse[..., :21])
    with pytest.raises(ValueError, match="o has shape"):
        raw.attention(q, k, v, mask, bias, out.expand(2, -1, -1, -1, -1), lse)
    with pytest.raises(TypeError, match="added to the logits"):
        raw.attention(q, k, v, mask == 0, bias, out, lse)
    with pytest.raises(ValueError, match="go has shape"):
        backward(case.dout[:, :1], q, k, v, out, lse, mask, bias, True, True)
    absent, gradients = torch.empty(0), map(poisoned, (q, k, v, mask, bias))
    with pytest.raises(ValueError, match="gb1 asks for the gradient of an absent bias"):
        raw.attention_bwd(case.dout, q, k, v, out, lse, poisoned(lse), absent, bias, *gradients)

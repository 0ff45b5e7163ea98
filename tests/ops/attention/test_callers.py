"""DeepSpeed's and cuEquivariance's contracts."""

import inspect
import math

import pytest
import torch

import evoformer
from tests.ops.attention.cases import INPUTS, draw, run, spans, via_deepspeed, via_triangle
from tests.ops.attention.reference import (
    assert_right_statistics,
    assert_same_bits,
    check,
    logits_of,
)
from tests.ops.common import BF16, DTYPES, F32, label


def _heads_first(case):
    return [t.transpose(-2, -3) for t in (case.q, case.k, case.v)]


def test_signatures():
    def parameters(op):
        signature = inspect.signature(op)
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
        return str(inspect.Signature(bare))

    assert parameters(evoformer.attention) == "(q, k, v, bias=None, mask=None, scale=None)"
    assert parameters(evoformer.DS4Sci_EvoformerAttention) == "(Q, K, V, biases)"
    assert parameters(evoformer.triangle_attention) == (
        "(q, k, v, bias, mask=None, scale=None, return_aux=False, *, kv_lengths=None)"
    )


@pytest.mark.parametrize(
    "names",
    [
        (),
        (None,),
        ("mask",),
        ("bias",),
        (None, None),
        ("mask", None),
        (None, "bias"),
        ("mask", "bias"),
    ],
    ids=label,
)
def test_deepspeed_takes_up_to_two_biases(one_family, names):
    def call(q, k, v, bias, mask, scale):
        biases = [{"mask": mask, "bias": bias}.get(name) for name in names]
        out = evoformer.DS4Sci_EvoformerAttention(q, k, v, biases)
        assert len(biases) == len(names), "the caller's list was changed"
        return out

    case = draw().but(**{name: None for name in ("mask", "bias") if name not in names})
    check(one_family, case, call, wanted=INPUTS)


def test_deepspeed_as_openfold_calls_it(one_family):
    """Transposed projections, float32 biases, a permuted pair bias, and rows in chunks."""
    case = draw(7, 18, 4, 16, batch=(2,))
    case = case.but(mask=case.mask.float(), bias=case.bias.float())

    def in_chunks(q, k, v, bias, mask, scale):
        chunks = zip(*(t.split(3, dim=1) for t in (q, k, v, mask)), strict=True)
        outs = [via_deepspeed(q, k, v, bias, mask, None) for q, k, v, mask in chunks]
        assert all(out.is_contiguous() for out in outs)
        return torch.cat(outs, dim=1)

    layouts = dict.fromkeys("qkv", "heads first") | {"bias": "heads last", "mask": "gaps"}
    check(one_family, case, in_chunks, layouts)


@pytest.mark.parametrize("layout", ["contiguous", "heads first"])
@pytest.mark.parametrize("dtype", DTYPES, ids=label)
def test_triangle(one_family, layout, dtype):
    case = draw(3, 18, dtype=dtype, keys=23, batch=(2,), mask="bool")
    case = case.but(bias=case.bias.float(), scale=0.2)
    check(one_family, case, via_triangle, dict.fromkeys(("q", "k", "v", "dout"), layout))


def test_triangle_output_follows_the_memory_order_of_q(one_family):
    case = draw().to(one_family.device)
    views = _heads_first(case)
    assert evoformer.triangle_attention(*views, case.bias).transpose(2, 3).is_contiguous()
    copies = [t.contiguous() for t in views]
    assert evoformer.triangle_attention(*copies, case.bias).is_contiguous()


@pytest.mark.parametrize("short", [INPUTS, ("q", "k", "v"), ("bias", "mask"), ("k",)], ids=label)
@pytest.mark.parametrize("layout", ["contiguous", "heads first"])
def test_triangle_gives_five_axes_for_four(one_family, short, layout):
    def call(*arguments):
        pairs = zip(INPUTS, arguments, strict=False)
        return via_triangle(*(t[0] if name in short else t for name, t in pairs), None)

    check(one_family, draw(mask="bool"), call, dict.fromkeys("qkv", layout))


@pytest.mark.parametrize("dtype", [F32, BF16, torch.int64, torch.uint8], ids=label)
def test_triangle_reads_any_mask_as_bool(one_family, dtype):
    def call(q, k, v, bias, mask, scale):
        return via_triangle(q, k, v, bias, mask.to(dtype), scale)

    check(one_family, draw(mask="bool"), call)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=label)
def test_kv_lengths_is_a_mask_of_leading_keys(backend, dtype):
    lengths = [70, 2, 1, 64, 33, 1000, 65]
    case = draw(7, 9, 1, keys=70).masked(spans(70, *((0, n) for n in lengths)), "bool")

    def call(q, k, v, bias, mask, scale):
        strided = torch.tensor(lengths, dtype=dtype, device=q.device).repeat_interleave(2)[::2]
        q, k, v = (t.transpose(2, 3) for t in (q, k, v))
        out = evoformer.triangle_attention(q, k, v, bias, kv_lengths=strided.view(1, 7, 1, 1, 1))
        return out.transpose(2, 3)

    check(backend, case, call)


@pytest.mark.parametrize("lengths", [(70, 0, 9, -5, 70), (0, 0, 0, 0, 0)], ids=label)
def test_a_row_of_length_zero_gives_zeros(backend, lengths):
    lengths = torch.tensor(lengths, dtype=torch.int32)
    case = draw(5, 9, keys=70).but(mask=lengths.view(1, 5, 1, 1, 1))
    got = check(backend, case, via_triangle)
    case = case.to(backend.device)
    _, *statistics = evoformer.triangle_attention(
        *_heads_first(case), case.bias, return_aux=True, kv_lengths=case.mask
    )
    assert_right_statistics(*statistics, case)
    for result in (got["out"], got["dq"], got["dk"], got["dv"], *statistics):
        assert not result.cpu()[:, lengths <= 0].any()


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("training", [False, True])
def test_return_aux(backend, dtype, training):
    case = draw(3, 19, 2, dtype=dtype, keys=140)
    case = case.masked(spans(140, (0, 140), (0, 0), (70, 100)), "bool")
    bias = case.bias.float()
    bias[..., 0::3, :] -= 5  # maxima near zero, where a kernel need not track them
    bias[..., 1, 135] += 200
    bias[..., 2, :] = -math.inf
    case = case.but(bias=bias)
    logits = logits_of(case.q.double(), case.k.double(), bias.double(), case.mask, None)

    def call(q, k, v, bias, mask, scale):
        q, k, v = (t.transpose(2, 3) for t in (q, k, v))
        out, *aux = evoformer.triangle_attention(q, k, v, bias, mask, return_aux=True)
        assert all(t.dtype == F32 and not t.requires_grad for t in aux)
        log_sum_exp, maximum = (t.cpu().double() for t in aux)
        torch.testing.assert_close(maximum, logits.amax(-1), rtol=1e-6, atol=1e-5)
        # The sum may be of weights that were rounded to q's dtype.
        atol = 1e-5 + torch.finfo(dtype).eps / 2
        torch.testing.assert_close(log_sum_exp, logits.logsumexp(-1), rtol=1e-6, atol=atol)
        return out.transpose(2, 3)

    check(backend, case, call, wanted=INPUTS if training else ())


def test_return_aux_with_no_keys(one_family):
    case = draw(keys=0).to(one_family.device)
    out, *aux = evoformer.triangle_attention(*_heads_first(case), case.bias, return_aux=True)
    assert not out.any()
    assert all(t.shape == (1, 3, 2, 21) and (t == -math.inf).all() for t in aux)


def test_the_three_calls_agree_to_the_bit(one_family):
    case = draw(mask=None).to(one_family.device)
    for call in (via_deepspeed, via_triangle):
        assert_same_bits(run(case, call, wanted=()), run(case, wanted=()))

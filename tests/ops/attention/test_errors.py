"""Bad input is refused at once, with its cause."""

import math

import pytest
import torch

import evoformer
from tests.ops.attention.cases import draw, run
from tests.ops.common import F16, F64

CASE = draw(3, 5, 2, 8, keys=7)

# What to change, the exception, and part of its message.
BAD_CALLS = {
    "q is a list": (lambda c: {"q": [1.0]}, TypeError, "list, Tensor and Tensor"),
    "v is None": (lambda c: {"v": None}, TypeError, "three torch tensors"),
    "bias is a list": (lambda c: {"bias": [c.bias]}, TypeError, "pair bias is a list"),
    "mask is a number": (lambda c: {"mask": 0.5}, TypeError, "mask is a float"),
    "integer q": (lambda c: {"q": c.q.int()}, TypeError, "q is torch.int32"),
    "mixed dtypes": (lambda c: {"k": c.k.to(F16)}, TypeError, "Cast them to one dtype"),
    "bool bias": (lambda c: {"bias": c.bias > 0}, TypeError, "as the mask"),
    "integer mask": (lambda c: {"mask": (c.mask < 0).int()}, TypeError, r"mask\.bool\(\)"),
    "three axes": (lambda c: {"q": c.q[0, 0]}, ValueError, r"q has shape \[5, 2, 8\]"),
    "k's rows": (lambda c: {"k": c.k[:, :2], "v": c.v[:, :2]}, ValueError, "same sizes"),
    "k's rank": (lambda c: {"k": c.k[0], "v": c.v[0]}, ValueError, "same sizes"),
    "v's length": (lambda c: {"v": c.v[:, :, :6]}, ValueError, "same sizes"),
    "v's width": (lambda c: {"v": c.v[..., :4]}, ValueError, "same sizes"),
    "q's heads": (lambda c: {"q": c.q[..., :1, :]}, ValueError, "same sizes"),
    "bias transposed": (lambda c: {"bias": c.bias.mT}, ValueError, r"\[1, 3, 2, 5, 7\]"),
    "bias rank": (lambda c: {"bias": c.bias[None]}, ValueError, "does not broadcast"),
    "mask too short": (lambda c: {"mask": c.mask[..., :6]}, ValueError, "does not broadcast"),
    "mask lacks axes": (lambda c: {"mask": c.mask[:, :, 0, 0]}, ValueError, "axis of size 1"),
    "k elsewhere": (lambda c: {"k": c.k.to("meta")}, ValueError, "k is on meta"),
    "mask elsewhere": (lambda c: {"mask": c.mask.to("meta")}, ValueError, "mask is on meta"),
    "scale is a tensor": (lambda c: {"scale": torch.ones(())}, TypeError, "multiply q by it"),
    "scale is NaN": (lambda c: {"scale": math.nan}, ValueError, "scale is nan"),
    "scale overflows": (lambda c: {"scale": 1e39}, ValueError, "finite in float32"),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_a_bad_call_is_refused_even_after_a_good_one(one_family, name):
    change, error, message = BAD_CALLS[name]
    case = CASE.to(one_family.device)
    arguments = {"q": case.q, "k": case.k, "v": case.v, "bias": case.bias, "mask": case.mask}
    evoformer.attention(**arguments)
    with pytest.raises(error, match=message):
        evoformer.attention(**arguments | change(case))


def test_a_width_past_the_limit(one_family):
    with pytest.raises(ValueError, match="is 129, and the limit is 128"):
        run(draw(width=129).to(one_family.device))


@pytest.mark.parametrize("name", ["k", "v", "bias", "mask"])
def test_a_cpu_tensor_among_cuda_tensors(cuda, name):
    with pytest.raises(ValueError, match=f"{name} is on cpu"):
        run(CASE.to("cuda").but(**{name: getattr(CASE, name)}))


def test_float64_on_a_gpu_does_not_fall_back(cuda):
    with pytest.raises(TypeError, match="only the CPU path"):
        run(draw(dtype=F64).to("cuda"))


@pytest.mark.parametrize(
    ("biases", "error", "message"),
    [
        (CASE.mask, TypeError, "Pass a list"),
        ([CASE.mask, CASE.bias, CASE.bias], ValueError, "the limit is 2"),
        ([CASE.mask == 0], TypeError, "added to the logits"),
    ],
)
def test_bad_deepspeed_biases(biases, error, message):
    with pytest.raises(error, match=message):
        evoformer.DS4Sci_EvoformerAttention(CASE.q, CASE.k, CASE.v, biases)


LENGTHS = torch.ones(1, 3, 1, 1, 1, dtype=torch.int32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": CASE.mask == 0, "kv_lengths": LENGTHS}, ValueError, "only one"),
        ({"kv_lengths": LENGTHS.float()}, TypeError, "Cast it to int32"),
        ({"kv_lengths": [1, 2, 3]}, TypeError, "int32 tensor"),
        ({"kv_lengths": LENGTHS.view(1, 3)}, ValueError, r"kv_lengths has shape \[1, 3\]"),
        ({"mask": CASE.bias > 0}, ValueError, "varies over heads or queries"),
    ],
)
def test_bad_triangle_masks(options, error, message):
    q, k, v = (t.transpose(2, 3) for t in (CASE.q, CASE.k, CASE.v))
    with pytest.raises(error, match=message):
        evoformer.triangle_attention(q, k, v, CASE.bias, **options)

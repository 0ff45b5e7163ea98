"""The real DeepSpeed, with no CUTLASS, and the real cuEquivariance's Python package."""

import inspect

import pytest
import torch

import evoformer
from evoformer.compat import specs
from tests.compat.raw import through
from tests.ops.attention.cases import INPUTS, draw
from tests.ops.attention.reference import check
from tests.ops.common import BF16, F16, label


def padded(site, dtype):
    keep = site.pair_padding(2)[:, -4:].bool().cpu()
    keep[:, :3] = site.padding(2)[:, None].bool().cpu()  # three real rows, and one of padding
    return draw(4, site.tokens, dtype=dtype, batch=(2,)).masked(keep, "-1e9")


@pytest.fixture
def op_module(real_deepspeed):
    from deepspeed.ops.deepspeed4science import evoformer_attn

    return evoformer_attn


@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize("entry", ["function", "class"])
def test_deepspeed_public_calls(site, op_module, entry, dtype):
    from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention, EvoformerFusedAttention

    def call(q, k, v, bias, mask, scale):
        if entry == "class":
            return EvoformerFusedAttention.apply(q, k, v, mask, bias)
        return DS4Sci_EvoformerAttention(q, k, v, [mask, bias])

    check(site.backend, padded(site, dtype), call, wanted=INPUTS)
    assert site.passes == {"forward": 1, "backward": 1}


@pytest.mark.parametrize("dtype", [BF16, F16], ids=label)
@pytest.mark.parametrize("absent", [(), ("mask",), ("bias",), ("mask", "bias")], ids=label)
def test_deepspeed_own_wrappers_of_the_raw_entry_points(site, op_module, absent, dtype):
    if site.device == "cpu" and torch.cuda.is_available():
        pytest.skip("beside a GPU, they refuse CPU tensors")
    case = padded(site, dtype).but(**dict.fromkeys(absent))
    check(site.backend, case, through(op_module._attention, op_module.attention_bwd), wanted=INPUTS)
    assert site.passes == {"forward": 2, "backward": 1}


def test_the_rest_of_deepspeed_is_its_own(op_module):
    import deepspeed
    from deepspeed.ops.op_builder import EvoformerAttnBuilder, FusedAdamBuilder

    assert EvoformerAttnBuilder().is_compatible()
    assert EvoformerAttnBuilder().load().__name__.startswith("evoformer.")
    assert deepspeed.ops.__compatible_ops__[EvoformerAttnBuilder.NAME]
    assert FusedAdamBuilder.load.__module__.startswith("deepspeed.")
    assert not deepspeed.comm.comm.is_initialized()
    assert op_module.__spec__.loader.get_source(op_module.__name__)


def test_the_rest_of_cuequivariance_is_its_own():
    if not specs.real("cuequivariance_torch"):
        pytest.skip("needs cuEquivariance itself")
    import cuequivariance_torch
    from cuequivariance_torch.primitives import triangle

    for module in cuequivariance_torch, triangle:
        for name in "triangle_attention", "triangle_multiplicative_update":
            assert inspect.unwrap(getattr(module, name)) is getattr(evoformer, name)
    assert triangle.attention_pair_bias.__module__ == triangle.__name__
    assert cuequivariance_torch.Linear.__module__.startswith("cuequivariance_torch.")

"""Strides, alignment, batch axes and masks change no bit of a result."""

import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from tests.ops.common import BF16, F16, F64, label
from tests.ops.pair_layers.cases import LAYOUTS, MIXED, ONE_OF_EACH, arrange, draw, predict, run
from tests.ops.pair_layers.reference import assert_same_bits, check

PAIRED = ("outgoing", "incoming", "starting", "ending")


@pytest.fixture(autouse=True)
def _repeatable(deterministic):
    pass


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_x_and_dout_in_any_layout(one_family, layer, layout):
    case = draw(layer, 3, 8, 8, MIXED, batch=(2, 2), residual=True).to(one_family.device)
    got = run(case.but(x=arrange(case.x, layout), dout=arrange(case.dout, layout)))
    assert_same_bits(got, run(case))
    assert got["out"].is_contiguous()


@pytest.mark.parametrize("layout", ["misaligned", "strided channels", "negated"])
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_weights_in_any_layout(one_family, layer, layout):
    case = draw(layer, 3).to(one_family.device)
    weights = {name: arrange(weight, layout) for name, weight in case.weights.items()}
    check(one_family, case.but(weights=weights))


@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_an_expanded_x_and_the_gradient_of_a_sum(one_family, layer):
    case = draw(layer, 5, batch=(2,), residual=True).to(one_family.device)
    x, dout = case.x[:1].expand_as(case.x), case.dout.new_ones(()).expand_as(case.dout)
    dense = case.but(x=x.contiguous(), dout=dout.contiguous())
    assert_same_bits(run(case.but(x=x, dout=dout)), run(dense))


@pytest.mark.parametrize("shape", [(24,), (5, 24), (2, 1, 3, 2, 24)], ids=label)
def test_a_transition_takes_any_rank(one_family, shape):
    case = draw("swiglu")
    x, dout = (t.flatten()[: torch.Size(shape).numel()].view(shape) for t in (case.x, case.dout))
    check(one_family, case.but(x=x, dout=dout))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, F16, BF16, F64], ids=label)
@pytest.mark.parametrize("layer", ["incoming", "ending"])
def test_a_mask_of_any_dtype(one_family, layer, dtype):
    case = draw(layer, 5).to(one_family.device)
    assert torch.equal(predict(case.but(mask=case.mask.to(dtype))), predict(case))


@pytest.mark.parametrize("layer", PAIRED)
def test_a_mask_that_broadcasts(one_family, layer):
    case = draw(layer, 4, 8, 8, batch=(2, 2)).to(one_family.device)
    for mask in case.mask[0, 0], case.mask[:, :1], case.mask[..., :1, :], case.mask[..., :1]:
        whole = mask.expand_as(case.mask).contiguous()
        assert torch.equal(predict(case.but(mask=mask)), predict(case.but(mask=whole)))


@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_an_update_mask_in_any_layout(one_family, layer):
    case = draw(layer, 3, 8, 8, batch=(2, 2), dropout="each").to(one_family.device)
    whole = case.update_mask
    parts = whole[0, 0, 0, 0], whole[0, 0, 0, 0, 1], whole[:, :1, ..., 1:2], whole[:1, :, :1] > 0
    for mask in *parts, *(arrange(whole, layout) for layout in LAYOUTS):
        dense = mask.expand_as(whole).float().contiguous()
        assert torch.equal(predict(case, update_mask=mask), predict(case, update_mask=dense))


@pytest.mark.parametrize("layer", PAIRED)
def test_a_mask_that_keeps_nothing(one_family, layer):
    case = draw(layer, 5)
    check(one_family, case.but(mask=torch.zeros_like(case.mask)))


@pytest.mark.parametrize("layer", PAIRED)
def test_what_lies_under_padding_does_not_reach_the_real_tokens(one_family, layer):
    case = draw(layer, 6, mask="padded").to(one_family.device)
    is_real = case.mask.bool()
    other = torch.where(is_real[..., None], case.x, -7 * case.x.flip(-1))
    torch.testing.assert_close(predict(case.but(x=other))[is_real], predict(case)[is_real])


@pytest.mark.parametrize(("batch", "side"), [((0,), 3), ((2,), 0)])
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_an_empty_x_gives_the_weights_zero_gradients(one_family, layer, batch, side):
    case = draw(layer, side, batch=batch).to(one_family.device)
    got = run(case)
    assert got["out"].shape == got["dx"].shape == case.x.shape
    for name, weight in case.weights.items():
        assert torch.equal(got[f"d{name}"], torch.zeros_like(weight))


@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_the_meta_device(layer):
    case = draw(layer, batch=(2,)).to("meta")
    assert predict(case).shape == case.x.shape


@pytest.mark.parametrize("channels", [24, 64], ids=["general", "fused"])
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_a_gradient_with_no_memory_of_its_own(one_family, layer, channels):
    case = draw(layer, 3, channels, channels, MIXED, residual=True).to(one_family.device)
    expected, zero = run(case), torch._efficientzerotensor(case.x.shape, device=case.x.device)
    assert_same_bits(run(case.but(dout=AsyncCollectiveTensor(case.dout))), expected)
    assert not any(run(case.but(dout=zero))[name].any() for name in expected if name != "out")

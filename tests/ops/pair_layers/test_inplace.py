"""inplace=True, and the lean passes that it takes on a large x."""

import pytest
import torch

from evoformer._ops.layer import call as layer_call
from evoformer._ops.self_attention import general as self_attention
from evoformer._ops.tokenwise import steps
from evoformer._ops.transition import general as transition
from evoformer._program.program import Program
from tests.ops.common import BF16, F16, F32
from tests.ops.pair_layers.cases import (
    ATTENDING,
    EXACT,
    LAYERS,
    MIXED,
    ONE_OF_EACH,
    PRECISIONS,
    Precision,
    arrange,
    draw,
    ours,
    predict,
)
from tests.ops.pair_layers.reference import assert_right


@pytest.mark.parametrize("side", [1, 21, 50])
@pytest.mark.parametrize("layer", LAYERS)
def test_a_lean_pass_in_place(one_family, monkeypatch, layer, side):
    monkeypatch.setattr(layer_call, "SMALLEST_LEAN_IN_PLACE", 0)
    options = {"batch": (2,) if side < 50 else (), "dropout": "rows", "residual": True}
    case = draw(layer, side, 16, 8 if side == 50 else 24, heads=1, **options).to(one_family.device)
    assert_right({"out": predict(case.but(x=case.x.clone()), inplace=True)}, case)


@pytest.mark.parametrize("layer", LAYERS)
def test_an_update_mask_that_is_part_of_x(one_family, monkeypatch, layer):
    monkeypatch.setattr(layer_call, "SMALLEST_LEAN_IN_PLACE", 0)
    monkeypatch.setattr(transition, "CHUNK_ELEMENTS", 2**10)
    case = draw(layer, 21, 16, 24, heads=1, residual=True).to(one_family.device)
    case = case.but(update_mask=case.x[:1])
    x = case.x.clone()
    assert predict(case.but(x=x, update_mask=x[:1]), inplace=True) is x
    assert_right({"out": x}, case)


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_a_very_large_x_goes_by_blocks_out_of_place_too(
    fast_backend, monkeypatch, layer, precision
):
    monkeypatch.setattr(layer_call, "LEAN_ELEMENTS", 0)
    side = 304 if fast_backend.name == "cuda" else 48
    case = draw(layer, side, 32, 32, precision, mask=None).to(fast_backend.device)
    assert_right({"out": predict(case)}, case)


@pytest.mark.parametrize("precision", [EXACT, Precision(BF16, F32), Precision(F16, F16)], ids=str)
@pytest.mark.parametrize("node", ATTENDING)
def test_attention_adds_its_last_product_straight_into_x(backend, monkeypatch, node, precision):
    monkeypatch.setattr(self_attention, "SMALLEST_ADDED_STRAIGHT", 0)
    monkeypatch.delattr(steps, "finish")
    case = draw(node, precision=precision, biases=False, residual=True).to(backend.device)
    assert_right({"out": predict(case.but(x=arrange(case.x, "wider")), inplace=True)}, case)


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "misaligned", "strided channels"])
@pytest.mark.parametrize("layer", LAYERS)
def test_x_becomes_the_residual_result(one_family, layer, layout):
    case = draw(layer, 5, precision=MIXED).to(one_family.device)
    expected, x = predict(case, residual=True), arrange(case.x, layout)
    assert predict(case.but(x=x), inplace=True) is x
    assert torch.equal(x, expected)


@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_a_slice_is_updated_and_nothing_around_it(one_family, layer):
    case = draw(layer, 7).to(one_family.device)
    case = case.but(mask=None)
    expected = case.x.clone()
    expected[1:6, 2:] = predict(case.but(x=case.x[1:6, 2:]), residual=True)
    predict(case.but(x=case.x[1:6, 2:]), inplace=True)
    assert torch.equal(case.x, expected)


def test_in_inference_mode(one_family):
    case = draw("swiglu").to(one_family.device)
    with torch.inference_mode():
        x = case.x.clone()
        ours(case, x, case.weights, inplace=True)
    assert torch.equal(x, predict(case, residual=True))


def test_a_graph_that_saved_x_notices(one_family):
    case = draw("swiglu").to(one_family.device)
    loss = (case.x * case.dout.requires_grad_()).sum()
    predict(case, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("fault", ["x learns", "a weight learns", "x overlaps"])
def test_a_refusal_leaves_x_whole(fault):
    case = draw("swiglu", batch=(2,))
    x = case.x[:1].expand_as(case.x) if fault == "x overlaps" else case.x
    x.requires_grad_(fault == "x learns")
    case.weights["up_weight"].requires_grad_(fault == "a weight learns")
    before = x.detach().clone()
    with pytest.raises(
        ValueError, match="may overlap" if "overlaps" in fault else "autograd needs"
    ):
        ours(case, x, case.weights, inplace=True)
    assert torch.equal(x, before)


@pytest.mark.parametrize("side", [9, 18, 35])
@pytest.mark.parametrize("channels", [24, 64], ids=["general", "fused"])
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_blocks_of_a_mask_of_tokens_start_anywhere(one_family, monkeypatch, layer, channels, side):
    monkeypatch.setattr(layer_call, "SMALLEST_LEAN_IN_PLACE", 0)
    options = {"batch": (2,) * (side < 35), "dropout": "tokens", "residual": True}
    case = draw(layer, side, channels, channels, MIXED, **options).to(one_family.device)
    assert_right({"out": predict(case.but(x=case.x.clone()), inplace=True)}, case)


@pytest.mark.parametrize("channels", [24, 64], ids=["general", "fused"])
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_a_last_step_that_is_refused_leaves_x_whole(one_family, monkeypatch, layer, channels):
    if one_family.name == "cpu":
        pytest.skip("has no launcher")
    monkeypatch.setattr(layer_call, "SMALLEST_LEAN_IN_PLACE", 0)
    monkeypatch.setattr(transition, "CHUNK_ELEMENTS", 4096)
    case = draw(layer, 19, channels, channels, MIXED, batch=(2,)).to(one_family.device)
    before, launches = case.x.clone(), Program.launches

    def with_the_last_misaligned(program, part):
        *others, (problem, operands) = launches(program, part)
        return [*others, (problem, [(slot, offset + 2) for slot, offset in operands])]

    monkeypatch.setattr(Program, "launches", with_the_last_misaligned)
    for _ in range(2):
        with pytest.raises(ValueError, match="not aligned"):
            predict(case, inplace=True)
    assert torch.equal(case.x, before)


def test_a_large_batch_of_small_pairs_is_not_taken_one_by_one(monkeypatch):
    case = draw("outgoing", 4, batch=(8,))
    monkeypatch.setattr(layer_call, "LEAN_ELEMENTS", case.x.numel())
    monkeypatch.setattr(layer_call, "SMALLEST_LEAN_IN_PLACE", case.x.numel())
    monkeypatch.delattr("evoformer._ops.multiplication.general.Bands")
    assert torch.equal(predict(case, residual=True), predict(case, inplace=True))

"""The layers with the rest of autograd."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.ops.common import BF16, F16, F32
from tests.ops.pair_layers.cases import (
    MIXED,
    ONE_OF_EACH,
    Precision,
    arrange,
    draw,
    ours,
    predict,
    run,
)
from tests.ops.pair_layers.reference import assert_right, assert_same_bits, check

each_layer = pytest.mark.parametrize("layer", ONE_OF_EACH)


@each_layer
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(one_family, deterministic, layer, reentrant):
    case = draw(layer, 5, precision=MIXED, residual=True).to(one_family.device)
    leaves = {name: t.clone().requires_grad_() for name, t in {"x": case.x, **case.weights}.items()}
    weights = {name: leaves[name] for name in case.weights}
    with case.autocast():
        out = checkpoint(lambda x: ours(case, x, weights), leaves["x"], use_reentrant=reentrant)
    out.backward(case.dout)
    got = {"out": out.detach()} | {f"d{name}": leaf.grad for name, leaf in leaves.items()}
    # A reentrant checkpoint's output is from a pass that needs no gradient.
    assert_same_bits(got, run(case) | ({"out": predict(case)} if reentrant else {}))


@each_layer
def test_a_hook_may_move_what_is_saved(one_family, layer):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: arrange(t, "misaligned"), lambda t: t):
        case = draw(layer, 5).to(one_family.device)
        got = run(case)
    assert_right(got, case)


@each_layer
def test_a_retained_graph_gives_the_same_gradients_and_no_input_changes(
    one_family, deterministic, layer
):
    case = draw(layer, 5, residual=True).to(one_family.device)
    leaves = [t.requires_grad_() for t in (case.x, *case.weights.values())]
    before = [t.detach().clone() for t in (case.dout, *leaves)]
    out = ours(case, case.x, case.weights)
    first, second = (torch.autograd.grad(out, leaves, case.dout, retain_graph=True) for _ in "ab")
    assert all(map(torch.equal, first, second))
    assert all(map(torch.equal, before, (case.dout, *leaves)))
    assert len({gradient.untyped_storage().data_ptr() for gradient in first}) == len(first)


@each_layer
def test_only_some_inputs_learn(one_family, deterministic, layer):
    case = draw(layer, 5).to(one_family.device)
    expected = run(case)
    for name in "x", list(case.weights)[2]:
        tensors = {"x": case.x, **case.weights}
        leaf = tensors[name] = tensors[name].clone().requires_grad_()
        ours(case, tensors.pop("x"), tensors).backward(case.dout)
        assert torch.equal(leaf.grad, expected[f"d{name}"])


@each_layer
def test_a_changed_weight_counts_at_once(one_family, layer):
    case = draw(layer, 5, precision=MIXED).to(one_family.device)
    predict(case)
    for weight in case.weights.values():
        weight.data.mul_(-0.5)  # through .data, so no version tells of it
    check(one_family, case)


@each_layer
def test_the_output_may_be_changed_in_place(one_family, layer):
    def doubled(case, x, weights):
        out = ours(case, x, weights)
        return out.mul_(2).div_(2)

    check(one_family, draw(layer, 3), doubled)


@each_layer
def test_a_backward_pass_inside_autocast_keeps_the_forward_precision(one_family, layer):
    case = draw(layer, 5).to(one_family.device)
    x = case.x.requires_grad_()
    out = ours(case, x, case.weights)
    with torch.autocast(one_family.device, BF16):
        out.backward(case.dout)
    assert_right({"dx": x.grad}, case)


@each_layer
def test_a_16_bit_x_keeps_its_dtype_under_another_autocast(one_family, layer):
    case = draw(layer, 5, precision=Precision(F16, F32)).to(one_family.device)
    assert torch.equal(predict(case.but(precision=Precision(F16, F32, BF16))), predict(case))


def test_the_mask_gets_no_gradient():
    case = draw("outgoing", mask="padded")
    case.mask.requires_grad_()
    assert not ours(case, case.x, case.weights).requires_grad


@each_layer
def test_a_second_derivative_is_refused(layer):
    case = draw(layer)
    x = case.x.requires_grad_()
    (dx,) = torch.autograd.grad(ours(case, x, case.weights), x, case.dout, create_graph=True)
    assert torch.equal(dx, run(case)["dx"])
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dx.sum().backward()


def test_torch_func_is_refused():
    case = draw("swiglu")
    with pytest.raises(NotImplementedError, match=r"transition does not work under torch\.func"):
        torch.func.vmap(lambda x: ours(case, x, case.weights))(case.x)

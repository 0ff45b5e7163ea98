"""Working with the rest of torch in eager mode."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import evoformer
from tests.ops.attention.cases import (
    INPUTS,
    arrange,
    draw,
    run,
    spans,
    via_attention,
    via_deepspeed,
    via_triangle,
)
from tests.ops.attention.reference import assert_right, assert_same_bits, check
from tests.ops.common import BF16, DTYPES, F16, F32, F64, label, normal


@pytest.mark.parametrize("kind", ["bool", "-inf"])
def test_gradients_against_finite_differences(kind):
    case = draw(3, 4, 2, 3, F64, keys=5).masked(spans(5, (0, 5), (0, 0), (1, 4)), kind)
    inputs = [getattr(case, name) for name in INPUTS]
    inputs = [t.requires_grad_(t.is_floating_point()) for t in inputs]
    assert torch.autograd.gradcheck(evoformer.attention, inputs, fast_mode=True)


@pytest.mark.parametrize("wanted", [(), *((name,) for name in INPUTS), ("q", "k", "v")], ids=label)
def test_some_gradients_only(backend, wanted):
    got = check(backend, draw(3, 18, 1, 32, F16), wanted=wanted)
    assert list(got) == ["out", *(f"d{name}" for name in wanted)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference_gives_the_same_bits_as_training(one_family, mode):
    case = draw().to(one_family.device)
    training = run(case)["out"]
    bias = torch.nn.Parameter(case.bias)
    with mode():
        out = evoformer.attention(case.q, case.k, case.v, bias, case.mask)
    assert not out.requires_grad and torch.equal(out, training)


def test_no_input_is_changed(one_family):
    case = draw().to(one_family.device)
    before = {name: t.clone() for name, t in case.tensors().items()}
    run(case, wanted=INPUTS)
    assert_same_bits(case.tensors(), before)


def test_new_values_at_the_same_addresses(one_family):
    case = draw().to(one_family.device)
    run(case)
    for name, values in draw(seed=1).tensors().items():
        getattr(case, name).copy_(values)
    check(one_family, case)


def test_an_input_changed_before_backward_is_refused(one_family):
    case = draw().to(one_family.device)
    out = evoformer.attention(case.q.requires_grad_(), case.k, case.v, case.bias)
    case.bias.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(case.dout)


def test_backward_twice(one_family, deterministic):
    case = draw().to(one_family.device)
    leaves = [t.requires_grad_() for t in (case.q, case.k, case.v, case.bias)]
    out = evoformer.attention(*leaves, case.mask)
    first, second = (torch.autograd.grad(out, leaves, case.dout, retain_graph=True) for _ in "12")
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(one_family, reentrant):
    case = draw(16, 16, 4, 32).to(one_family.device)
    leaves = {name: getattr(case, name).clone().requires_grad_() for name in INPUTS}
    out = checkpoint(via_deepspeed, *leaves.values(), None, use_reentrant=reentrant)
    out.backward(case.dout)
    assert_right({"out": out.detach()} | {f"d{n}": t.grad for n, t in leaves.items()}, case)


@pytest.mark.parametrize("layout", ["reversed", "odd offset"])
def test_saved_tensors_that_come_back_in_another_layout(one_family, layout):
    """Offloading activations does this."""

    def offloaded(*arguments):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda t: arrange(t, layout)):
            return via_attention(*arguments)

    run(draw().to(one_family.device), wanted=INPUTS)
    check(one_family, draw(), offloaded, wanted=INPUTS)


@pytest.mark.parametrize("call", [via_attention, via_triangle])
@pytest.mark.parametrize("v_dtype", [F32, BF16], ids=label)
def test_autocast_casts_q_k_and_v_but_not_the_bias(one_family, call, v_dtype):
    case = draw(mask="bool").but(bias=normal((1, 1, 2, 21, 21)) + 100)

    def under_autocast(q, k, v, *others):
        with torch.autocast(q.device.type, BF16):
            return call(q.float(), k.float(), v.to(v_dtype), *others)

    check(one_family, case, under_autocast)


def test_autocast_keeps_a_16_bit_dtype_that_the_caller_chose(one_family):
    case = draw(dtype=F16).to(one_family.device)
    with torch.autocast(one_family.device, BF16):
        got = run(case)
    assert_right(got, case)


def test_autocast_to_float16(cuda):
    def under_autocast(q, k, v, *others):
        with torch.autocast("cuda", F16):
            return via_attention(q.float(), k.float(), v.float(), *others)

    check(cuda, draw(dtype=F16), under_autocast)


def test_backward_under_autocast_keeps_float32(one_family):
    case = draw(dtype=F32).to(one_family.device)
    q = case.q.clone().requires_grad_()
    out = evoformer.attention(q, case.k, case.v, case.bias, case.mask)
    with torch.autocast(one_family.device, BF16):
        out.backward(case.dout)
    assert_right({"out": out.detach(), "dq": q.grad}, case)


@pytest.mark.parametrize("dout_is_constant", [False, True])
def test_a_second_derivative_is_refused(one_family, dout_is_constant):
    case = draw().to(one_family.device)
    q = case.q.clone().requires_grad_()
    out = evoformer.attention(q, case.k, case.v, case.bias, case.mask)
    dout = case.dout.clone().requires_grad_(not dout_is_constant)
    (dq,) = torch.autograd.grad(out, q, dout, create_graph=True)
    assert_right({"out": out.detach(), "dq": dq.detach()}, case)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        (dq.square().sum() + q.sum()).backward()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_forward_mode_is_refused():
    case = draw(dtype=F32)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        evoformer.attention(forward_ad.make_dual(case.q, case.dout), case.k, case.v)


def test_torch_func_is_refused():
    case = draw(dtype=F32)
    with pytest.raises(NotImplementedError, match="more batch axes"):
        torch.func.vmap(evoformer.attention)(case.q, case.k, case.v)


@pytest.mark.parametrize("kind", ["bool", "-1e9"])
@pytest.mark.parametrize("bias_rows", [1, 9])
def test_deterministic_mode_is_right(backend, deterministic, kind, bias_rows):
    keep = spans(70, *[(0, 70), (0, 0), (0, 9)] * 3)
    case = draw(9, 9, 1, 32, F16, keys=70, batch=(2,)).masked(keep.expand(2, 9, 70), kind)
    check(backend, case.but(bias=normal((2, bias_rows, 1, 9, 70))), wanted=INPUTS)


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("width", [16, 32, 64])
def test_deterministic_mode_repeats_every_bit(cuda, deterministic, dtype, width):
    case = draw(301, 100, 2, width, dtype, device="cuda")
    case = case.but(bias=case.bias.float(), mask=case.mask.float())  # rounding would hide the order
    first = run(case, wanted=INPUTS)
    for _ in range(3):
        assert_same_bits(run(case, wanted=INPUTS), first)
    torch.use_deterministic_algorithms(False)  # cuBLAS, which the reference uses, refuses the mode
    assert_right(first, case)


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
def test_the_forward_pass_always_repeats_every_bit(cuda, dtype):
    case = draw(301, 200, 4, 32, dtype, device="cuda")
    first = run(case, wanted=())
    for _ in range(3):
        assert_same_bits(run(case, wanted=()), first)

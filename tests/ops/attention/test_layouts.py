"""Strides, alignment, batch ranks, broadcast biases and empty tensors."""

import pytest
import torch

import evoformer
from evoformer._torch.plain import attention as cpu
from tests.ops.attention.cases import INPUTS, LAYOUTS, draw, run, spans, via_attention
from tests.ops.attention.reference import assert_right, check
from tests.ops.common import BF16, DTYPES, F16, F32, F64, label, normal


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_tensor_in_one_layout(backend, layout, dtype):
    case = draw(3, 18, 2, 16, dtype)
    got = check(backend, case, layouts=dict.fromkeys(case.tensors(), layout), wanted=INPUTS)
    assert got["out"].is_contiguous()


@pytest.mark.parametrize("layout", ["heads first", "odd offset", "gaps", "packed", "negated"])
@pytest.mark.parametrize("name", [*INPUTS, "dout"])
def test_one_tensor_unlike_the_others(one_family, name, layout):
    check(one_family, draw(3, 18), layouts={name: layout})


@pytest.mark.parametrize("name", [*INPUTS, "dout"])
def test_the_imaginary_part_of_a_conjugate(one_family, name):
    case = draw(dtype=F32, mask="-1e4").to(one_family.device)
    tensor = getattr(case, name)
    view = torch.complex(tensor, -tensor).conj().imag
    assert view.is_neg()
    assert_right(run(case.but(**{name: view}), wanted=INPUTS), case)


@pytest.mark.parametrize("layout", ["heads first", "packed", "odd offset"])
@pytest.mark.parametrize("width", [8, 24, 32, 64])
def test_layouts_across_blocks(fast_backend, layout, width):
    case = draw(5, 140, 2, width, batch=(2,), mask="bool")
    check(
        fast_backend, case, layouts=dict.fromkeys(case.tensors(), layout) | {"bias": "heads last"}
    )


def test_a_transposed_pair_representation(one_family):
    """Triangle attention around the ending node swaps the rows and the tokens."""

    def ending_node(q, k, v, bias, mask, scale):
        q, k, v = (t.transpose(1, 2).contiguous().transpose(1, 2) for t in (q, k, v))
        mask = mask.transpose(1, 4).contiguous().transpose(1, 4)
        return via_attention(q, k, v, bias.mT.contiguous().mT, mask, scale)

    check(one_family, draw(7, 7), ending_node)


@pytest.mark.parametrize("axes", [(0,), (1,), (2,), (3,), (4,), (0, 1, 2, 3, 4)], ids=label)
def test_an_expanded_output_gradient(one_family, axes):
    case = draw(batch=(2,)).to(one_family.device)
    shared = case.dout[tuple(slice(1 if axis in axes else None) for axis in range(5))]
    check(one_family, case.but(dout=shared.expand_as(case.dout)))


@pytest.mark.parametrize("axis", [0, 1, 3])
def test_keys_and_values_shared_by_expand(one_family, axis):
    case = draw(batch=(2,)).to(one_family.device)
    k, v = (t.narrow(axis, 0, 1).expand_as(t) for t in (case.k, case.v))
    check(one_family, case.but(k=k, v=v))


def test_one_tensor_as_q_k_and_v(one_family):
    case = draw().to(one_family.device)
    check(one_family, case.but(k=case.q, v=case.q))


@pytest.mark.parametrize("batch", [(), (2,), (2, 3), (2, 1, 2)], ids=label)
@pytest.mark.parametrize("layout", ["contiguous", "reversed"])
def test_batch_ranks(one_family, batch, layout):
    case = draw(3, 9, 2, 16, batch=batch)
    check(one_family, case, layouts=dict.fromkeys(case.tensors(), layout), wanted=INPUTS)


@pytest.mark.parametrize(
    "shape",
    [
        *((2, 3, 2, 9, 20), (1, 3, 2, 9, 20), (1, 1, 2, 9, 20), (2, 1, 1, 9, 20), (2, 3, 1, 9, 20)),
        *((2, 1, 2, 1, 20), (2, 1, 2, 9, 1), (2, 9, 20), (9, 20), (20,), ()),
    ],
    ids=label,
)
def test_a_bias_that_broadcasts(backend, shape):
    case = draw(3, 9, 2, 16, F16, keys=20, batch=(2,))
    check(backend, case.but(bias=normal(shape, F16, 5)))


@pytest.mark.parametrize("bias_dtype", [BF16, F32], ids=label)
@pytest.mark.parametrize("width", [16, 32, 64, 128])
def test_a_bias_for_each_row_across_blocks(fast_backend, width, bias_dtype):
    case = draw(5, 140, 2, width)
    check(fast_backend, case.but(bias=normal((1, 5, 2, 140, 140), bias_dtype, 5)))


@pytest.mark.parametrize("shared", [0, 1])
def test_a_bias_shared_along_one_of_two_batch_axes(one_family, shared):
    """No single stride steps through this batch."""
    case = draw(3, 9, 2, 16, batch=(2, 3))
    check(one_family, case.but(bias=case.bias.narrow(shared, 0, 1)), wanted=INPUTS)


@pytest.mark.parametrize("wanted", [("q", "k", "v"), INPUTS], ids=["constant", "learned"])
def test_a_bias_expanded_to_every_row(one_family, wanted):
    case = draw(batch=(2,)).to(one_family.device)
    check(one_family, case.but(bias=case.bias.expand(2, 3, 2, 21, 21)), wanted=wanted)


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("bias_dtype", [F16, BF16, F32, F64], ids=label)
def test_a_permuted_bias_in_any_dtype(one_family, dtype, bias_dtype):
    case = draw(3, dtype=dtype).but(bias=normal((1, 1, 2, 21, 21), bias_dtype, 5))
    check(one_family, case, layouts={"bias": "heads last"})


@pytest.mark.parametrize("bias_dtype", [F16, BF16, F32, F64], ids=label)
@pytest.mark.parametrize("rows", [1, 3])
def test_a_permuted_bias_whose_heads_are_read_together(one_family, rows, bias_dtype):
    """One head's bias removes every kept key of a query, so that head alone may skip none."""
    case = draw(rows, 66, 16, 8, keys=70, batch=(2,)).masked(spans(70, *[(0, 9)] * rows), "bool")
    bias = normal(case.bias.shape, bias_dtype, 5)
    bias[1, 0, 11, 65, :9] = -torch.inf
    check(one_family, case.but(bias=bias), layouts={"bias": "heads last"})


@pytest.mark.parametrize("heads", [slice(0, 8), slice(1, 9), slice(8, 16), slice(0, 12)], ids=str)
def test_some_heads_of_a_permuted_bias(one_family, heads):
    """One linear layer can make the biases of several blocks."""
    case = draw(3, 9, heads.stop - heads.start, 8)
    every = normal((1, 1, 9, 9, 16), BF16, 5).to(one_family.device)

    def call(q, k, v, bias, mask, scale):
        return via_attention(q, k, v, every[..., heads].movedim(-1, 2), mask, scale)

    bias = every[..., heads].movedim(-1, 2).cpu()
    check(one_family, case.but(bias=bias), call, wanted=("q", "k", "v"))


@pytest.mark.parametrize("absent", [("bias",), ("mask",), ("bias", "mask")], ids=label)
def test_absent_biases(backend, absent):
    case = draw(3, 70, 1, 32, F16).but(**dict.fromkeys(absent))
    check(backend, case, wanted=INPUTS)


@pytest.mark.parametrize(
    "empty",
    [
        {"batch": (0,)},
        {"rows": 0},
        {"queries": 0, "keys": 5},
        {"keys": 0},
        {"heads": 0},
        {"width": 0},
    ],
    ids=label,
)
def test_empty_tensors_give_zeros(one_family, empty):
    case = draw(**empty).to(one_family.device)
    got = run(case, wanted=INPUTS)
    assert len(got) == 6
    for name, result in got.items():
        like = case.q if name == "out" else getattr(case, name[1:])
        assert result.dtype == like.dtype and torch.equal(result, torch.zeros_like(like)), name


@pytest.mark.parametrize("budget", [1, 50, 1000, 3000])
@pytest.mark.parametrize("bias", [(2, 1, 2, 21, 21), (3, 1, 1, 21)], ids=label)
def test_the_cpu_path_in_small_blocks(monkeypatch, budget, bias):
    monkeypatch.setattr(cpu, "BLOCK_LOGITS", budget)
    case = draw(batch=(2,), width=4, dtype=F64).but(bias=normal(bias, F64))
    pieces = run(case, wanted=INPUTS)
    monkeypatch.undo()
    torch.testing.assert_close(pieces, run(case, wanted=INPUTS))


def test_the_cpu_path_never_holds_all_the_logits():
    case = draw(32, 512, 1, 8, F32)
    options = {"activities": [torch.profiler.ProfilerActivity.CPU], "profile_memory": True}
    saved = []
    hooks = torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t)
    with torch.profiler.profile(**options) as profile, hooks:
        run(case, wanted=INPUTS)
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= 4 * cpu.BLOCK_LOGITS
    assert 0 < sum(t.numel() for t in saved) < cpu.BLOCK_LOGITS


def test_meta_tensors_give_shapes():
    case = draw(keys=5).to("meta")
    out = evoformer.attention(case.q, case.k, case.v, case.bias, case.mask)
    assert (out.shape, out.device.type) == (case.q.shape, "meta")

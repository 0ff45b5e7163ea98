"""DTensors on two ranks give what whole tensors give on one. Each _check runs on both ranks."""

import contextlib
import functools

import pytest
import torch

pytest.importorskip("torch", minversion="2.5")

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import evoformer
from tests.ops.attention.cases import INPUTS, draw, run, via_attention, via_deepspeed, via_triangle
from tests.ops.attention.reference import assert_right
from tests.ops.common import F32
from tests.standin.emulation import emulated

pytestmark = pytest.mark.slow

BATCH, ROWS, TOKENS, HEADS, WIDTH = range(5)
BIAS_HEADS, BIAS_QUERIES = 2, 3


@functools.cache
def mesh(*shape):
    return init_device_mesh("cpu", shape or (2,))


def spread(tensor, axis=None):
    return distribute_tensor(tensor, mesh(), [Replicate() if axis is None else Shard(axis)])


def spread_case(case, axis, bias_axis=None, mask_axis=None):
    axes = {"bias": bias_axis, "mask": mask_axis}
    return case.but(**{n: spread(t, axes.get(n, axis)) for n, t in case.tensors().items()})


def uneven(**options):
    """Three batches, rows and heads, which two ranks cannot share equally."""
    return draw(3, 10, 3, 8, F32, batch=(3,), **options)


def assert_right_when_gathered(got, case):
    assert_right({name: result.full_tensor() for name, result in got.items()}, case)


def _check(call, axis, bias_axis, mask_axis):
    case = uneven(mask="bool" if call is via_triangle else "-1e9")
    sharded = spread_case(case, axis, bias_axis, mask_axis)
    got = run(sharded, call, wanted=INPUTS)
    assert_right_when_gathered(got, case)
    for name, result in got.items():
        like = sharded.q if name == "out" else getattr(sharded, name[1:])
        assert result.placements == like.placements, name


@pytest.mark.parametrize("call", [via_attention, via_deepspeed, via_triangle])
@pytest.mark.parametrize(
    "axes",
    [
        pytest.param((None, None, None), id="replicated"),
        pytest.param((BATCH, BATCH, BATCH), id="batch"),
        pytest.param((BATCH, None, None), id="batch, whole addends"),
        pytest.param((ROWS, None, ROWS), id="rows"),
        pytest.param((ROWS, BIAS_QUERIES, None), id="rows, bias from the same rows"),
        pytest.param((HEADS, BIAS_HEADS, None), id="heads"),
        pytest.param((HEADS, None, ROWS), id="heads, addends placed otherwise"),
    ],
)
def test_results_and_their_placements(ranks, call, axes):
    ranks.run(_check, call, *axes)


def _check_traffic(axis, bias_axis, mask_axis, expected):
    sharded = spread_case(uneven(), axis, bias_axis, mask_axis)
    with CommDebugMode() as traffic:
        run(sharded)
    counts = {str(op).rpartition(".")[2]: n for op, n in traffic.get_comm_counts().items()}
    assert counts == expected, counts


@pytest.mark.parametrize(
    "arguments",
    [
        (BATCH, BATCH, BATCH, {}),
        (HEADS, BIAS_HEADS, None, {}),
        (ROWS, None, ROWS, {"all_reduce": 1}),
        (ROWS, BIAS_QUERIES, ROWS, {"all_gather_into_tensor": 1, "reduce_scatter_tensor": 1}),
    ],
    ids=["batch", "heads", "rows", "rows and a split bias"],
)
def test_only_a_shared_bias_travels(ranks, arguments):
    ranks.run(_check_traffic, *arguments)


def _check_unusual(kind):
    case, axis = uneven(), ROWS
    if kind == "a rank with no rows":
        case = case.rows(slice(1))
    elif kind == "a bias with fewer axes":
        case, axis = case.but(bias=case.bias[0, 0]), BATCH
    elif kind == "a bias for each row":
        case = case.but(bias=case.bias * torch.arange(3).view(3, 1, 1, 1))
    elif kind == "a mask over queries":
        case = case.but(mask=case.bias.flip(-1))
    elif kind == "no addends":
        case = case.but(bias=None, mask=None)
    with emulated("sm80") if kind == "the kernels" else contextlib.nullcontext() as driver:
        assert_right_when_gathered(run(spread_case(case, axis), wanted=INPUTS), case)
        assert driver is None or driver.launches


@pytest.mark.parametrize(
    "kind",
    [
        "a rank with no rows",
        "a bias with fewer axes",
        "a bias for each row",
        "a mask over queries",
        "no addends",
        "the kernels",
    ],
)
def test_unusual_calls(ranks, kind):
    ranks.run(_check_unusual, kind)


def _check_two_mesh_axes(shape):
    case = uneven()
    placements = dict.fromkeys(("bias", "mask"), (Replicate(), Replicate()))
    tensors = {
        name: distribute_tensor(t, mesh(*shape), placements.get(name, [Shard(ROWS), Shard(HEADS)]))
        for name, t in case.tensors().items()
    }
    assert_right_when_gathered(run(case.but(**tensors), wanted=INPUTS), case)


@pytest.mark.parametrize("shape", [(2, 1), (1, 2)], ids=str)
def test_a_mesh_of_rows_by_heads(ranks, shape):
    ranks.run(_check_two_mesh_axes, shape)


def _check_triangle_extras(axis):
    case = uneven()
    q, k, v = (t[0].transpose(1, 2).contiguous() for t in (case.q, case.k, case.v))
    bias, lengths = case.bias[0], torch.tensor([10, 0, 4]).view(3, 1, 1, 1)
    expected = evoformer.triangle_attention(q, k, v, bias, return_aux=True, kv_lengths=lengths)
    operands = [spread(t, axis) for t in (q, k, v)]
    got = evoformer.triangle_attention(
        *operands, spread(bias), return_aux=True, kv_lengths=spread(lengths)
    )
    torch.testing.assert_close([result.full_tensor() for result in got], list(expected))


@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "heads"])
def test_four_axes_with_lengths_and_statistics(ranks, axis):
    ranks.run(_check_triangle_extras, axis)


def _check_compiled():
    case = draw(4, 10, 2, 8, F32, mask="bool")
    compiled = torch.compile(via_triangle, backend="aot_eager", fullgraph=True)
    assert_right_when_gathered(run(spread_case(case, ROWS), compiled), case)


def test_compiled_with_no_graph_break(ranks):
    ranks.run(_check_compiled)


def _check_refusals():
    case = uneven()
    rows = spread_case(case, ROWS)
    elsewhere = distribute_tensor(case.bias, mesh(2, 1), [Replicate(), Replicate()])
    for bad, error, words in [
        (spread_case(case, TOKENS), ValueError, "would have to gather"),
        (spread_case(case, WIDTH), ValueError, "would have to gather"),
        (rows.but(v=DTensor.from_local(case.v, mesh(), [Partial()])), ValueError, "v is placed"),
        (rows.but(k=spread(case.k, HEADS)), ValueError, "Redistribute them alike"),
        (rows.but(mask=case.mask), TypeError, "the mask is a plain tensor"),
        (case.but(bias=rows.bias), TypeError, "q is a plain tensor"),
        (rows.but(bias=elsewhere), ValueError, "different device meshes"),
    ]:
        with pytest.raises(error, match=words):
            run(bad)


def test_what_would_need_a_gather_or_a_guess_is_refused(ranks):
    ranks.run(_check_refusals)

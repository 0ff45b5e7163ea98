"""The route takes widths and dtypes that the kernels do not. tests/clients has the models."""

import itertools

import pytest
import torch

from evoformer._torch import plain as plain_steps
from evoformer.compat import cuequivariance_ops
from evoformer.compat.cuequivariance_ops import (
    mask_to_kv_lengths,
    multiplication,
    triangle_multiplicative_update,
)
from tests.ops.attention.cases import spans
from tests.ops.common import BF16, F16, F64, label, normal
from tests.ops.conftest import cuda, one_family  # noqa: F401
from tests.ops.pair_layers.cases import draw
from tests.ops.pair_layers.reference import check

TOKENS, CHANNELS, HIDDEN = 5, 6, 4


def parameters(dtype=F64):
    shapes = {
        **{"norm_in": (CHANNELS,), "p_in": (2 * HIDDEN, CHANNELS), "g_in": (2 * HIDDEN, CHANNELS)},
        **{"norm_out": (HIDDEN,), "p_out": (CHANNELS, HIDDEN), "g_out": (CHANNELS, CHANNELS)},
    }
    drawn = {}
    for seed, (name, shape) in enumerate(shapes.items(), 1):
        drawn[f"{name}_weight"] = normal(shape, dtype, seed)
        drawn[f"{name}_bias"] = normal(shape[:1], dtype, 10 + seed)
    return drawn


def edge_by_edge(x, direction, mask, p):
    def normalise(t, name):
        t = (t - t.mean(-1, keepdim=True)) / (t.var(-1, False, keepdim=True) + 1e-3).sqrt()
        return t * p[f"{name}_weight"] + p[f"{name}_bias"]

    def gated(value, gate, end):
        value = value @ p[f"p_{end}_weight"].T + p[f"p_{end}_bias"]
        return value * (gate @ p[f"g_{end}_weight"].T + p[f"g_{end}_bias"]).sigmoid()

    x = normalise(x, "norm_in")
    left, right = (gated(x, x, "in") * mask[..., None]).split(HIDDEN, -1)
    total = torch.zeros_like(left)
    for i, j, k in itertools.product(range(TOKENS), repeat=3):
        is_outgoing = direction == "outgoing"
        total[i, j] += left[i, k] * right[j, k] if is_outgoing else left[k, i] * right[k, j]
    return gated(normalise(total, "norm_out"), x, "out")


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
def test_multiplication_and_its_gradients(direction):
    x = normal((2, TOKENS, TOKENS, CHANNELS), F64).requires_grad_()
    mask = normal((2, TOKENS, TOKENS), seed=30) > -0.5
    p = {name: t.requires_grad_() for name, t in parameters().items()}
    got = triangle_multiplicative_update(x, direction, mask, eps=1e-3, **p)
    expected = torch.stack([edge_by_edge(x[b], direction, mask[b], p) for b in range(2)])
    torch.testing.assert_close(got, expected)
    leaves, upstream = [x, *p.values()], normal(x.shape, F64, 31)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, upstream) for y in (got, expected)))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=label)
def test_a_half_precision_pair_with_float32_weights_and_sums_past_float16(dtype):
    x, p = normal((1, 40, 40, CHANNELS), dtype), parameters(torch.float32)
    p["p_in_weight"] *= 100
    got = triangle_multiplicative_update(x, **p)
    expected = triangle_multiplicative_update(x.float(), **p)
    assert got.dtype == dtype
    assert (got - expected).norm() < 4 * torch.finfo(dtype).eps * expected.norm()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"direction": "out"}, "'outgoing' or 'incoming'"),
        ({"x": torch.zeros(2, 3, CHANNELS)}, "Pass a pair tensor"),
        ({"g_out_weight": None}, "makes up no weights"),
        ({"precision": "bfloat16"}, "Pass None"),
    ],
)
def test_bad_multiplications_are_named(change, words):
    arguments = {"x": torch.zeros(2, 2, CHANNELS), **parameters()}
    with pytest.raises(ValueError, match=words):
        triangle_multiplicative_update(**arguments | change)


def test_the_kernels_serve_what_they_can(one_family, monkeypatch):  # noqa: F811
    if one_family.name != "cpu":
        monkeypatch.delattr(plain_steps, "STEPS")
    serve = multiplication(theirs=lambda *_, **__: pytest.fail("the library was called"))

    def call(case, x, weights):
        return serve(x, "incoming", case.mask, *weights.values(), case.eps)

    check(one_family, draw("incoming"), call)


@pytest.mark.parametrize("change", [{"precision": "tf32"}, {"p_in_weight": None}, {"new": 1}])
def test_the_library_keeps_the_calls_that_only_it_takes(change):
    case = draw("outgoing")
    serve = multiplication(theirs=lambda x, **arguments: arguments)
    assert serve(case.x, **case.weights | change) == case.weights | change


def test_past_the_limits_on_a_gpu_the_route_says_where_a_call_went(cuda, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setattr(cuequivariance_ops, "_library_loads", lambda: True)
    x, p = normal((TOKENS, TOKENS, CHANNELS), F64), parameters()
    on_gpu = {name: t.cuda() for name, t in p.items()}
    got = triangle_multiplicative_update(x.cuda(), **on_gpu)
    torch.testing.assert_close(got.cpu(), triangle_multiplicative_update(x, **p))
    assert multiplication(lambda *_, **__: "theirs")(x.cuda(), **on_gpu) == "theirs"
    assert cuequivariance_ops.attention(lambda *_: "theirs")(x.cuda(), x, x, x) == "theirs"
    said = capsys.readouterr().err
    assert "runs on plain PyTorch" in said and "runs on cuEquivariance" in said


def test_lengths_of_a_mask():
    mask = spans(7, (0, 7), (0, 0), (0, 3))[0, :, None, None]
    expected = torch.tensor([7, 0, 3], dtype=torch.int32).view(1, 3, 1, 1, 1)
    torch.testing.assert_close(mask_to_kv_lengths(mask.float()), expected)
    with pytest.raises(ValueError, match="after one that it drops"):
        mask_to_kv_lengths(mask.flip(-1))
    with pytest.raises(ValueError, match="has shape"):
        mask_to_kv_lengths(mask[:, 0, 0])

"""Each layer's output and gradients against float64. See reference.py for the rule."""

import pytest
import torch

from evoformer._ops.transition import general as transition
from evoformer._program.abi import Product
from evoformer._torch import programs
from evoformer.runtime.abi import Type
from tests.ops.common import BF16, F16, F32, F64, label, matmul_precision
from tests.ops.pair_layers.cases import (
    DROPOUTS,
    EXACT,
    LAYERS,
    MIXED,
    MULTIPLYING,
    ONE_OF_EACH,
    PRECISIONS,
    TRANSITIONS,
    Precision,
    draw,
    ours,
    predict,
    run,
)
from tests.ops.pair_layers.reference import assert_prediction_matches, check, in_float64, plain


@pytest.mark.parametrize("layer", LAYERS)
def test_the_cpu_path_in_float64_is_the_plain_layer(layer):
    case = in_float64(draw(layer, batch=(2,), residual=True, dropout="rows")).but(eps=1e-2)
    torch.testing.assert_close(run(case), run(case, plain), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_every_kernel_of_every_family(backend, layer, precision):
    check(backend, draw(layer, 9, precision=precision, residual=True))


def test_no_batched_product_is_in_bfloat16_before_ampere(backend):
    """cuBLAS would refuse it, which no newer GPU can show."""
    predict(draw("outgoing", 3, 8, 8, MIXED).to(backend.device))
    is_ampere = backend.name == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    steps = [
        step
        for bound in programs.cache.entries.values()
        for part in bound.program.parts
        for step in part.steps
    ]
    types = {s.reads["a"].type for s in steps if isinstance(s.work, Product) and s.work.batch > 1}
    assert (Type.BF16 in types) == (is_ampere or backend.name == "sm80")


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("biases", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_every_layer_and_option(one_family, layer, biases, residual):
    case = draw(layer, precision=MIXED, batch=(2,), biases=biases, residual=residual)
    got = check(one_family, case)
    assert_prediction_matches(predict(case := case.to(one_family.device)), got["out"], case)


@pytest.mark.parametrize("precision", PRECISIONS, ids=str)
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_large_off_centre_channels(one_family, layer, precision):
    check(one_family, draw(layer, 9, 64, precision=precision, offset=3000))


@pytest.mark.parametrize("dropout", DROPOUTS)
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_dropout_between_the_update_and_the_sum(one_family, layer, dropout):
    check(one_family, draw(layer, 5, precision=MIXED, batch=(2,), residual=True, dropout=dropout))


@pytest.mark.parametrize("channels", [8, 16, 40, 72, 136, 264, 504, 512])
def test_each_way_of_spreading_channels_over_threads(one_family, channels):
    check(one_family, draw("outgoing", 5, channels, channels))


@pytest.mark.parametrize(("heads", "width"), [(1, 8), (4, 6), (17, 8), (1, 128)])
def test_unusual_heads(one_family, heads, width):
    check(one_family, draw("starting", 5, 16, heads * width, heads=heads))


@pytest.mark.parametrize("side", [1, 2, 15, 16, 17])
@pytest.mark.parametrize("mask", [None, "padded"])
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_sides_around_the_padding(one_family, layer, mask, side):
    case = draw(layer, side, 8, 16, mask=mask, batch=(2,))
    torch.testing.assert_close(
        run(case.to(one_family.device)),
        run(in_float64(case), plain),
        **{"rtol": 1e-4, "atol": 1e-4, "check_dtype": False, "check_device": False},
    )


@pytest.mark.parametrize("precision", [MIXED, Precision(BF16, F32, BF16), EXACT], ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_models_sizes(fast_backend, layer, precision):
    side = 149 if fast_backend.name == "cuda" else 21
    hidden = 512 if layer in TRANSITIONS else 128
    options = {"heads": 4, "biases": False, "mask": "padded", "residual": True}
    check(fast_backend, draw(layer, side, 128, hidden, precision, **options))


@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_tf32_only_when_torch_allows(cuda, layer):
    case = draw(layer, 48, 64, 64)
    exact = check(cuda, case)
    with matmul_precision("high"):
        rounded = check(cuda, case, tf32=True)
    assert torch.equal(rounded["out"], exact["out"]) == (torch.cuda.get_device_capability() < (8,))


@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_a_float32_x_keeps_its_precision_through_the_residual(one_family, layer):
    case = draw(layer, precision=MIXED, offset=1000).to(one_family.device)
    update, total = predict(case), predict(case, residual=True)
    assert (update.dtype, total.dtype) == (BF16, F32)
    # bfloat16 would round x to a multiple of 4.
    torch.testing.assert_close(total - case.x, update.float(), rtol=2**-7, atol=1e-3)


@pytest.mark.parametrize("mask", [None, "padded"])
@pytest.mark.parametrize("large", ["p_in_bias", "p_in_weight"])
@pytest.mark.parametrize("layer", MULTIPLYING)
def test_a_sum_over_the_tokens_may_exceed_float16(one_family, layer, large, mask):
    case = draw(layer, 16, 16, 16, Precision(F16, F32), mask=mask)
    case = case.with_weights(**{large: case.weights[large] * 2000})
    assert not run(case, plain)["out"].isfinite().all()
    got, truth = run(case.to(one_family.device)), run(in_float64(case), plain)
    for name, result in got.items():
        assert (result.cpu() - truth[name]).norm() < 2**-8 * truth[name].norm(), name


@pytest.mark.parametrize("layer", LAYERS)
def test_norms_with_no_parameters(one_family, layer):
    case = draw(layer)
    absent = {name: None for name in case.weights if name.startswith("norm")}
    case = case.but(weights={n: w for n, w in case.weights.items() if n not in absent})
    check(one_family, case, lambda case, x, weights: ours(case, x, weights | absent))


def test_an_eps_of_zero_leaves_the_padding_finite(one_family):
    check(one_family, draw("outgoing", mask=None).but(eps=0))


@pytest.mark.parametrize("layer", TRANSITIONS)
def test_a_transition_in_several_chunks(one_family, monkeypatch, layer):
    monkeypatch.setattr(transition, "CHUNK_ELEMENTS", 4096)
    check(one_family, draw(layer, 19, precision=MIXED, residual=True, dropout="tokens"))


@pytest.mark.parametrize("dtype", [F16, BF16, F64], ids=label)
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_weights_of_another_dtype_than_a_float32_x(one_family, layer, dtype):
    check(one_family, draw(layer, precision=Precision(F32, dtype)))

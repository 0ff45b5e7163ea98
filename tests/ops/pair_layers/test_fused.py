"""The fused kernels, at each width that has them."""

import pytest
import torch

from evoformer._ops.fused.units import CHANNELS as FUSED_CHANNELS
from evoformer._ops.fused.units import TF32_CHANNELS as FUSED_TF32_CHANNELS
from evoformer._ops.layer import call as layer_call
from evoformer._ops.transition import fused as transition
from evoformer._torch import routing
from tests.ops.common import BF16, F16, F32, F64, label, matmul_precision
from tests.ops.pair_layers import cases
from tests.ops.pair_layers.cases import EXACT, LAYERS, MIXED, TRANSITIONS, Precision, predict, run
from tests.ops.pair_layers.reference import assert_right, check, in_float64, plain

HALVES = Precision(BF16, F32), MIXED, Precision(F16, F16), Precision(F32, F32, F16)


def draw(layer, side, channels, precision=MIXED, factor=2, **options):
    hidden = channels * factor if layer in TRANSITIONS else channels
    return cases.draw(layer, side, channels, hidden, precision, **options)


@pytest.mark.parametrize("channels", FUSED_CHANNELS)
@pytest.mark.parametrize("layer", LAYERS)
def test_outputs_and_gradients(fused, layer, channels):
    turn = LAYERS.index(layer) + FUSED_CHANNELS.index(channels)
    dropout = (None, "rows", "tokens")[turn % 3]
    options = {"biases": turn % 2, "residual": turn % 4 < 3, "heads": (8, 4, 2)[turn % 3]}
    check(fused, draw(layer, 11, channels, HALVES[turn % 4], dropout=dropout, **options))


@pytest.mark.parametrize("layer", LAYERS[1:5:2] + TRANSITIONS[:1])
def test_a_block_takes_several_tiles(fused, layer, monkeypatch):
    monkeypatch.setattr(transition, "CHUNK_ELEMENTS", 2**17)
    check(fused, draw(layer, 19, 64, batch=(2,), residual=True))


@pytest.mark.parametrize("channels", FUSED_CHANNELS)
@pytest.mark.parametrize("layer", LAYERS)
def test_every_block_goes_round_its_ring_many_times(cuda, layer, channels):
    check(cuda, draw(layer, 231, channels, factor=4, heads=4, residual=True, offset=300))


@pytest.mark.parametrize("precision", HALVES, ids=str)
@pytest.mark.parametrize("channels", FUSED_CHANNELS)
def test_a_token_of_equal_channels_is_normalised_to_zero(fused, channels, precision):
    case = draw("swiglu", 3, channels, precision, residual=False).to(fused.device)
    levels = torch.tensor([0, 0.1, -3.3, 1e3 / 7, -1234.567, 6e4, 1e-3, 77.7, 9999.9])
    x = levels.view(3, 3, 1).to(case.x).expand_as(case.x).contiguous()
    updates = predict(case.but(x=x)).view(9, channels)
    assert torch.equal(updates, updates[:1].expand_as(updates))


@pytest.mark.parametrize("dtype", [F16, BF16, F64], ids=label)
@pytest.mark.parametrize("layer", LAYERS[1:5:2] + TRANSITIONS[:1])
def test_every_other_weight_has_another_dtype(fused, layer, dtype):
    case = draw(layer, 5, 64, Precision(BF16, F32))
    for names in list(case.weights)[::2], list(case.weights)[1::2]:
        check(fused, case.with_weights(**{name: case.weights[name].to(dtype) for name in names}))


def test_the_launcher_refuses_a_dtype_that_it_would_misread(fused, monkeypatch):
    monkeypatch.setattr(layer_call.Call, "readable_weights", lambda call: call.given_weights)
    with pytest.raises(ValueError, match="no kernel for these types"):
        predict(draw("swiglu", 3, 64, Precision(BF16, F64)).to(fused.device))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="needs torch 2.7")
@pytest.mark.parametrize("channels", [96, 128])
@pytest.mark.parametrize("layer", LAYERS[1:5:2] + TRANSITIONS[:1])
def test_training_where_torch_sums_in_float16(cuda, layer, channels, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    case = draw(layer, 19, channels, Precision(F16, F32)).to("cuda")
    got, truth = run(case), run(in_float64(case), plain)
    for name, result in got.items():
        assert (result - truth[name]).norm() < 2**-7 * truth[name].norm(), name


@pytest.mark.parametrize("channels", [64, 128])
@pytest.mark.parametrize("layer", LAYERS[1:5:2] + TRANSITIONS[:1])
def test_frozen_weights(fused, layer, channels):
    case = draw(layer, 5, channels).to(fused.device)
    assert_right(
        run(case.but(weights={}), lambda _, x, __: cases.ours(case, x, case.weights)), case
    )


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs torch 2.4")
@pytest.mark.parametrize("layer", LAYERS[1:5:2])
def test_a_traced_backward_pass_projects_again(fused, layer, monkeypatch):
    monkeypatch.setattr(routing, "choose", lambda *_: routing.TRACED)
    check(fused, draw(layer, 5, 64))


def check_prediction(backend, case, **options):
    case = case.to(backend.device)
    with matmul_precision("high"):
        out = predict(case.but(x=case.x.clone()), **options)
        assert_right({"out": out}, case, tf32=case.precision == EXACT)


@pytest.mark.parametrize("precision", [MIXED, EXACT], ids=str)
@pytest.mark.parametrize("layer", LAYERS[:5])
def test_a_lean_pass(fused, layer, precision, monkeypatch):
    monkeypatch.setattr(layer_call, "SMALLEST_LEAN_IN_PLACE", 0)
    case = draw(layer, 19, 64, precision, batch=(2,), residual=True, dropout="rows")
    check_prediction(fused, case, inplace=True)


@pytest.mark.parametrize("channels", FUSED_TF32_CHANNELS)
@pytest.mark.parametrize("layer", LAYERS)
def test_a_prediction_in_tf32(fused, layer, channels):
    turn = LAYERS.index(layer) + FUSED_TF32_CHANNELS.index(channels)
    options = {"biases": turn % 2, "residual": turn % 4 < 3, "heads": (8, 4, 2)[turn % 3]}
    dropout = (None, "rows", "tokens")[turn % 3]
    check_prediction(fused, draw(layer, 11, channels, EXACT, dropout=dropout, **options))


@pytest.mark.parametrize("channels", FUSED_TF32_CHANNELS)
@pytest.mark.parametrize("layer", LAYERS)
def test_many_tiles_in_tf32(cuda, layer, channels):
    case = draw(layer, 231, channels, EXACT, factor=4, heads=4, residual=True, offset=300)
    check_prediction(cuda, case)


@pytest.mark.parametrize("gain", [2.0**-30, 2.0**30])
@pytest.mark.parametrize(
    ("layer", "name"), [("outgoing", "p_out"), ("ending", "v"), ("swiglu", "up")]
)
def test_tf32_has_the_range_of_float32(fused, layer, name, gain):
    case = draw(layer, 5, 64, EXACT, biases=False)
    name += "_weight"
    check_prediction(fused, case.with_weights(**{name: case.weights[name] * gain}))


@pytest.mark.parametrize("layer", LAYERS[1:5:2] + TRANSITIONS[:1])
def test_float32_is_exact_again_after_a_prediction_in_tf32(one_family, layer):
    case = draw(layer, 5, 64, EXACT).to(one_family.device)
    check_prediction(one_family, case)
    assert_right({"out": predict(case)}, case)
    with matmul_precision("high"):
        check(one_family, case, tf32=True)


@pytest.mark.parametrize("precision", HALVES[::2], ids=str)
@pytest.mark.parametrize("level", [-4, -8, -11])
def test_gates_that_are_nearly_closed_keep_their_precision(fused, level, precision):
    case = draw("outgoing", 9, 64, precision)
    weights = {"g_out_bias": case.weights["g_out_bias"] + level}
    weights |= {name: case.weights[name] * 256 for name in ("p_out_weight", "p_out_bias")}
    check_prediction(fused, case.with_weights(**weights))

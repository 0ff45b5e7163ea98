"""Bad input is refused with the argument's name, what it is and what it should be."""

import re

import pytest
import torch

import evoformer
from tests.ops.pair_layers.cases import LAYERS, ONE_OF_EACH, draw, predict


@pytest.mark.parametrize("layer", LAYERS)
def test_each_weight_of_a_wrong_shape_is_named(layer):
    case = draw(layer)
    for name, weight in case.weights.items():
        # On the axis that gives no other weight its size.
        axis = 0 if name in ("p_out_weight", "out_weight", "down_weight") else -1
        wrong = weight.narrow(axis, 0, 8)
        words = f"{name} has shape {list(wrong.shape)}, but must be "
        with pytest.raises(
            ValueError, match=re.escape(words) + ".*" + re.escape(str([*weight.shape]))
        ):
            predict(case.with_weights(**{name: wrong}))


@pytest.mark.parametrize(
    ("layer", "changes", "error", "words"),
    [
        ("outgoing", {"x": torch.zeros(3, 4, 24)}, ValueError, r"x has shape \[3, 4, 24\]. Pass a"),
        ("starting", {"x": torch.zeros(7, 24)}, ValueError, "Pass a pair tensor"),
        ("relu", {"x": torch.zeros(())}, ValueError, r"x has shape \[\]"),
        ("relu", {"x": torch.zeros(2, 24).long()}, TypeError, "x is torch.int64"),
        ("outgoing", {"mask": torch.ones(7)}, ValueError, "From a mask of tokens"),
        ("ending", {"mask": torch.ones(7, 6)}, ValueError, r"mask has shape \[7, 6\].*\[7, 7\]"),
        ("ending", {"mask": torch.ones(2, 7, 7)}, ValueError, "does not broadcast"),
        ("ending", {"mask": [[1]]}, TypeError, "mask is a list"),
        ("ending", {"mask": torch.ones(7, 7, device="meta")}, ValueError, "mask is on meta"),
        ("relu", {"update_mask": torch.ones(7, 7)}, ValueError, r"update_mask has shape \[7, 7\]"),
        ("relu", {"update_mask": 0.25}, TypeError, "update_mask is a float"),
        ("relu", {"eps": -1.0}, ValueError, "eps is -1.0"),
        ("relu", {"eps": float("nan")}, ValueError, "eps is nan"),
        ("relu", {"eps": "1e-5"}, TypeError, "eps is a str"),
    ],
)
def test_bad_inputs(layer, changes, error, words):
    with pytest.raises(error, match=words):
        predict(draw(layer).but(**changes))


@pytest.mark.parametrize(
    ("layer", "changes", "error", "words"),
    [
        ("outgoing", {"g_out_weight": None}, ValueError, "g_out_weight is None"),
        ("outgoing", {"p_out_weight": torch.zeros(24)}, ValueError, r"must be \[C, hidden\]"),
        ("outgoing", {"precision": "tf32"}, ValueError, "Pass None"),
        ("starting", {"bias_weight": torch.zeros(3, 24)}, ValueError, "every head the same width"),
        ("starting", {"bias_weight": torch.zeros(0, 24)}, ValueError, "not empty"),
        ("starting", {"q_weight": torch.nn.Linear(24, 32)}, TypeError, "q_weight is a Linear"),
        ("swiglu", {"gate_weight": None}, ValueError, "gate_bias was given without gate_weight"),
        ("relu", {"up_weight": torch.zeros(32, 24).char()}, TypeError, "up_weight is torch.int8"),
        ("relu", {"up_bias": torch.zeros(32, device="meta")}, ValueError, "up_bias is on meta"),
    ],
)
def test_bad_weights(layer, changes, error, words):
    with pytest.raises(error, match=words):
        predict(draw(layer).with_weights(**changes))


def test_a_misspelt_direction_or_a_mask_in_its_place():
    multiplying, attending = draw("outgoing"), draw("starting")
    for given, shown in ("out", "'out'"), (multiplying.mask, "a Tensor"):
        with pytest.raises(ValueError, match=f"direction is {shown}. Pass 'outgoing' or"):
            evoformer.triangle_multiplicative_update(multiplying.x, given, **multiplying.weights)
        with pytest.raises(ValueError, match=f"node is {shown}. Pass 'starting' or"):
            evoformer.triangle_self_attention(attending.x, given, **attending.weights)


@pytest.mark.parametrize(("channels", "hidden"), [(12, 16), (520, 16), (16, 12)])
@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_widths_past_the_limits_are_refused_on_the_cpu_too(layer, channels, hidden):
    with pytest.raises(ValueError, match=r"is (12|520), but must be a multiple of 8"):
        predict(draw(layer, 2, channels, hidden))


def test_heads_past_the_limit():
    with pytest.raises(ValueError, match="heads are 136 wide, and the limit is 128"):
        predict(draw("starting", 2, 8, 136, heads=1))


def test_float64_on_a_gpu(cuda):
    case = draw("relu").to("cuda")
    with pytest.raises(TypeError, match="only the CPU path takes"):
        predict(case.but(x=case.x.double()))

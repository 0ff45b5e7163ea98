"""The layers in a fresh interpreter."""

import pytest
import torch

from tests.ops import sanitize
from tests.ops.common import fresh_python
from tests.ops.pair_layers.cases import MIXED, ONE_OF_EACH, draw, predict, run
from tests.ops.pair_layers.reference import assert_prediction_matches, assert_right


@pytest.mark.parametrize("layer", ONE_OF_EACH)
def test_each_layer_trains_and_predicts_in_eager_mode(layer):
    """Here, since ci/torches runs this file on every torch."""
    case = draw(layer, precision=MIXED, residual=True)
    got = run(case)
    assert_right(got, case)
    assert_prediction_matches(predict(case.but(x=case.x.clone()), inplace=True), got["out"], case)


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs torch 2.4")
def test_a_layer_may_first_be_named_inside_a_compiled_function():
    program = """
import torch, evoformer
def layer(x, w):
    return evoformer.transition(x, norm_weight=None, up_weight=w, down_weight=w, residual=True)
compiled = torch.compile(layer, backend="eager", fullgraph=True)
print(compiled(torch.ones(3, 8), torch.eye(8)).sum().item())
"""
    assert fresh_python(program) == ["24.0"]


def test_the_sanitizer_script_runs(capsys):
    sanitize.main(["--ops", "pair_layers", "--precisions", "f32", "--device", "cpu"])
    assert capsys.readouterr().out == "6 calls finished\n"

"""Every torch gives a prediction's own result. One that is too old to replay it says so."""

import torch

import evoformer.compat
from evoformer import _usage
from evoformer._torch.routing import HAS_CUSTOM_OPS
from evoformer.compat.replay import VARIABLE, prediction
from tests.compat.replayed_model import WIDTH, Model


def test_a_prediction_is_the_same(monkeypatch, capsys):
    monkeypatch.setattr(prediction, "DEVICES", {"cpu"})
    monkeypatch.setattr(evoformer.compat, "_said", set())
    monkeypatch.setattr(_usage, "replayed", type(_usage.replayed)(int))
    model, templates, results = Model().eval(), torch.ones(2, 5, 5, WIDTH), []
    for switch in "01":
        monkeypatch.setenv(VARIABLE, switch)
        torch.manual_seed(0)
        with torch.inference_mode():
            results.append(model(templates))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert bool(_usage.replayed) == HAS_CUSTOM_OPS
    assert ("needs torch 2.4" in capsys.readouterr().err) != HAS_CUSTOM_OPS

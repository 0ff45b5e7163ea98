"""Whole predictions of the real models are the same with replay and without."""

from unittest import mock

import pytest
import torch

import evoformer
from benchmarks.predictions.predictor import seed_everything
from evoformer import _usage
from evoformer.compat.models import alignment, functions, samplers
from evoformer.compat.replay import VARIABLE, prediction
from tests.clients.whole_models import MODELS

STEPS = 12


class Trial:
    def __init__(self, name, device, monkeypatch, capsys):
        self.predictor, self._patch, self._capsys = MODELS[name](device, True), monkeypatch, capsys
        self.tokens = 90 if device == "cuda" else 9
        evoformer.accelerate(self.predictor.model)

    def predict(self, is_replayed, seed, extra_tokens, samples=2, templates=1, **options):
        self._patch.setenv(VARIABLE, str(int(is_replayed)))
        features = self.predictor.features(self.tokens + extra_tokens, seed, templates, msa_rows=8)
        seed_everything(seed)
        result = self.predictor.predict(features, 2, STEPS, samples, **options)
        return result, torch.rand(4, device=result["coordinates"].device)

    def expect_the_same(self, *case, **options):
        """To the model's own noise, of which most have none. Gives what was replayed."""
        _usage.replayed.clear()
        expected, next_draw = self.predict(False, *case, **options)
        assert not _usage.replayed
        found, draw = self.predict(True, *case, **options)
        assert "replay" not in self._capsys.readouterr().err
        assert torch.equal(draw, next_draw)
        if not all(torch.equal(found[name], expected[name]) for name in expected):
            again, _ = self.predict(False, *case, **options)
            for name, truth in expected.items():
                noise = (again[name] - truth).float().norm()
                assert (found[name] - truth).float().norm() <= 4 * noise, name
        return dict(_usage.replayed)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def trial(request, monkeypatch, capsys):
    monkeypatch.setattr(prediction, "DEVICES", {request.param})
    monkeypatch.setattr(evoformer.compat, "_said", set())
    return lambda name: Trial(name, request.param, monkeypatch, capsys)


@pytest.mark.parametrize("name", MODELS)
def test_predictions_in_a_row(trial, name):
    """Another input of the same shape, other weights, and then another size."""
    trial = trial(name)
    model = trial.predictor.model
    checkpoint = {key: value.clone() for key, value in model.state_dict().items()}
    replayed = [trial.expect_the_same(1, 0)]
    for weight in model.parameters():
        weight.data.mul_(0.9)
    replayed.append(trial.expect_the_same(2, 0, templates=0))
    model.load_state_dict(checkpoint)
    replayed.append(trial.expect_the_same(3, 5, samples=1))
    for counts in replayed:
        assert counts["steps"] >= STEPS - 4 and counts["blocks"] >= 6


@pytest.mark.parametrize(("name", "samples"), [("boltz2", 3), ("boltz1", 2)])
def test_steering_and_batches_of_samples(trial, name, samples, request):
    """Nine particles go in batches of five and four. Boltz-1's own cache needs even ones."""
    # The potentials sum with atomics, and now and then two runs agree far better than most.
    torch.use_deterministic_algorithms(True, warn_only=True)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    options = {"use_potentials": True, "max_parallel_samples": 4, "num_gd_steps": 2}
    replayed = trial(name).expect_the_same(1, 0, samples=samples, **options)
    assert replayed["steps"] >= 2 * (STEPS - 3)


@pytest.mark.parametrize("name", ["boltz2", "boltz1", "boltzgen"])
def test_our_alignment_gives_the_same_structure(trial, name, monkeypatch):
    trial = trial(name)
    trial.predictor.matmul_precision = "highest"  # or the model's alignment would round to TF32
    with mock.patch.object(alignment, "aligned", side_effect=alignment.aligned) as aligned:
        found = trial.predict(False, 1, 0)[0]["coordinates"]
        monkeypatch.setattr(functions, "is_known", lambda _: False)
        expected = trial.predict(False, 1, 0)[0]["coordinates"]
    assert aligned.call_count == STEPS
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("name", ["boltz2", "boltz2_affinity", "protenix", "openfold3"])
def test_our_sampler_gives_the_same_structure_and_leaves_the_same_stream(trial, name, monkeypatch):
    trial = trial(name)
    # All in float32, so that the two differ only by its rounding.
    trial.predictor.matmul_precision, trial.predictor.uses_autocast = "highest", False
    take = samplers.Steps.take
    with mock.patch.object(samplers.Steps, "take", side_effect=take, autospec=True) as ours:
        found, draw = trial.predict(True, 1, 0, samples=3)
        monkeypatch.setattr(functions, "is_known", lambda _: False)
        expected, next_draw = trial.predict(False, 1, 0, samples=3)
    assert ours.call_count == 1 and torch.equal(draw, next_draw)
    found, expected = found["coordinates"], expected["coordinates"]
    assert (found - expected).norm() < 1e-4 * expected.norm()


def test_nans_still_stop_boltz(trial):
    trial = trial("boltz2")
    trial.predictor.model.structure_module.score_model.a_norm.weight.data[0] = torch.nan
    with pytest.raises(torch.linalg.LinAlgError):
        trial.predict(True, 1, 0)


@pytest.mark.parametrize("name", ["protenix", "openfold3"])
def test_empty_templates_are_computed_once(trial, name, monkeypatch):
    trial = trial(name)
    monkeypatch.setattr(prediction, "_MOST_PAIRS", 0)
    counts = []
    for templates in 4, 4, 1:  # the first may tune its chunks
        before = _usage.calls["triangle_multiplicative_update"]
        trial.predict(True, 1, 0, templates=templates)
        counts.append(_usage.calls["triangle_multiplicative_update"] - before)
    # Two templates fewer, in two passes of two blocks, which each multiply twice.
    assert counts[1] - counts[2] == 16

"""Under `layers`, a model is built with the weights that it would have had, and only sooner."""

import importlib
import importlib.util
import pickle
import random
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from evoformer.compat.models import initialiser, known, reach, truncated_normal
from tests.clients import add_version, specimens
from tests.clients.test_programs import run  # noqa: F401

stats = pytest.importorskip("scipy.stats")

BOLTZ = "boltz.model.layers.initialize"
HOMES = {
    "boltz": [BOLTZ],
    "boltzgen": [
        "boltzgen.model.layers.initialize",
        "boltzgen.model.layers.triangular_attention.primitives",
    ],
    "protenix": ["protenix.model.triangular.layers"],
    "openfold3": ["openfold3.core.model.primitives.initialization"],
}


@pytest.fixture
def replace(monkeypatch):
    """Takes a module, and gives its initialiser before and after."""

    def replace(module):
        own = module.trunc_normal_init_
        for name, holder in list(sys.modules.items()):
            if name.partition(".")[0] in HOMES and vars(holder).get(initialiser.NAME) is own:
                monkeypatch.setattr(holder, initialiser.NAME, lambda *a, **k: ours(*a, **k))
        monkeypatch.setattr(module, initialiser.NAME, own)
        initialiser.replace_in(module)
        ours = module.trunc_normal_init_
        return own, ours

    return replace


@pytest.fixture
def slow_samples(monkeypatch):
    """How many samples SciPy has computed itself, once it has passed our trial."""
    truncated_normal.stand_in_for(stats.truncnorm).rvs(-2, 2, 0, 1.0, 1)
    invert, counts = type(stats.truncnorm)._ppf, []

    def counted(self, quantiles, *bounds):
        counts.append(np.size(quantiles))
        return invert(self, quantiles, *bounds)

    monkeypatch.setattr(type(stats.truncnorm), "_ppf", counted)
    return counts


def outcome(build):
    """The bytes of the tensors that it gives, and every generator's state."""
    for seed in torch.manual_seed, np.random.seed, random.seed:
        seed(7)
    np.random.normal()  # which leaves a second one waiting in the state
    tensors = [tensor.detach().flatten().view(torch.uint8).numpy().tobytes() for tensor in build()]
    generators = torch.get_rng_state().tolist(), np.random.get_state(), random.getstate()
    return tensors, pickle.dumps(generators)


def filled(initialise, shape=(128, 512), dtype=torch.float32, **options):
    def build():
        initialise(weights := torch.nn.Parameter(torch.zeros(shape, dtype=dtype)), **options)
        return [weights]

    return outcome(build)


@pytest.mark.parametrize("model", HOMES)
def test_a_model_is_built_with_the_same_weights_and_generators(model, replace, slow_samples):
    def build():
        return [p for layer in specimens.of(model) for p in layer.parameters()]

    build()  # its imports may draw
    slow_samples.clear()
    expected, drawn = outcome(build), sum(slow_samples)
    for home in HOMES[model]:
        replace(importlib.import_module(home))
    slow_samples.clear()
    assert outcome(build) == expected
    assert sum(slow_samples) < drawn / 100


@pytest.mark.prediction
def test_a_program_gets_it_by_importing_the_model(run):  # noqa: F811
    """Protenix's Linear takes the function by name, from another module."""
    program = """
    from unittest import mock
    from protenix.model.modules.primitives import Linear
    from scipy.stats import truncnorm

    Linear(4, 4, initializer="relu")
    with mock.patch.object(type(truncnorm), "_rvs", side_effect=AssertionError("SciPy drew")):
        assert 0.08 < Linear(256, 256, initializer="relu").weight.std() < 0.1
    """
    run(program)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((3072, 768), {}),
        ((384, 833), {"scale": 2.0, "fan": "fan_avg"}),
        ((1, 1), {"fan": "fan_out"}),
        ((0, 8), {}),
        *(((16, 64), {"scale": scale}) for scale in (0, 1e-80, 1e-20, 1e20, 1e80)),
        *(((64, 64), {"dtype": d}) for d in (torch.float64, torch.bfloat16, torch.float16)),
    ],
)
def test_any_weight_gets_the_same_bits(replace, shape, options):
    own, ours = replace(importlib.import_module(BOLTZ))
    assert ours is not own
    assert filled(ours, shape, **options) == filled(own, shape, **options)


def test_samples_halfway_between_two_floats_round_as_scipys(monkeypatch):
    """Chance gives one in millions, so these are made."""
    scale, floats = 0.1, np.linspace(-0.199, 0.199, 40_000, dtype=np.float32)
    halfway = floats.astype(np.float64) + np.spacing(floats) / 2
    quantiles = stats.truncnorm.cdf(halfway / scale, -2, 2)

    class Loaded(np.random.RandomState):
        used = 0

        def uniform(self, size):
            self.used += np.prod(size)
            return quantiles[self.used - np.prod(size) : self.used]

    def draw(source):
        monkeypatch.setattr(stats.truncnorm, "random_state", Loaded())
        return source.rvs(a=-2, b=2, loc=0, scale=scale, size=len(quantiles)).astype(np.float32)

    ours, expected = truncated_normal.stand_in_for(stats.truncnorm), draw(stats.truncnorm)
    assert np.array_equal(draw(ours), expected)
    monkeypatch.setattr(truncated_normal, "MARGIN", 0.0)
    assert not np.array_equal(draw(ours), expected), "no sample needed the margin"


@pytest.mark.parametrize(
    "draw",
    [
        lambda self, *bounds, size, random_state: random_state.normal(size=size).clip(*bounds),
        lambda self, *bounds, size, random_state: self._ppf(
            random_state.uniform(size=2 * np.prod(size))[: np.prod(size)], *bounds
        ),
    ],
    ids=["other values", "more draws"],
)
def test_a_scipy_that_draws_in_another_way_makes_the_draws(replace, monkeypatch, draw):
    own, ours = replace(module := importlib.import_module(BOLTZ))
    monkeypatch.setattr(type(stats.truncnorm), "_rvs", draw)
    monkeypatch.setattr(module, "truncnorm", type(stats.truncnorm)(name="truncnorm", momtype=1))
    assert filled(ours) == filled(own)


@pytest.mark.parametrize(
    ("target", "patch"),
    [
        ("scipy.stats.truncnorm.rvs", lambda size, **_: np.ones(size)),
        ("scipy.stats.truncnorm.std", lambda **_: 3.0),
        (f"{BOLTZ}.truncnorm", mock.Mock(std=lambda **_: 1, rvs=lambda size, **_: np.ones(size))),
        ("numpy.reshape", lambda samples, shape: samples.reshape(shape) / 3),
    ],
)
def test_a_later_patch_has_its_effect(replace, target, patch):
    own, ours = replace(importlib.import_module(BOLTZ))
    before = filled(ours)
    with mock.patch(target, patch):
        assert before != filled(ours) == filled(own)


def test_a_fork_keeps_its_initialiser_and_cannot_be_listed(tmp_path, replace):
    """It computes with the samples, so they must stay in float64."""
    text = Path(importlib.import_module(BOLTZ).__file__).read_text()
    (path := tmp_path / "fork.py").write_text(
        text.replace("(samples, shape)", "(samples / 3, shape)")
    )
    spec = importlib.util.spec_from_file_location(BOLTZ, path)
    spec.loader.exec_module(fork := importlib.util.module_from_spec(spec))
    own, ours = replace(fork)
    assert ours is own
    (fault,) = add_version.add_functions([own], "boltz 9", known.load(known.PATH))
    assert "other weights" in fault


def test_code_that_reaches_the_initialiser_keeps_its_digest(replace):
    module = importlib.import_module(BOLTZ)
    before = reach.read(object, module.lecun_normal_init_, ("boltz.",)).digest
    replace(module)
    assert reach.read(object, module.lecun_normal_init_, ("boltz.",)).digest == before

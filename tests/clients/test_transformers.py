"""The models' diffusion transformers, and their loops, in calls that a whole prediction lacks."""

import copy
import importlib
import inspect
import itertools
from unittest import mock

import pytest
import torch

import evoformer
from benchmarks.client_layer import randomise
from evoformer import _usage
from evoformer.compat.models import diffusion, install, samplers
from tests.clients import loops, specimens
from tests.clients.trial import Hard


def transformers_of(package, names=None):
    """Each with its twin, which keeps the model's code, and a call."""
    names = names or ["DiffusionModule" if "boltz" in package else "DiffusionTransformer"]
    models = specimens.of(package)
    listed = (model if isinstance(model, torch.nn.ModuleList) else [model] for model in models)
    for layer in itertools.chain.from_iterable(listed):
        guard = type(layer).__name__ in names and install.guard_of(layer)
        if guard and not any(type(part).__name__ == "FusedLayerNorm" for part in layer.modules()):
            own = randomise(layer.eval())
            evoformer.accelerate(ours := copy.deepcopy(own))
            yield ours, own, guard.replacement.example(own, Hard(70))


def assert_alike(found, expected):
    for one, other in zip(*map(torch.utils._pytree.tree_leaves, (found, expected)), strict=True):
        assert one is other or (one - other).norm() < 1e-4 * other.norm()


@pytest.mark.parametrize("package", ["boltz", "boltzgen", "protenix", "openfold3", "rc-foundry"])
@torch.no_grad()
def test_a_layer_at_a_time_where_the_bias_is_large(package, monkeypatch):
    monkeypatch.setattr(diffusion, "_MOST_BIAS", 1)
    for ours, own, arguments in transformers_of(package):
        before = _usage.calls["diffusion_transformer"]
        assert_alike(ours(**arguments), own(**arguments))
        assert _usage.calls["diffusion_transformer"] - before == (6 if "boltz" in package else 2)


@pytest.mark.parametrize("package", ["boltz", "protenix", "openfold3", "rc-foundry"])
@torch.no_grad()
def test_compiled_as_under_lightning(package):
    importlib.import_module("lightning")  # which wraps torch.compile
    most = 1 if package == "rc-foundry" else None  # it has eight, and each takes seconds
    for ours, own, arguments in itertools.islice(transformers_of(package), most):
        before = _usage.calls["diffusion_transformer"]
        assert_alike(
            torch.compile(ours, backend="eager", fullgraph=True)(**arguments), own(**arguments)
        )
        assert _usage.calls["diffusion_transformer"] > before
    torch.compiler.reset()


@torch.no_grad()
def test_openfold3s_real_atoms_beside_padding():
    *_, (ours, own, arguments) = transformers_of("openfold3")
    is_real = torch.arange(70) < torch.tensor([67, 20])[:, None, None]
    found, expected = (layer(**arguments | {"mask": is_real.float()}) for layer in (ours, own))
    assert found.isfinite().all()
    assert_alike(found * is_real[..., None], expected * is_real[..., None])


@pytest.mark.parametrize("name", loops.CALLS)
def test_a_loop_that_differs_is_not_taken_for_known(name):
    for package in "boltz", "protenix", "openfold3":
        specimens.of(package)
    (own,) = (f for f in loops.own_functions() if f.__name__ == name)
    own = inspect.unwrap(own)
    assert not list(loops.faults(own))
    advanced = samplers._advanced
    with mock.patch.object(samplers, "_advanced", lambda *given: 1.001 * advanced(*given)):
        assert list(loops.faults(own))


STEERING = {"fk_steering": False, "physical_guidance_update": False}
NO_CONTACT = {"contact_pair_index": torch.zeros(1, 2, 0)}


@pytest.mark.parametrize(
    ("steering", "feats", "is_steered"),
    [
        ({}, {}, False),
        ({}, {"template_force": torch.tensor([[False, False]])}, False),
        ({}, {"template_force": torch.tensor([[False, True]])}, True),
        ({}, {"contact_pair_index": torch.zeros(1, 2, 1)}, True),
        ({"contact_guidance_update": False}, {"contact_pair_index": torch.zeros(1, 2, 1)}, False),
        ({"fk_steering": True}, {}, True),
        ({"physical_guidance_update": True}, {}, True),
    ],
)
def test_any_steering_that_has_an_effect_keeps_boltzs_loop(steering, feats, is_steered):
    steering = STEERING | {"contact_guidance_update": True} | steering
    assert samplers._is_steered(steering, NO_CONTACT | feats) == is_steered

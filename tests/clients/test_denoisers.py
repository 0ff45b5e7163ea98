"""With our transformers, each whole denoiser is as near to float64 as the model's own."""

import collections
import copy
from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode

import evoformer
from benchmarks.predictions.predictor import seed_everything
from evoformer import _usage
from evoformer.compat.models import atoms, fast
from evoformer.compat.replay.tape import leaves, replaced
from tests.clients.whole_models import MODELS

DENOISERS = {
    "boltz2": "structure_module.score_model",
    "boltz1": "structure_module.score_model",
    "boltzgen": "structure_module.score_model",
    "protenix": "diffusion_module",
    "openfold3": "diffusion_module",
    "rf3": "diffusion_module",
}


class InFloat64(TorchFunctionMode):
    """The models ask for float32 in many places."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        func = torch.Tensor.double if func is torch.Tensor.float else func
        args, kwargs = replaced(
            (args, kwargs or {}), torch.dtype, lambda d: torch.float64 if d == torch.float32 else d
        )
        args, kwargs = replaced((args, kwargs), torch.Tensor, widened)
        return func(*args, **kwargs)


def widened(tensor):
    return tensor.double() if tensor.dtype == torch.float32 else tensor


def errors_at_each_step(name, device, monkeypatch, tokens, precision="model"):
    """Ours and the model's own, from the highest noise level to the lowest."""
    predictor = MODELS[name](device, device == "cpu")
    own = predictor.model.get_submodule(DENOISERS[name])
    ours, exact, errors = copy.deepcopy(own), copy.deepcopy(own).double(), []
    left = evoformer.accelerate(ours, precision).left
    assert all(name.startswith("single_conditioner.") for name in left), left  # which is too wide
    for layer in exact.modules():
        if hasattr(layer, "force_bfloat16"):  # RF3's
            layer.force_bfloat16 = False
    caches = collections.defaultdict(dict)

    def compare(_, positional, given, expected):
        def named(side):
            """Boltz-1 keeps its conditioning from the first step."""
            return given | ({"model_cache": caches[side]} if "model_cache" in given else {})

        found = ours(*positional, **named("ours"))
        if precision == "fast":
            with torch.autocast(device, torch.bfloat16):
                expected = own.forward(*positional, **named("lowered"))
        torch.set_default_dtype(torch.float64)
        try:
            with InFloat64(), torch.autocast(device, enabled=False):
                truth = exact(*positional, **named("exact"))
        finally:
            torch.set_default_dtype(torch.float32)
        truth, *results = (next(leaves(r, torch.Tensor)) for r in (truth, found, expected))
        errors.append([float((x - truth).norm() / truth.norm()) for x in results])

    own.register_forward_hook(compare, with_kwargs=True)
    monkeypatch.setattr(_usage, "calls", type(_usage.calls)(int))
    seed_everything(0)
    as_on_a_gpu = torch.autocast("cpu", torch.bfloat16, enabled=(name, device) == ("rf3", "cpu"))
    with as_on_a_gpu, mock.patch.object(atoms, "moves", side_effect=atoms.moves) as decoded:
        predictor.predict(predictor.features(tokens, 1, msa_rows=8), 1, 5, 2)
    assert decoded.call_count == (name != "rf3") * len(errors)
    # The atoms have two transformers. A GPU's model has all 24 token layers, which go in sixes.
    calls = 2 + (1 if device == "cpu" else 4)
    assert _usage.calls["diffusion_transformer"] == calls * len(errors) > 0
    return errors


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", DENOISERS)
def test_at_every_noise_level(name, device, monkeypatch):
    errors = errors_at_each_step(name, device, monkeypatch, 12 if device == "cpu" else 131)
    most = 1e-1 if name == "rf3" else 1e-2  # its own precision is bfloat16
    assert all(error <= 2 * own < most for error, own in errors), errors


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", [name for name in DENOISERS if name != "rf3"])
def test_the_fast_mode_is_no_worse_than_autocast(name, device, monkeypatch):
    monkeypatch.setattr(fast, "DEVICES", {device})
    monkeypatch.setattr(_usage, "precision", "model")
    errors = errors_at_each_step(name, device, monkeypatch, 12 if device == "cpu" else 131, "fast")
    assert all(error <= own < 1e-1 for error, own in errors), errors


def test_the_fast_mode_leaves_rf3_as_it_is(monkeypatch):
    """It runs under autocast already. On a GPU, its atomics would make any two runs differ."""
    monkeypatch.setattr(fast, "DEVICES", {"cpu"})
    monkeypatch.setattr(_usage, "precision", "model")
    usual, lowered = (
        [error for error, _ in errors_at_each_step("rf3", "cpu", monkeypatch, 12, precision)]
        for precision in ("model", "fast")
    )
    assert lowered == usual

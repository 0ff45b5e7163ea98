"""What lies around the diffusion transformers, in calls that a small prediction lacks."""

import functools
import weakref
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import evoformer
from evoformer import _usage
from evoformer.compat.models import atoms, install, pairs
from evoformer.compat.models.replacement import Draw
from tests.clients.test_transformers import assert_alike, transformers_of

CONDITIONINGS = "DiffusionConditioning", "PairwiseConditioning"
PACKAGES = "boltz", "boltzgen", "protenix", "openfold3"

pytestmark = pytest.mark.usefixtures("_predicting")


@pytest.fixture
def _predicting():
    with torch.no_grad():
        yield


class Peak(TorchDispatchMode):
    """The most bytes that torch's ops have made, and that are alive at once."""

    def __init__(self):
        super().__init__()
        self.most, self._alive = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for storage in _storages(result) - _storages((args, kwargs)):
            self._alive[storage] = storage.nbytes()
        self.most = max(self.most, sum(self._alive.values()))
        return result


def _storages(tree):
    return {t.untyped_storage() for t in tree_leaves(tree) if isinstance(t, torch.Tensor)}


def results_and_peak(layer, arguments):
    method = getattr(layer, install.guard_of(layer).replacement.method)
    with Peak() as peak:
        results = method(**arguments)
    return [r for r in tree_leaves(results) if isinstance(r, torch.Tensor)], peak.most


@pytest.mark.parametrize("package", PACKAGES)
def test_by_blocks_of_rows_in_less_memory(package, monkeypatch):
    """Three rows at a time, and then the last by itself."""
    monkeypatch.setattr(pairs, "_BLOCK", 2 * 3 * 70)
    found = list(transformers_of(package, CONDITIONINGS))
    assert found
    for ours, own, arguments in found:
        with mock.patch.object(pairs, "by_rows", side_effect=pairs.by_rows) as by_rows:
            results, peak = results_and_peak(ours, arguments)
        expected, own_peak = results_and_peak(own, arguments)
        assert by_rows.called
        assert_alike(results, expected)
        # The atoms set the peak of Boltz's whole conditioning, at this size.
        assert peak < own_peak / 2 or hasattr(own, "atom_encoder")


@pytest.mark.parametrize("change", ["cyclic", "unconditioned"])
def test_what_keeps_openfold3s_own_conditioning(change):
    ours, own, arguments = next(transformers_of("openfold3", CONDITIONINGS))
    arguments["batch"]["cyclic_mask"] = (arguments["batch"]["asym_id"] == 1) & (change == "cyclic")
    arguments["use_conditioning"] = change != "unconditioned"
    assert_alike(ours(**arguments), own(**arguments))


def test_openfold3s_real_atoms_beside_padding():
    """The second complex ends with ten tokens of padding, whose atoms all name token 0."""
    names = "AtomAttentionEncoder", "AtomAttentionDecoder", "DiffusionModule"
    for ours, own, arguments in transformers_of("openfold3", names):
        batch, is_whole = arguments["batch"], "xl_noisy" in arguments
        is_whole or arguments.pop("atom_mask")
        is_padding = batch["atom_to_token_index"][1] >= 60
        batch["atom_mask"][1, is_padding] = batch["atom_to_token_index"][1, is_padding] = 0
        batch["token_mask"][1, :, 60:] = batch["num_atoms_per_token"][1, :, 60:] = 0
        with mock.patch.object(atoms, "_add", side_effect=atoms._add) as add:
            found, expected = ours(**arguments), own(**arguments)
        real = 1 if is_whole else batch["atom_mask"][..., None]
        if isinstance(found, tuple):
            assert_alike(found[0], expected[0])
            found, expected = found[1], expected[1]
        assert add.called and found.isfinite().all()
        assert_alike(found * real, expected * real)


def test_protenixs_atoms_in_any_order_and_a_token_with_none():
    names = "AtomAttentionEncoder", "AtomAttentionDecoder"
    for ours, own, arguments in transformers_of("protenix", names):
        owners = arguments["atom_to_token_idx"]
        arguments["atom_to_token_idx"] = owners.where(owners != 7, 9).flip(0).roll(4)
        with mock.patch.object(atoms, "_add", side_effect=atoms._add) as add:
            assert_alike(ours(**arguments), own(**arguments))
        assert add.called


def boltz1():
    return next(found for found in transformers_of("boltz") if "z_trunk" in found[2])


def test_boltz1_can_go_on_from_our_cache_and_is_left_to_its_own():
    ours, own, arguments = boltz1()
    expected = own(**arguments)
    for first, second, calls in (ours, own, 3), (ours, ours, 6), (own, ours, 0):
        before, cache = _usage.calls["diffusion_transformer"], {}
        first(**arguments, model_cache=cache)
        unread = {"z_trunk": torch.nan * arguments["z_trunk"]}
        assert_alike(second(**arguments | unread, model_cache=cache), expected)
        assert _usage.calls["diffusion_transformer"] - before == calls


def test_boltz1s_atoms_keep_their_numbers_under_autocast():
    ours, _, arguments = boltz1()
    arguments["feats"]["ref_space_uid"] += 1000
    ours(**arguments, model_cache=(exact := {}))
    with torch.autocast("cpu", torch.bfloat16):
        ours(**arguments, model_cache=(lowered := {}))
    found, expected = (cache["atomencoder"]["p"] for cache in (lowered, exact))
    assert (found - expected).norm() < 2e-2 * expected.norm()


def test_boltz1s_layers_may_be_checkpointed_but_not_patched():
    from fairscale.nn.checkpoint import checkpoint_wrapper

    ours, own, _ = boltz1()
    layer = checkpoint_wrapper(ours.token_transformer.layers[0])
    arguments = install.guard_of(own).replacement.example(own, Draw())
    assert not evoformer.accelerate(ours).left
    assert_alike(ours(**arguments), own(**arguments))
    layer.forward = functools.partial(layer.forward.func, lambda _, a, *__, **___: a, layer, False)
    assert "a forward of its own" in evoformer.accelerate(ours).left[""]

"""Each program's layers and blocks beside its own code, on padded inputs with a lopsided mask."""

import functools

import haiku as hk
import jax
import numpy as np
import pytest

from evoformer import _usage
from tests.alphafolds import specimens
from tests.alphafolds.specimens import Trial, errors, own_code

EVERY = [(program, name) for program in specimens.PROGRAMS for name in specimens.of(program)[0]]
BLOCKS = [(program, name) for program, name in EVERY if "block" in name or "diffusion" in name]


@pytest.fixture(autouse=True)
def nothing_is_left_alone():
    _usage.left_alone.clear()
    yield
    assert not _usage.left_alone


@pytest.mark.parametrize(("program", "name"), EVERY)
def test_outputs_and_gradients_in_float32(program, name):
    with jax.default_matmul_precision("float32"):
        assert Trial(program, name).faults() == []


@functools.cache
def their_results(program, name, device):
    """In bfloat16 and in float32. An emulated GPU shares the CPU's, since compiling is slow."""
    with own_code(), jax.default_device(device):
        return [Trial(program, name).results(dtype)[0] for dtype in ("bfloat16", "float32")]


@pytest.mark.parametrize(("program", "name"), BLOCKS)
def test_bfloat16_has_at_most_twice_their_error(one_family, program, name):
    found, _ = Trial(program, name).results("bfloat16")
    theirs, exact = their_results(program, name, jax.config.jax_default_device)
    dtypes = [jax.tree_util.tree_map(lambda a: a.dtype, results) for results in (found, theirs)]
    assert dtypes[0] == dtypes[1]
    ours, limits = errors(found, exact), errors(theirs, exact)
    assert {path: error for path, error in ours.items() if not error <= 2 * limits[path]} == {}


@pytest.mark.parametrize(("program", "name"), EVERY)
def test_every_layer_is_served(program, name):
    trial = Trial(program, name)
    _usage.calls.clear()
    jax.eval_shape(trial.model("bfloat16").apply, trial.weights, trial.key, trial.x)
    assert sum(_usage.calls.values()) == trial.specimen.calls


@pytest.mark.parametrize("program", specimens.PROGRAMS)
def test_a_seed_gives_the_same_parameters(program):
    trial = Trial(program, "starting node of pair")
    found = trial.model().init(trial.key, trial.x)
    with own_code():
        expected = trial.model().init(trial.key, trial.x)
    assert list(hk.data_structures.traverse(found))
    jax.tree_util.tree_map(np.testing.assert_array_equal, found, expected)

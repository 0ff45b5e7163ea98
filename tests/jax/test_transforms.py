"""Each function under JAX's transformations, beside its reference under the same."""

import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tests.jax.common import ONE_OF_EACH, Case, assert_close, normal, with_gradients

pytestmark = pytest.mark.parametrize("name", ONE_OF_EACH)

shard_map = getattr(jax, "shard_map", None) or (
    importlib.import_module("jax.experimental.shard_map").shard_map
)


def _two(array, axis=0):
    other = array[::-1] if array.ndim > 3 or array.dtype != "float32" else 0.5 * array[::-1] + 0.1
    return jnp.stack([array, other], axis)


def test_vmap_over_any_input(one_family, name):
    case = Case(name, side=5)
    given = case.learned | {"mask": case.fixed["mask"]} if case.fixed else case.learned
    choices = [case.lead], [list(case.learned)[-1]], given.keys() & {"mask", case.lead}, ["mask"]
    for names in choices[: 3 + bool(case.fixed)]:
        mapped = {n: _two(given[n], axis=-1) for n in names}
        case.assert_alike(lambda f: jax.vmap(f, in_axes=-1), mapped)


def test_vmap_and_grad_in_either_order(one_family, name):
    case = Case(name, side=5)
    lead = {case.lead: _two(case.learned[case.lead])}
    shared = {n: array for n, array in case.learned.items() if n != case.lead}

    def around(f):
        return with_gradients(lambda both: jax.vmap(lambda own: f(own | both[1]))(both[0]))

    case.assert_alike(around, (lead, shared))
    case.assert_alike(lambda f: jax.vmap(lambda own: with_gradients(f)(own | shared)), lead)
    case.assert_alike(lambda f: jax.vmap(with_gradients(f)), lead)


def test_a_mapped_prediction_is_one_call(name):
    case = Case(name, side=5)
    twice = jax.vmap(jax.vmap(case.ours))
    program = str(jax.make_jaxpr(twice)({case.lead: _two(_two(case.learned[case.lead]))}))
    assert "evoformer[" in program and "scan" not in program


def test_scan_and_remat(one_family, name):
    case = Case(name, side=5)
    start = case.learned[case.lead]
    stacked = {n: _two(array) for n, array in case.learned.items() if n != case.lead}

    def stack(f):
        @jax.checkpoint
        def block(x, weights):
            return x + f(weights | {case.lead: x}), None

        return with_gradients(lambda both: jax.lax.scan(block, *both)[0])

    case.assert_alike(stack, (start, stacked))


@pytest.fixture
def mesh(one_family):
    devices = jax.devices("cuda" if one_family == "cuda" else "cpu")[:2]
    return Mesh(np.array(devices), ["batch"])


def test_shard_map_sums_the_gradients_of_shared_weights(mesh, name):
    case = Case(name, side=5)
    lead = normal(1, 2, *case.learned[case.lead].shape)
    shared = {n: array for n, array in case.learned.items() if n != case.lead}
    split, whole = PartitionSpec("batch"), PartitionSpec()

    def on_each(f, lead, shared):
        return jax.vmap(lambda own: f(shared | {case.lead: own}))(lead)

    ours = shard_map(
        lambda *both: on_each(case.ours, *both), mesh=mesh, in_specs=(split, whole), out_specs=split
    )
    found = jax.jit(with_gradients(lambda both: ours(*both)))((lead, shared))
    expected = with_gradients(lambda both: on_each(case.expected, *both))((lead, shared))
    assert_close(found, expected, case.limit)


def test_sharded_arrays_under_plain_jit(mesh, name):
    case = Case(name, side=6)
    by_column = NamedSharding(mesh, PartitionSpec(None, "batch"))
    case.assert_alike(
        with_gradients, {case.lead: jax.device_put(case.learned[case.lead], by_column)}
    )

"""What each function gives, and what it refuses."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import evoformer.jax as ours
from evoformer.jax import plain
from tests.jax.common import NAMES, ONE_OF_EACH, Case, assert_close, attend, normal, with_gradients

LAYERS = ONE_OF_EACH[1:]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", NAMES[:-1])
def test_outputs_and_gradients(backend, name, dtype):
    case = Case(name, dtype)
    case.assert_alike(with_gradients, case.learned)
    out = case.ours({})  # with no jit, and as a prediction
    assert out.dtype == dtype
    assert_close(out, case.expected({}), case.limit)


@pytest.mark.parametrize("name", NAMES)
def test_at_the_models_width(one_family, name):
    case = Case(name, "float32" if name.endswith("relu") else "bfloat16", side=9, channels=128)
    case.assert_alike(with_gradients, case.learned)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_any_one_input_can_be_the_only_one_that_learns(one_family, name):
    case = Case(name)
    for learner in (case.lead, list(case.learned)[-1]):
        case.assert_alike(with_gradients, {learner: case.learned[learner]})


@pytest.mark.parametrize("name", LAYERS)
def test_residuals_and_update_masks(one_family, name):
    case = Case(name)
    x, kept = case.learned["x"], normal(5, 11, 1, 64) > 0
    original, expected = np.array(x), x + case.expected({}) * kept
    for option in ("residual", "inplace"):
        assert_close(case.ours({}, update_mask=kept, **{option: True}), expected, case.limit)
    assert np.array_equal(x, original)

    donating = jax.jit(
        lambda x: case.ours({"x": x}, update_mask=kept, inplace=True), donate_argnums=0
    )
    assert_close(donating(x + 0), expected, case.limit)
    own_mask = jax.jit(lambda x: case.ours({"x": x}, update_mask=x, inplace=True), donate_argnums=0)
    assert_close(own_mask(x + 0), x + case.expected({}) * x, case.limit)

    found = with_gradients(lambda own: case.ours(own, inplace=True))({"x": x})
    added = with_gradients(lambda own: own["x"] + case.expected(own))({"x": x})
    assert_close(found, added, case.limit)


@pytest.mark.parametrize("shape", [(3, 1, 1, 11), (11,), (11, 11), (3, 2, 11, 11)])
def test_an_added_mask_has_a_gradient(one_family, shape):
    case = Case("attention")
    case.fixed = {"scale": 0.3}
    case.learned["mask"] = normal(4, *shape)
    case.assert_alike(with_gradients, case.learned)
    del case.learned["bias"]
    case.assert_alike(with_gradients, case.learned)


def test_a_query_with_no_key_gives_zeros(one_family):
    case = Case("attention")
    mask = jnp.where(case.fixed["mask"], 0, -jnp.inf)
    out, (gradients,) = with_gradients(lambda own: case.ours(own | {"mask": mask}))(case.learned)
    assert_close(out[:2], case.expected({})[:2], case.limit)
    assert not out[2].any() and not any(gradients[name][2].any() for name in "qkv")
    assert jnp.isfinite(gradients["bias"]).all()


def test_empty_arrays(one_family):
    q = normal(0, 2, 5, 2, 16)
    assert ours.attention(q[:0], q[:0], q[:0]).shape == (0, 5, 2, 16)
    assert not ours.attention(q, q[:, :0], q[:, :0]).any()
    case = Case("transition-swiglu")
    out, (gradients,) = with_gradients(case.ours)(case.learned | {"x": jnp.zeros((0, 64))})
    assert out.shape == (0, 64) and not gradients["up_weight"].any()
    assert case.ours({}).any()


def test_the_cpu_holds_few_logits(monkeypatch):
    case = Case("self_attention-ending")
    x = jax.ShapeDtypeStruct((600, 600, 64), "float32")
    run = jax.jit(lambda x: case.ours({"x": x, "mask": None}))
    with jax.default_device(jax.devices("cpu")[0]):
        memory = run.lower(x).compile().memory_analysis()
        assert memory is None or memory.temp_size_in_bytes < 600**3 * 4  # a quarter of them
        monkeypatch.setattr(plain, "_MOST_LOGITS", 1)
        for name in ("attention", "self_attention-ending"):
            case = Case(name, side=12)
            case.assert_alike(with_gradients, case.learned)


def test_numpy_arrays_are_taken():
    q = np.asarray(normal(0, 2, 5, 2, 16))
    with jax.default_matmul_precision("float32"):
        assert_close(ours.attention(q, q, q), attend(q, q, q), 1e-5)


def _zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("name", "changed", "kind", "words"),
    [
        ("attention", {"k": _zeros(3, 11, 2, 16)}, ValueError, "q, k and v have shapes"),
        ("attention", {"v": _zeros(3, 11, 2, 32, dtype="float16")}, TypeError, "one dtype"),
        ("attention", dict.fromkeys("qkv", _zeros(3, 11, 2, 136)), ValueError, "limit is 128"),
        ("attention", {"bias": _zeros(11, 11, 2)}, ValueError, "does not broadcast"),
        ("attention", {"mask": _zeros(11, 11, dtype=bool)}, ValueError, "jnp.where"),
        ("attention", {"mask": _zeros(11, dtype="int32")}, TypeError, "astype.bool"),
        ("attention", {"scale": _zeros()}, TypeError, "Python number"),
        ("attention", {"q": [1.0]}, TypeError, "q is a list. Pass a JAX array"),
        ("multiplication-outgoing", {"direction": "in"}, ValueError, "'outgoing' or 'incoming'"),
        ("multiplication-outgoing", {"mask": _zeros(11)}, ValueError, "mask of tokens"),
        ("multiplication-outgoing", {"p_in_weight": _zeros(64, 128)}, ValueError, "p_in_weight"),
        ("multiplication-outgoing", {"g_in_weight": None}, ValueError, "makes up no weights"),
        ("self_attention-ending", {"x": _zeros(11, 12, 64)}, ValueError, "Pass a pair tensor"),
        ("self_attention-ending", {"node": "last"}, ValueError, "'starting' or 'ending'"),
        ("transition-relu", {"x": _zeros(4, 64, dtype="int32")}, TypeError, "x is int32"),
        ("transition-relu", {"eps": -1}, ValueError, "eps is -1"),
    ],
)
def test_bad_input_is_refused_as_it_is_traced(name, changed, kind, words):
    case = Case(name)
    with pytest.raises(kind, match=words):
        jax.eval_shape(lambda: case.ours(changed))


def test_no_second_derivative():
    case = Case("transition-swiglu")
    gradient = jax.grad(lambda x: (case.ours({"x": x}) ** 2).sum())
    with pytest.raises(NotImplementedError, match="transition has no second derivative"):
        jax.grad(lambda x: gradient(x).sum())(case.learned["x"])


def test_the_arguments_are_those_for_torch():
    import ast
    from pathlib import Path

    folder = Path(ours.__file__).parents[1] / "_torch" / "functions"
    trees = [ast.parse(path.read_text()) for path in folder.glob("*.py")]
    theirs = {node.name: node.args for tree in trees for node in tree.body if hasattr(node, "args")}
    for name in ours.__all__:
        (own,) = ast.parse(inspect.getsource(getattr(ours, name))).body
        assert ast.unparse(own.args).replace("Array", "Tensor") == ast.unparse(theirs[name])

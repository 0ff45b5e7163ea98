"""Seeded inputs for each function, and a reference that is written apart from the ops."""

import jax
import jax.numpy as jnp
import numpy as np

import evoformer.jax as ours

# As a share of a result's largest element.
LIMITS = {"float32": 5e-5, "bfloat16": 5e-2, "float16": 8e-3}


def normal(seed, *shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


def lopsided_mask(*shape):
    """The last token is padding, so its row is wholly masked."""
    mask = np.random.default_rng(7).random(shape) > 0.25
    mask[..., -1] = False
    if len(shape) > 1:
        mask[..., -1, :] = False
    return jnp.asarray(mask)


def _weights(**shapes):
    drawn = {name: normal(seed, *shape) for seed, (name, shape) in enumerate(shapes.items(), 10)}
    return {
        name: w / w.shape[1] ** 0.5 if w.ndim > 1 else 0.3 * w + name.endswith("weight")
        for name, w in drawn.items()
    }


def _norm(w, name, x):
    y = (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)
    return y * w[f"{name}_weight"] + w[f"{name}_bias"]


def _linear(w, name, x):
    return x @ w[f"{name}_weight"].T + w.get(f"{name}_bias", 0)


def attend(q, k, v, bias=None, mask=None, scale=None):
    logits = jnp.einsum("...qhd,...khd->...hqk", q, k) * (scale or q.shape[-1] ** -0.5)
    logits = logits if bias is None else logits + bias
    if mask is not None:
        logits = jnp.where(mask, logits, -1e9) if mask.dtype == bool else logits + mask
    return jnp.einsum("...hqk,...khd->...qhd", jax.nn.softmax(logits), v)


def _multiply(x, direction, mask, **w):
    y = _norm(w, "norm_in", x)
    edges = _linear(w, "p_in", y) * jax.nn.sigmoid(_linear(w, "g_in", y)) * mask[..., None]
    terms = "ikc,jkc->ijc" if direction == "outgoing" else "kic,kjc->ijc"
    product = _norm(w, "norm_out", jnp.einsum(terms, *jnp.split(edges, 2, -1)))
    return _linear(w, "p_out", product) * jax.nn.sigmoid(_linear(w, "g_out", y))


def _attend_pairs(x, node, mask, **w):
    if node == "ending":
        return _attend_pairs(x.swapaxes(0, 1), "starting", mask.T, **w).swapaxes(0, 1)
    y = _norm(w, "norm", x)
    bias = jnp.moveaxis(_linear(w, "bias", y), -1, 0)
    q, k, v = (_linear(w, name, y).reshape(*x.shape[:2], len(bias), -1) for name in "qkv")
    attended = attend(q, k, v, bias, mask[:, None, None, :] != 0).reshape(*x.shape[:2], -1)
    return _linear(w, "out", attended * jax.nn.sigmoid(_linear(w, "gate", y)))


def _transit(x, **w):
    y = _norm(w, "norm", x)
    up = _linear(w, "up", y)
    hidden = up * jax.nn.silu(_linear(w, "gate", y)) if "gate_weight" in w else jax.nn.relu(up)
    return _linear(w, "down", hidden)


class Case:
    """`learned` has the inputs with gradients, and `fixed` all other arguments."""

    def __init__(self, name, dtype="float32", side=11, channels=64):
        c, kind = channels, name.partition("-")[2]
        square, norm = (c, c), {"norm_weight": (c,), "norm_bias": (c,)}
        mask = lopsided_mask(side, side)
        self.learned = {"x": (2 * normal(0, side, side, c) + 1).astype(dtype)}
        self.fixed, self.limit = {}, LIMITS[dtype]
        if name == "attention":
            self.function, self.reference = ours.attention, attend
            drawn = (normal(seed, 3, side, 2, c // 2, dtype=dtype) for seed in range(3))
            self.learned = dict(zip("qkv", drawn, strict=True), bias=normal(3, 2, side, side))
            self.fixed = {"mask": lopsided_mask(3, side)[:, None, None, :]}
        elif name.startswith("multiplication"):
            self.function, self.reference = ours.triangle_multiplicative_update, _multiply
            self.fixed = {"direction": kind, "mask": mask.astype(dtype)}
            self.learned |= _weights(
                **{
                    f"norm_{end}_{part}": (c,)
                    for end in ("in", "out")
                    for part in ("weight", "bias")
                },
                **{f"{n}_in_weight": (2 * c, c) for n in "pg"},
                **{f"{n}_in_bias": (2 * c,) for n in "pg"},
                **{f"{n}_out_weight": square for n in "pg"},
                **{f"{n}_out_bias": (c,) for n in "pg"},
            )
        elif name.startswith("self_attention"):
            self.function, self.reference = ours.triangle_self_attention, _attend_pairs
            self.fixed = {"node": kind, "mask": mask.astype("int32")}
            matrices = {f"{n}_weight": square for n in ("q", "k", "v", "gate", "out")}
            biases = {"gate_bias": (c,), "out_bias": (c,)}
            self.learned |= _weights(**norm, **matrices, **biases, bias_weight=(4, c))
        else:
            self.function, self.reference = ours.transition, _transit
            more = {"gate_weight": (4 * c, c)} if kind == "swiglu" else {"up_bias": (4 * c,)}
            self.learned |= _weights(**norm, **more, up_weight=(4 * c, c), down_weight=(c, 4 * c))
        self.lead = next(iter(self.learned))

    def ours(self, changed, **options):
        return self.function(**self.learned | self.fixed | changed, **options)

    def expected(self, changed):
        given = self.learned | self.fixed | changed
        return self.reference(
            **{n: a.astype("float32") if n in self.learned else a for n, a in given.items()}
        )

    def assert_alike(self, transform, *arguments):
        """`transform` takes a function of the arguments that change, and gives one to call."""
        found, expected = (jax.jit(transform(f))(*arguments) for f in (self.ours, self.expected))
        assert_close(found, expected, self.limit)


NAMES = (
    "attention",
    *("multiplication-outgoing", "multiplication-incoming"),
    *("self_attention-starting", "self_attention-ending"),
    *("transition-swiglu", "transition-relu"),
)
ONE_OF_EACH = NAMES[0], *NAMES[2::2][:2], "transition-swiglu"


def with_gradients(function):
    def run(changed):
        out, pull_back = jax.vjp(function, changed)
        return out, pull_back(normal(99, *out.shape, dtype="bfloat16").astype(out.dtype))

    return run


def assert_close(found, expected, limit):
    assert jax.tree_util.tree_structure(found) == jax.tree_util.tree_structure(expected)
    leaves = jax.tree_util.tree_leaves_with_path(found)
    for (path, one), other in zip(leaves, jax.tree_util.tree_leaves(expected), strict=True):
        one, other = np.asarray(one, np.float64), np.asarray(other, np.float64)
        assert one.shape == other.shape, path
        assert np.abs(one - other).max() <= limit * np.abs(other).max(), jax.tree_util.keystr(path)

"""The layers and blocks of each program that is on the path, at their real widths."""

import contextlib
import copy
import functools
import importlib
import importlib.util
import inspect
import sys
import types
from collections import namedtuple
from unittest import mock

import haiku as hk
import jax
import numpy as np

from evoformer.compat.haiku.guard import Guard
from tests.jax.common import lopsided_mask, normal

PROGRAMS = [n for n in ("alphafold", "colabdesign", "alphafold3") if importlib.util.find_spec(n)]
TOKENS, ROWS = 10, 6
SHAPES = {
    "pair": (TOKENS, TOKENS, 128),
    "template": (TOKENS, TOKENS, 64),
    "msa": (ROWS, TOKENS, 256),
    "extra": (ROWS, TOKENS, 64),
    "single": (TOKENS, 384),
    "samples": (3, TOKENS, 768),
    "bias": (16, TOKENS, TOKENS),
}

# `run` takes the activations and their masks, by name. `calls` is how many of ours it makes.
Specimen = namedtuple("Specimen", "streams run calls")


def own_code():
    """Inside it, a function that is traced runs none of ours."""
    return mock.patch.object(Guard, "_call", lambda _, owner, own, args, named: own(*args, **named))


def _given(function, **options):
    """Those that this release of a program takes."""
    return {n: value for n, value in options.items() if n in inspect.signature(function).parameters}


def _alphafold2(package):
    config, modules, prng, utils = (
        importlib.import_module(f"{package}.model.{name}")
        for name in ("config", "modules", "prng", "utils")
    )
    model = config.model_config("model_3_multimer_v3").model
    own, shared = model.embeddings_and_evoformer, model.global_config
    block, templates = own.evoformer, own.template.template_pair_stack
    shared.deterministic, shared.subbatch_size = False, 4
    apart = copy.deepcopy(block)
    for direction in ("outgoing", "incoming"):
        apart[f"triangle_multiplication_{direction}"].fuse_projection_weights = False

    def layer(kind, settings, stream, *others):
        def run(x, masks):
            extras = [x[other] for other in others]
            return getattr(modules, kind)(settings, shared)(x[stream], masks[stream], *extras)

        return Specimen((stream, *others), run, 1)

    def iteration(msa, has_dropout):
        def run(x, masks):
            def once(x):
                module = modules.EvoformerIteration(block, shared, is_extra_msa=msa == "extra")
                given = _given(call_block, is_training=has_dropout, use_dropout=has_dropout)
                both = {"msa": masks[msa], "pair": masks["pair"]}
                return module(x, both, safe_key=prng.SafeKey(hk.next_rng_key()), **given)

            return hk.layer_stack(2)(hk.remat(once))({"msa": x[msa], "pair": x["pair"]})

        return Specimen((msa, "pair"), run, 7 + (msa == "msa"))

    call_block = modules.EvoformerIteration.__call__
    found = {
        "block": iteration("msa", has_dropout=False),
        "extra block with dropout": iteration("extra", has_dropout=True),
        "transition": layer("Transition", block.pair_transition, "pair"),
        "MSA transition": layer("Transition", block.msa_transition, "msa"),
        "columns": layer("MSAColumnAttention", block.msa_column_attention, "msa"),
    }
    for msa in ("msa", "extra"):
        settings = block.msa_row_attention_with_pair_bias
        found[f"rows of {msa}"] = layer("MSARowAttentionWithPairBias", settings, msa, "pair")
    for stream, stack in (("pair", block), ("template", templates)):
        for node in ("starting", "ending"):
            settings = stack[f"triangle_attention_{node}_node"]
            found[f"{node} node of {stream}"] = layer("TriangleAttention", settings, stream)
    for kind, stack in (("merged", block), ("apart", apart)):
        for direction in ("outgoing", "incoming"):
            settings = stack[f"triangle_multiplication_{direction}"]
            found[f"{direction}, {kind}"] = layer("TriangleMultiplication", settings, "pair")
    return found, utils.bfloat16_context


def _alphafold3():
    # The network names these two only in annotations. They need RDKit and the chemical dictionary.
    for name in "alphafold3.model.features", "alphafold3.model.atom_layout.atom_layout":
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(BatchDict=object, GatherInfo=object)
    from alphafold3.model import model_config
    from alphafold3.model.components import utils

    folder = "network" if importlib.util.find_spec("alphafold3.model.network") else "diffusion"
    modules, transformer = (
        importlib.import_module(f"alphafold3.model.{folder}.{name}")
        for name in ("modules", "diffusion_transformer")
    )
    shared = model_config.GlobalConfig(flash_attention_implementation="xla")
    block = modules.PairFormerIteration.Config(
        num_layer=1,
        single_attention=transformer.SelfAttentionConfig(),
        single_transition=modules.TransitionBlock.Config(),
    )

    def layer(kind, settings, stream="pair", **options):
        def run(x, masks):
            mask = () if kind == "TransitionBlock" else (masks[stream],)
            return getattr(modules, kind)(settings, shared, name="layer", **options)(
                x[stream], *mask
            )

        return Specimen((stream,), run, 1)

    def iteration(x, masks):
        def once(both):
            module = modules.PairFormerIteration(block, shared, with_single=True, name="block")
            return module(both[0], masks["pair"], both[1], masks["single"])

        return hk.layer_stack(2)(once)((x["pair"], x["single"]))

    def denoise(x, masks):
        def attend(sample):
            given = masks["single"], x["bias"], block.single_attention, shared
            return transformer.self_attention(sample, *given, single_cond=x["single"], name="a")

        return hk.vmap(attend, split_rng=False)(x["samples"])

    found = {
        "block": Specimen(("pair", "single"), iteration, 7),
        "diffusion's attention": Specimen(("samples", "single", "bias"), denoise, 1),
        "transition": layer("TransitionBlock", block.pair_transition),
        "outgoing": layer("TriangleMultiplication", block.triangle_multiplication_outgoing),
        "incoming": layer("TriangleMultiplication", block.triangle_multiplication_incoming),
    }
    for stream in ("pair", "template"):
        for node, is_ending in (("starting", False), ("ending", True)):
            found[f"{node} node of {stream}"] = layer(
                "GridSelfAttention", block.pair_attention, stream, transpose=is_ending
            )
    return found, utils.bfloat16_context


@functools.cache
def of(program):
    """The specimens by name, and the context in which the program computes in bfloat16."""
    if program == "alphafold3":
        return _alphafold3()
    return _alphafold2("colabdesign.af.alphafold" if program == "colabdesign" else program)


def random_weights(shapes):
    """A program's own initial weights are zeros in each layer's last projection."""

    def draw(seed, name, like):
        values = np.random.default_rng(seed).standard_normal(like.shape, np.float32)
        is_vector = name in ("scale", "offset", "bias") or name.endswith("_b")
        spread = 0.2 if is_vector else max(like.shape, default=1) ** -0.5
        return (spread * values + (name == "scale")).astype(like.dtype)

    seeds = iter(range(10**6))
    return {
        scope: {name: draw(next(seeds), name, like) for name, like in own.items()}
        for scope, own in shapes.items()
    }


class Trial:
    """A specimen with seeded weights and inputs. Some tokens are small enough to show eps."""

    def __init__(self, program, name):
        found, self._in_bfloat16 = of(program)
        self.specimen, self.x = found[name], {}
        for seed, stream in enumerate(self.specimen.streams):
            shape = SHAPES[stream]
            sizes = jax.numpy.where(normal(seed + 50, *shape[:-1], 1) > -1, 1, 0.01)
            self.x[stream] = ((normal(seed, *shape) + 0.5) * sizes).astype("bfloat16")
        self.masks = {stream: lopsided_mask(*SHAPES[stream][:-1]) for stream in self.x}
        self.key = jax.random.PRNGKey(1)
        self.weights = random_weights(jax.eval_shape(self.model().init, self.key, self.x))

    def model(self, dtype="float32"):
        """It gives its outputs, and the next key of its random stream."""

        def run(x):
            x, masks = jax.tree_util.tree_map(lambda a: a.astype(dtype), (x, self.masks))
            with self._in_bfloat16() if dtype == "bfloat16" else contextlib.nullcontext():
                return self.specimen.run(x, masks), hk.next_rng_key()

        return hk.transform(run)

    def results(self, dtype="float32"):
        """The outputs and the gradients of inputs and weights; and the next key."""

        def run(weights, x):
            apply = functools.partial(self.model(dtype).apply, rng=self.key)
            out, pull_back, key = jax.vjp(lambda w, x: apply(w, x=x), weights, x, has_aux=True)
            douts = jax.tree_util.tree_map(
                lambda a: normal(9, *a.shape, dtype="bfloat16").astype(a.dtype), out
            )
            return (out, pull_back(douts)), key

        return jax.jit(run)(self.weights, {s: x.astype("float32") for s, x in self.x.items()})

    def faults(self, limit=1e-4):
        """Where ours differs from the program's own code, in float32."""
        found, key = self.results()
        with own_code():
            expected, own_key = self.results()
        faults = [path for path, error in errors(found, expected).items() if not error <= limit]
        return faults + ["the random stream"] * (not np.array_equal(key, own_key))


def errors(found, expected):
    """By array, as a share of its size.

    The gradient of the pair bias's offset cancels to nothing, so its scale's gives it a size.
    """
    found, expected = (
        {
            jax.tree_util.keystr(path): np.asarray(array, np.float64)
            for path, array in jax.tree_util.tree_leaves_with_path(tree)
        }
        for tree in (found, expected)
    )
    sizes = {path: np.linalg.norm(array) for path, array in expected.items()}
    for path in sizes:
        if "feat_2d_norm" in path or "pair_logits_norm" in path:
            sizes[path] = sizes[path.replace("offset", "scale")]
    return {path: np.linalg.norm(found[path] - expected[path]) / sizes[path] for path in expected}

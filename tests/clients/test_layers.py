"""Each model's block with our layers, against the same block on its own PyTorch path."""

import copy
import itertools
import math
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import evoformer
from benchmarks.client_layer import randomise
from evoformer import _usage
from evoformer.compat.models import fused, outer_product
from tests.clients import add_version, specimens, trial
from tests.clients.compare import assert_as_accurate, each_precision, results_of
from tests.clients.loading import load_module
from tests.ops.common import F32, normal

SINGLE, PAIR = 64, 32
BLOCK = {"triangle_multiplicative_update": 2, "triangle_self_attention": 2}


def load(name):
    module, _, attribute = name.rpartition(".")
    return getattr(load_module(module), attribute)


def boltz(masks, package="boltz", **options):
    block = load(f"{package}.model.layers.pairformer.PairformerLayer")(SINGLE, PAIR, 4, **options)
    calls = BLOCK | {"transition": 2} | ({"attention": 1} if package == "boltz" else {})
    return block, ("single", "pair"), {"mask": masks.single, "pair_mask": masks.pair}, calls


def boltz_msa(masks):
    class Layer(load("boltz.model.modules.trunkv2.MSALayer")):
        def forward(self, z, m):
            return super().forward(z, m[:, None], masks.pair, masks.single[:, None])

    return Layer(SINGLE, PAIR, 0.15, 0.25), ("pair", "single"), {}, BLOCK | {"transition": 2}


def boltz_diffusion(masks):
    class Layer(load("boltz.model.modules.transformersv2.DiffusionTransformerLayer")):
        def forward(self, a, z):
            samples = torch.stack([a, -a, a.roll(1, -1)], 1).flatten(0, 1)
            mask = masks.single.repeat_interleave(3, 0)
            return super().forward(samples, samples.flip(-1), z[..., :4], mask, None, 3)

    return Layer(4, SINGLE, SINGLE), ("single", "pair"), {}, {"attention": 1}


def protenix(masks, **options):
    block = load("protenix.model.modules.pairformer.PairformerBlock")
    block = block(4, PAIR, SINGLE, c_hidden_mul=16, no_heads_pair=2, **options)
    calls = BLOCK | {"transition": 2, "attention": 1}
    return block, ("single", "pair"), {"pair_mask": masks.pair}, calls


def openfold3(masks, transition="swiglu", is_fused=False):
    block = load("openfold3.core.model.latent.pairformer.PairFormerBlock")
    block = block(SINGLE, PAIR, 16, 4, 16, 16, 2, transition, 2, 0.25, is_fused, 1e9)
    options = {"single_mask": masks.single, "pair_mask": masks.pair}
    return block, ("single", "pair"), options, BLOCK | {"transition": 2, "attention": 1}


def openfold3_templates(masks):
    class Block(load("openfold3.core.model.latent.template_module.TemplatePairBlock")):
        def forward(self, z, **options):
            return super().forward(z[None], masks.pair[None], **options)

    block = Block(PAIR, 16, 16, 2, "swiglu", 2, 0.25, True, False, False, 1e9)
    return block, ("pair",), {}, {name: 2 * n for name, n in (BLOCK | {"transition": 1}).items()}


def rf3(masks):
    """Its block's module imports the whole data pipeline, so its layers are put in a row."""
    multiply, attend = (
        load(f"rf3.model.layers.attention.Triangle{name}")
        for name in ("Multiplication", "Attention")
    )

    class Block(nn.ModuleList):
        def forward(self, z):
            for layer in self:
                z = z + layer(z)
            return z

    layers = [multiply(PAIR, direction=direction) for direction in ("outgoing", "incoming")]
    layers += [attend(PAIR, 2, 16, start_node=is_start) for is_start in (True, False)]
    layers += [load("rf3.model.layers.layer_utils.Transition")(2, PAIR)]
    for layer in layers:
        layer.use_cuequivariance = False
    return Block(layers), ("pair",), {}, BLOCK | {"transition": 1}


def esmfold(masks):
    widths = {"sequence_head_width": 16, "pairwise_head_width": 16}
    config = SimpleNamespace(
        sequence_state_dim=SINGLE, pairwise_state_dim=PAIR, dropout=0.1, **widths
    )
    block = load("transformers.models.esm.modeling_esmfold.EsmFoldTriangularSelfAttentionBlock")
    return block(config), ("single", "pair"), {"mask": masks.single}, BLOCK | {"transition": 2}


def esmfold2(masks):
    module = "transformers.models.esmfold2.modeling_esmfold2"
    config = SimpleNamespace(pairwise_hidden_size=PAIR, chunk_size=8)

    class Block(nn.ModuleList):
        def forward(self, z):
            z = z + self[0](z, masks.pair)
            return self[2](z + self[1](z, masks.pair))

    layers = [
        load(f"{module}.EsmFold2TriangleMultiplicativeUpdate")(config, o) for o in (True, False)
    ]
    layers += [load(f"{module}.EsmFold2Transition")(PAIR, 64, 8)]
    return Block(layers), ("pair",), {}, {"triangle_multiplicative_update": 2, "transition": 1}


MODELS = {
    "boltz": partial(boltz, v2=True),
    "boltz msa": boltz_msa,
    "boltz diffusion": boltz_diffusion,
    "boltzgen": partial(boltz, package="boltzgen"),
    "protenix": protenix,
    "protenix v2": partial(protenix, hidden_scale_up=True),
    "openfold3": openfold3,
    "openfold3 fused and relu": partial(openfold3, transition="relu", is_fused=True),
    "openfold3 templates": openfold3_templates,
    "rf3": rf3,
    "esmfold": esmfold,
    "esmfold2": esmfold2,
}


def served_of(calls, model, site, dtype):
    """In exact float32 on a GPU, Protenix's single track keeps torch's attention."""
    is_left = model.startswith("protenix") and site.device == "cuda" and dtype == F32
    return {name: count for name, count in calls.items() if not (is_left and name == "attention")}


def off_the_kinks(block):
    """Of millions of ReLUs, float32's rounding flips one, and that moves a gradient by 1e-4."""
    for parent in block.modules():
        for linear, following in itertools.pairwise(parent.children()):
            if isinstance(following, nn.ReLU):
                linear.bias.data += 4 * (-1) ** torch.arange(len(linear.bias))
    return block


@pytest.fixture
def hold(fast_site, monkeypatch, capsys):
    """Holds an accelerated block to its twin, and checks which calls arrived."""
    site = fast_site
    monkeypatch.setattr(_usage, "calls", type(_usage.calls)(int))
    monkeypatch.setattr(fused, "_SMALLEST_NORM", 0)
    masks = SimpleNamespace(single=site.padding(2), pair=site.pair_padding(2))
    shapes = {"single": (*masks.single.shape, SINGLE), "pair": (*masks.pair.shape, PAIR)}

    def run(model, dtype, is_training=False, has_gradients=True, flags=None, **changes):
        theirs, streams, options, calls = MODELS[model](masks)
        calls = served_of(calls, model, site, dtype)
        theirs = off_the_kinks(randomise(theirs)).to(site.device).train(is_training)
        ours = copy.deepcopy(theirs)
        assert [
            reason
            for reason in evoformer.accelerate(ours).left.values()
            if "subclass" not in reason
        ] == []
        inputs = [normal(shapes[name], seed=i).to(site.device) for i, name in enumerate(streams)]

        def results(block, dtype, **more):
            torch.manual_seed(0)
            with torch.set_grad_enabled(has_gradients):
                found = results_of(block, inputs, options | changes | more, dtype, None)
            return found, torch.rand(1, device=site.device)

        (truth, _), (plain, next_draw) = results(theirs, F32), results(theirs, dtype)
        assert not _usage.calls
        got, our_next_draw = results(ours, dtype, **(flags or {}))
        assert "left" not in capsys.readouterr().err
        assert _usage.calls == calls and our_next_draw == next_draw
        assert_as_accurate(got, truth, None if dtype == F32 else plain)

    return run


@each_precision
@pytest.mark.parametrize("model", MODELS)
def test_outputs_and_gradients_on_padded_inputs(hold, model, dtype):
    hold(model, dtype)


@pytest.mark.parametrize("model", ["boltz", "boltzgen", "protenix", "openfold3", "esmfold"])
def test_training_drops_what_the_model_would(hold, fast_site, model):
    if model == "protenix" and fast_site.device == "cuda":
        pytest.skip("there its dropout draws from a generator inside its Triton kernel")
    hold(model, F32, is_training=True)


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        ("protenix", {"triangle_attention": "triattention", "chunk_size": 4}),
        ("openfold3", {"use_triton_triangle_kernels": True, "chunk_size": 4}),
        ("openfold3 templates", {"use_deepspeed_evo_attention": True, "chunk_size": 4}),
    ],
)
def test_prediction_in_place_whatever_kernels_it_asks_for(hold, model, flags):
    hold(model, F32, has_gradients=False, flags=flags, inplace_safe=True)


@each_precision
@pytest.mark.parametrize("chunk_size", [None, 4])
def test_boltz_s_outer_product_mean_in_several_chunks(fast_site, monkeypatch, dtype, chunk_size):
    monkeypatch.setattr(outer_product, "CHUNK_ELEMENTS", 2 * 11 * 8**2 * 3)
    theirs = load("boltz.model.layers.outer_product_mean.OuterProductMean")(SINGLE, 8, PAIR)
    theirs = randomise(theirs).to(fast_site.device).eval()
    ours = copy.deepcopy(theirs)
    assert list(evoformer.accelerate(ours).replaced) == [""]
    # More sequences than bfloat16 can count, and a token that is in none.
    mask = (normal((2, 700, 11), seed=1) > -1) & (torch.arange(11) != 4)
    inputs = [normal((2, 700, 11, SINGLE)).to(fast_site.device)]
    options = {"mask": mask.to(fast_site.device), "chunk_size": chunk_size}
    truth, plain, got = (
        results_of(layer, inputs, options, precision, None)
        for layer, precision in ((theirs, F32), (theirs, dtype), (ours, dtype))
    )
    assert_as_accurate(got, truth, None if dtype == F32 else plain)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="compiled layers keep their own code")
@pytest.mark.parametrize("model", ["boltz", "protenix", "openfold3"])
def test_a_compiled_block_is_one_graph_and_sees_a_later_hook(monkeypatch, model):
    monkeypatch.setattr(_usage, "calls", type(_usage.calls)(int))
    masks = SimpleNamespace(single=torch.ones(1, 9), pair=torch.ones(1, 9, 9))
    theirs, _, options, calls = MODELS[model](masks)
    ours = copy.deepcopy(randomise(theirs).eval())
    evoformer.accelerate(ours)
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    inputs = normal((1, 9, SINGLE)), normal((1, 9, 9, PAIR))
    with torch.no_grad():
        compiled(*inputs, **options)
        assert _usage.calls == calls
        for name, module in (*theirs.named_modules(), *ours.named_modules()):
            if name.endswith("tri_att_end.mha.linear_v"):
                module.register_forward_hook(lambda _, __, out: -out)
        found, expected = compiled(*inputs, **options), theirs(*inputs, **options)
    torch.compiler.reset()
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_a_block_with_an_altered_layer_keeps_that_layer(fast_site, capsys):
    masks = SimpleNamespace(single=fast_site.padding(1), pair=fast_site.pair_padding(1))
    theirs, _, options, _ = boltz(masks, v2=True)
    theirs.transition_z.silu = nn.ReLU()
    theirs = randomise(theirs).to(fast_site.device).eval()
    ours = copy.deepcopy(theirs)
    assert set(evoformer.accelerate(ours).left) == {"", "transition_z"}
    shapes = (*masks.single.shape, SINGLE), (*masks.pair.shape, PAIR)
    inputs = [normal(shape).to(fast_site.device) for shape in shapes]
    torch.testing.assert_close(
        ours(*inputs, **options), theirs(*inputs, **options), rtol=1e-3, atol=1e-3
    )
    (line,) = capsys.readouterr().err.splitlines()
    assert "boltz's Transition holds silu, a ReLU" in line and "EVOFORMER_FORKS=probe" in line


@pytest.mark.parametrize(
    ("model", "chunks"),
    [
        *(
            (model, {})
            for model in ("boltz", "boltzgen", "protenix", "openfold3", "rf3", "esmfold")
        ),
        ("boltz", {"chunk_size_tri_attn": 16}),
        ("protenix", {"chunk_size": 16, "inplace_safe": True}),
        ("openfold3", {"chunk_size": 16, "inplace_safe": True}),
    ],
)
def test_attention_is_served_between_hooked_projections(fast_site, monkeypatch, model, chunks):
    monkeypatch.setattr(_usage, "calls", type(_usage.calls)(int))
    masks = SimpleNamespace(single=fast_site.padding(2), pair=fast_site.pair_padding(2))
    theirs, streams, options, calls = MODELS[model](masks)
    theirs = off_the_kinks(randomise(theirs)).to(fast_site.device).eval()
    for module in theirs.modules():
        if isinstance(module, nn.Linear | nn.LayerNorm):
            module.register_forward_hook(lambda _, __, out: 0.9 * out)
    ours = copy.deepcopy(theirs)
    evoformer.accelerate(ours)
    shapes = {"single": (*masks.single.shape, SINGLE), "pair": (*masks.pair.shape, PAIR)}
    inputs = [normal(shapes[name], seed=i).to(fast_site.device) for i, name in enumerate(streams)]
    with torch.set_grad_enabled(not chunks):
        got, truth = (results_of(b, inputs, options | chunks, F32, None) for b in (ours, theirs))
    each = math.ceil(masks.single.numel() / 16) if chunks else 1
    others = served_of(calls, model, fast_site, F32).get("attention", 0)
    assert _usage.calls == {"attention": 2 * each + others}
    assert_as_accurate(got, truth, None)


@pytest.mark.parametrize(
    "package", ["boltz", "protenix", "openfold3", "rc-foundry", "transformers"]
)
def test_no_known_layer_keeps_more_precision_than_we_do(fast_site, package):
    """Nothing checks this as a model runs, and autocast has other rules on a GPU."""
    layers = {type(layer): (g, layer) for g, layer in add_version.guarded(specimens.of(package))}
    device = torch.device(fast_site.device)
    faults = [
        f"{kind.__name__}: {fault}"
        for kind, (guard, layer) in layers.items()
        if kind.__name__ in guard.replacement.classes
        for fault in trial.precision_faults(guard, layer, device)
    ]
    assert layers and not faults, "\n".join(faults)

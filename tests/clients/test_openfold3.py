"""OpenFold3 probes for both libraries when it is imported."""

import importlib

import pytest

from benchmarks import client_layer
from evoformer.compat import specs
from tests.clients.compare import compare
from tests.clients.loading import load_module
from tests.ops.common import BF16, F32, label

ROUTES = {
    "deepspeed": {"use_deepspeed_evo_attention": True},
    "cuequivariance": {"use_cueq_triangle_kernels": True},
}
each_route = pytest.mark.parametrize(
    ("route", "dtype"),
    [("deepspeed", BF16), ("cuequivariance", BF16), ("cuequivariance", F32)],
    indirect=["route"],
    ids=label,
)


def layers(name):
    return load_module(f"openfold3.core.model.layers.{name}")


@pytest.fixture(params=ROUTES)
def route(request):
    if request.param == "deepspeed":
        request.getfixturevalue("real_deepspeed")
    return ROUTES[request.param]


@each_route
@pytest.mark.parametrize("batch", [(2,), (1, 2)], ids=["pairformer", "templates"])
def test_triangle_attention(site, route, dtype, batch):
    is_template = len(batch) == 2
    mask = site.pair_padding(2).unflatten(0, batch)
    if is_template and route == ROUTES["deepspeed"]:
        # That route folds the templates into the rows, so the model gives it one at a time.
        mask = mask[:, :1]
    channels, width = (64, 16) if is_template else (128, 32)
    layer = layers("triangular_attention").TriangleAttention(channels, width, 4, not is_template)
    weights = [mask] if route == ROUTES["cuequivariance"] else None
    compare(site, layer, [(*mask.shape, channels)], {"mask": mask}, route, dtype, weights=weights)


@pytest.mark.parametrize("batch", [1, 2], ids=["shared bias", "a bias for each row"])
def test_chunked_inference(site, route, batch):
    mask = site.pair_padding(batch)
    options = {"mask": mask, "chunk_size": batch * site.tokens // 3 + 1}
    layer = layers("triangular_attention").TriangleAttention(128, 32, 4)
    compare(site, layer, [(*mask.shape, 128)], options, route, BF16, passes=(3, 0))


@each_route
def test_pair_bias_attention(site, route, dtype):
    mask = site.padding(2)
    layer = layers("attention_pair_bias").AttentionPairBias(384, 384, 384, 384, 128, 24, 16)
    inputs = [(*mask.shape, 384), (*mask.shape, site.tokens, 128)]
    compare(site, layer, inputs, {"mask": mask}, route, dtype)


def test_diffusion_attention_shares_its_bias_between_samples(site, real_deepspeed):
    # OpenFold3 keeps float32 heads of this width from the cuEquivariance route.
    mask = site.padding(1)[:, None]
    module = layers("attention_pair_bias")
    layer = module.DiffusionAttentionPairBias(96, 96, 96, 64, 32, 48, 16)
    tokens = site.tokens
    inputs = [(1, 3, tokens, 96), (1, 1, tokens, tokens, 32), (1, 1, tokens, 64)]
    compare(site, layer, inputs, {"mask": mask}, ROUTES["deepspeed"], BF16)


def test_it_sees_deepspeed_only_if_that_is_installed():
    from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention  # noqa: F401

    layers("triangular_attention")
    attention = importlib.import_module("openfold3.core.model.primitives.attention")
    assert attention.ds4s_is_installed == bool(specs.real("deepspeed"))


def test_the_benchmark_names_the_kernels_that_ran(real_deepspeed, monkeypatch, capsys):
    layers("triangular_attention")
    monkeypatch.setattr(client_layer, "gpu_milliseconds", lambda call, budget: 0)
    monkeypatch.setattr(client_layer, "peak_mebibytes", lambda call: 0)
    assert client_layer.print_table(["pytorch", *ROUTES], [20], "cpu", 0) == 0
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-3:]]
    assert [row[2] for row in rows] == ["torch", "evoformer", "evoformer"]
    assert [0 < float(row[-1]) < 0.02 for row in rows] == [False, True, True]

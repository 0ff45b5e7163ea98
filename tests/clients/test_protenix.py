"""Protenix imports either op inside the call, so neither library need be installed."""

import os

import pytest

from tests.clients.compare import compare, each_precision
from tests.ops.common import BF16, F32, label


@pytest.fixture
def layers():
    from protenix.model.triangular import triangular

    return triangular


@pytest.mark.parametrize("starting", [True, False], ids=["starting", "ending"])
@pytest.mark.parametrize(
    ("library", "dtype"),
    [("deepspeed", BF16), ("cuequivariance", BF16), ("cuequivariance", F32)],
    ids=label,
)
def test_triangle_attention(site, layers, library, dtype, starting):
    # The model has no batch axis, and its cuEquivariance route counts on that.
    mask = site.pair_padding(1)[0]
    compare(
        site,
        layers.TriangleAttention(128, 32, 4, starting),
        [(*mask.shape, 128)],
        {"mask": mask},
        {"triangle_attention": library},
        dtype,
        weights=[mask] if library == "cuequivariance" else None,
    )


@pytest.mark.parametrize("library", ["deepspeed", "cuequivariance"])
def test_chunked_inference(site, layers, library):
    mask = site.pair_padding(1)[0]
    options = {"mask": mask, "chunk_size": site.tokens // 3 + 1, "inplace_safe": True}
    layer, route = layers.TriangleAttention(128, 32, 4), {"triangle_attention": library}
    compare(site, layer, [(*mask.shape, 128)], options, route, BF16, passes=(3, 0))


@each_precision
@pytest.mark.parametrize("direction", ["Outgoing", "Incoming"])
def test_triangle_multiplication(site, layers, direction, dtype):
    mask = site.pair_padding(1)[0]
    layer = getattr(layers, f"TriangleMultiplication{direction}")(32, 32)
    route = {"triangle_multiplicative": "cuequivariance"}
    compare(site, layer, [(*mask.shape, 32)], {"mask": mask}, route, dtype, passes=(0, 0))


def test_its_runner_finds_a_cutlass_path(layers):
    assert os.path.isdir(os.environ["CUTLASS_PATH"])

"""What a diffusion transformer refuses, and that a tracer can follow it."""

from functools import partial

import pytest
import torch

from evoformer._torch.routing import HAS_CUSTOM_OPS
from tests.ops import sanitize
from tests.ops.diffusion_transformer.cases import KEY_NORM, Case, inputs_of, ours


@pytest.mark.parametrize(
    ("case", "change", "error", "text"),
    [
        (Case(), {"x": lambda t: t.half()}, TypeError, "Cast it to f32"),
        (Case(keys=9), {"keys": lambda t: t.long()}, TypeError, "Cast it to i32"),
        (Case(), {"pair": lambda t: t[:1]}, ValueError, "pair has shape"),
        (Case(), {"pair": lambda t: t[:, 1:]}, ValueError, "do not suit x"),
        (Case(), {"pair": lambda t: t[..., 1:]}, ValueError, "do not suit x"),
        (Case(), {"mask": lambda t: t[..., :2]}, ValueError, "mask has shape"),
        (Case(), {"condition": lambda t: None}, ValueError, "tokens need a condition"),
        (Case(absent=("key_shift_weight",)), {}, ValueError, "a scale or a shift alone"),
        (
            Case(has_head_norms=True, absent=(*KEY_NORM, "k_norm_weight")),
            {},
            ValueError,
            "Give both",
        ),
        (Case(), {"down_weight": lambda t: t.mT}, ValueError, r"\[layers, channels, width\]"),
        (Case(), {"k_weight": lambda t: None}, TypeError, "k_weight is a NoneType"),
        (Case(channels=36), {}, ValueError, "multiple of 8"),
        (Case(width=1544), {}, ValueError, "up to 1536"),
        (Case(channels=136, absent=()), {}, ValueError, "up to 128"),
        (Case(heads=3), {}, ValueError, "do not make 3 heads"),
        (Case(hidden=96, keys=9), {}, ValueError, "2 heads of 32\\."),
    ],
)
def test_bad_input_is_named(case, change, error, text):
    inputs = inputs_of(case)
    with pytest.raises(error, match=text):
        ours(case, inputs | {name: alter(inputs[name]) for name, alter in change.items()})


@pytest.mark.parametrize("name", ["x", "pair", "up_weight"])
def test_a_gradient_is_an_error_and_never_a_zero(name):
    inputs = inputs_of(Case())
    inputs[name].requires_grad_()
    with pytest.raises(NotImplementedError, match="is for prediction"):
        ours(Case(), inputs).sum().backward()


@pytest.mark.parametrize("keys", [0, 9])
@pytest.mark.parametrize("case", [Case(tokens=0), Case(batch=0), Case(samples=0)])
def test_no_tokens(one_family, case, keys):
    case = case._replace(keys=keys)
    inputs = {name: tensor.to(one_family.device) for name, tensor in inputs_of(case).items()}
    assert ours(case, inputs).shape == inputs["x"].shape


@pytest.mark.slow
@pytest.mark.skipif(not HAS_CUSTOM_OPS, reason="tracing needs torch 2.4")
def test_it_compiles_to_one_graph():
    inputs = inputs_of(Case())
    compiled = torch.compile(partial(ours, Case()), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(inputs), ours(Case(), inputs))


def test_the_sanitizers_way_of_running_gives_the_same(one_family):
    """It has products of its own, whose float16 sums must be scaled as cuBLAS's are."""
    case = Case(5, is_fast=True)
    inputs = {name: tensor.to(one_family.device) for name, tensor in inputs_of(case).items()}
    expected = ours(case, inputs)
    with sanitize.for_the_sanitizers():
        assert (ours(case, inputs) - expected).norm() < 1e-3 * expected.norm()

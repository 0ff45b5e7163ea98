"""What a diffusion block refuses, and that a tracer can follow it."""

import pytest
import torch

from evoformer._torch.routing import HAS_CUSTOM_OPS
from tests.ops.diffusion_block.cases import Case, inputs_of, ours


@pytest.mark.parametrize(
    ("case", "change", "error", "text"),
    [
        (Case(), {"x": lambda t: t.half()}, TypeError, "takes float32"),
        (Case(), {"bias": lambda t: t[:1]}, ValueError, "bias has shape"),
        (Case(), {"mask": lambda t: t[:, :2]}, ValueError, "mask has shape"),
        (Case(), {"down_weight": lambda t: t.T}, ValueError, r"must be \[channels, width\]"),
        (Case(), {"k_weight": lambda t: None}, TypeError, "k_weight is a NoneType"),
        (Case(channels=36), {}, ValueError, "multiple of 8"),
        (Case(width=2312), {}, ValueError, "up to 2304"),
        (Case(heads=3), {}, ValueError, "do not make 3 heads"),
    ],
)
def test_bad_input_is_named(case, change, error, text):
    inputs = inputs_of(case)
    with pytest.raises(error, match=text):
        ours(inputs | {name: alter(inputs[name]) for name, alter in change.items()})


@pytest.mark.parametrize("name", ["x", "bias", "up_weight"])
def test_a_gradient_is_an_error_and_never_a_zero(name):
    inputs = inputs_of(Case())
    inputs[name].requires_grad_()
    with pytest.raises(NotImplementedError, match="is for prediction"):
        ours(inputs).sum().backward()


@pytest.mark.parametrize("case", [Case(tokens=0), Case(batch=0), Case(samples=0)])
def test_no_tokens(one_family, case):
    inputs = {name: tensor.to(one_family.device) for name, tensor in inputs_of(case).items()}
    assert ours(inputs).shape == inputs["x"].shape


@pytest.mark.slow
@pytest.mark.skipif(not HAS_CUSTOM_OPS, reason="tracing needs torch 2.4")
def test_it_compiles_to_one_graph():
    inputs = inputs_of(Case())
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(inputs), ours(inputs))

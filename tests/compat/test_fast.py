"""The fast mode is only ever asked for, and changes only predictions in float32."""

import copy

import pytest
import torch

import evoformer
from benchmarks.client_layer import randomise
from evoformer import _usage, compat
from evoformer._ops.diffusion_transformer import Options
from evoformer.cli import main
from evoformer.compat.models import diffusion, fast
from tests.compat.small_models import MASK, Z, block, fork  # noqa: F401
from tests.standin.notes import Notes

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def _on_the_cpu(monkeypatch):
    monkeypatch.setattr(fast, "DEVICES", {"cpu"})
    monkeypatch.setattr(_usage, "precision", "model")


@torch.no_grad()
def error_of(block, exact):
    found = block(Z, MASK)
    return float((found - exact).norm() / exact.norm())


@pytest.mark.parametrize(
    ("variable", "argument", "is_fast"),
    [
        ("model", None, False),
        ("model", "fast", True),
        ("fast", None, True),
        ("fast", "model", False),
    ],
)
def test_the_argument_overrides_the_variable(block, monkeypatch, variable, argument, is_fast):
    monkeypatch.setattr(fast, "_DEFAULT", variable)
    exact = copy.deepcopy(randomise(block)).double()(Z.double(), MASK.double()).detach()
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = error_of(block, exact)
    evoformer.accelerate(block, precision=argument)
    error = error_of(copy.deepcopy(block), exact)
    assert 1e-4 < error <= under_autocast if is_fast else error < 1e-6
    assert _usage.precision == ("fast" if is_fast else "model")


def test_results_keep_their_dtype_and_training_its_precision(block):
    expected = randomise(block)(Z, MASK)
    evoformer.accelerate(block, precision="fast")
    torch.testing.assert_close(block(Z, MASK), expected, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        assert block.transition(Z).dtype == torch.float32
        assert block.double().transition(Z.double()).dtype == torch.float64


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), False), ((8, 0), True)])
def test_bfloat16_starts_at_ampere_even_under_a_compiler(capability, expected):
    def choose(x):
        return x + fast._has_bfloat16(0)

    torch.compiler.reset()
    with Notes().active() as gpu:
        gpu.capability = capability
        for run in choose, torch.compile(choose, backend="eager", fullgraph=True):
            assert run(torch.zeros(())) == expected


def test_a_precision_that_we_lack_is_refused(block, monkeypatch, capsys):
    with pytest.raises(ValueError, match="Pass 'model' or 'fast'"):
        evoformer.accelerate(block, precision="bf16")
    monkeypatch.setenv(compat.PRECISION_VARIABLE, " Fast\n")
    assert compat.requested_precision() == "fast"
    monkeypatch.setenv(compat.PRECISION_VARIABLE, "bf16")
    assert main(["run", "false"]) == 2
    assert "is 'bf16'. Set it to model or fast" in capsys.readouterr().err


@pytest.mark.parametrize("precision", ["fast", "model"])
def test_a_fourier_embedding_keeps_its_phases(precision):
    times, weight, bias = torch.randn(3, 1), torch.randn(8, 1), torch.randn(8)
    layer = torch.nn.Module()
    layer.__dict__[compat.MARK] = precision
    with torch.autocast("cpu", torch.bfloat16), fast.exact_phases(layer):
        phases = torch.nn.functional.linear(times, weight, bias), torch.addmm(bias, times, weight.T)
        assert torch.nn.functional.linear(phases[0], weight.T).dtype == torch.bfloat16
    for found in phases:
        is_exact = torch.allclose(found.float(), times * weight.T + bias, rtol=0, atol=1e-5)
        assert is_exact == (precision == "fast")


@pytest.mark.parametrize("dtype", [None, torch.float32, torch.bfloat16, torch.float16])
def test_only_an_autocast_to_16_bits_narrows_a_diffusion_transformer(dtype, monkeypatch):
    """A CPU has no autocast to float32."""
    monkeypatch.setattr("evoformer._torch.precision.autocast_dtype", lambda _: dtype)
    stack = diffusion.Stack([{"attention_norm": torch.nn.LayerNorm(8)}], heads=1)
    is_fast = Options(*stack.options(torch.zeros(1))).is_fast
    assert is_fast == (dtype in (torch.bfloat16, torch.float16))

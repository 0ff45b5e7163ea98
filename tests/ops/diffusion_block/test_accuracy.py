"""A diffusion block is as accurate as PyTorch's, at the precision that PyTorch is set to."""

import random

import pytest
import torch

from evoformer._ops import passes
from evoformer._ops.diffusion_block import OP
from evoformer._ops.diffusion_block import passes as block_passes
from evoformer._torch import programs
from tests.ops.common import matmul_precision
from tests.ops.diffusion_block import cases
from tests.ops.diffusion_block.cases import EPS, Case, assert_as_accurate, errors, inputs_of, ours

OPTIONAL = tuple(name for name in OP.inputs if name not in OP.needs)
MODELS = {"boltz": cases.BOLTZ, "protenix": cases.PROTENIX, "openfold3": cases.OPENFOLD3}


def scaled(*names, by):
    def change(inputs):
        for name in names:
            inputs[name] *= by

    return change


def off_centre(inputs):
    for name in "x", "condition":
        inputs[name] += 30 + 1000 * (torch.arange(inputs[name].shape[-1]) == 3)


def uneven_tokens(inputs):
    inputs["x"] *= torch.logspace(-4, 5, inputs["x"].shape[2])[:, None]


def uneven_units(inputs):
    """Each is as large as the weights that read it are small."""
    for source, reader in ("up_weight", "down_weight"), ("v_weight", "out_weight"):
        sizes = torch.logspace(-2, 2, len(inputs[source]))
        inputs[source] *= sizes[:, None]
        inputs[reader] /= sizes


VALUES = {
    "normal": scaled(by=1),
    "tiny": scaled("x", "condition", "out_weight", "down_weight", by=1e-4),
    "large x": scaled("x", by=1e5),
    "past float16": scaled("v_weight", "up_weight", "swish_weight", by=1e5),
    "small weights": scaled("x", "v_weight", "up_weight", by=1e-8),
    "zeros": scaled("attention_scale_weight", "transition_output_weight", "gate_weight", by=0),
    "off centre": off_centre,
    "uneven tokens": uneven_tokens,
    "uneven units": uneven_units,
}


@pytest.fixture
def splits(monkeypatch):
    monkeypatch.setattr(block_passes, "SHORTEST_SPLIT", 0)


@pytest.mark.parametrize(
    "case",
    [Case(), Case(1, 1, 1, 8, 8, 1, 8, 8), Case(5, is_shared=True, absent=OPTIONAL)],
    ids=["usual", "smallest", "bare"],
)
def test_each_family(backend, case, splits):
    assert errors(inputs_of(case), backend.device)[0] < 5e-7


def test_lines_that_take_several_vectors_of_each_thread(one_family):
    assert errors(inputs_of(Case(2, 1, 1, 776, 8, 1, 8, 8)), one_family.device)[0] < 5e-7


@pytest.mark.parametrize("values", VALUES)
def test_three_parts_keep_the_range_of_float32(one_family, values, splits):
    """Real widths, which are too slow to emulate, are held to PyTorch's error below."""
    VALUES[values](inputs := inputs_of(Case(9, 1, 2)))
    assert errors(inputs, one_family.device)[0] < 1e-6


@pytest.mark.parametrize("values", VALUES)
def test_hard_values_on_the_kernels(one_family, values):
    """On enough tokens that no single one decides."""
    VALUES[values](inputs := inputs_of(Case(40, 1, 3)))
    assert_as_accurate(inputs, one_family.device)


@pytest.mark.parametrize("values", VALUES)
def test_one_product_is_as_accurate_as_tf32(one_family, values, monkeypatch):
    """A CPU has no TF32, so the operands of PyTorch's projections are rounded to it here."""
    linear = torch.nn.functional.linear

    def rounded(t):
        return t if t.dtype != torch.float32 else (t.view(torch.int32) + 4096 & -8192).view(t.dtype)

    monkeypatch.setattr(
        cases.functional, "linear", lambda x, w, b: linear(*map(rounded, (x, w)), b)
    )
    VALUES[values](inputs := inputs_of(Case(9, 1, 2)))
    with matmul_precision("high"):
        assert_as_accurate(inputs, one_family.device)


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("values", VALUES)
@pytest.mark.parametrize("model", MODELS)
def test_real_widths(cuda, model, values, precision):
    VALUES[values](inputs := inputs_of(MODELS[model]))
    with matmul_precision(precision):
        assert_as_accurate(inputs, "cuda")


def test_real_widths_on_the_cpu():
    assert_as_accurate(inputs_of(cases.BOLTZ._replace(tokens=20)), "cpu")


def test_other_layouts(one_family):
    inputs = {n: t.to(one_family.device) for n, t in inputs_of(Case(7, is_shared=True)).items()}
    others = {n: torch.cat([t[..., :1], t], -1)[..., 1:] for n, t in inputs.items()}
    others |= {name: others[name].expand(2, 3, *inputs[name].shape[2:]) for name in cases.SHARED}
    others["bias"] = inputs["bias"].movedim(1, -1).contiguous().movedim(-1, 1)
    torch.testing.assert_close(ours(others), ours(inputs), rtol=0, atol=1e-5)


def test_prepared_weights_serve_other_tokens(one_family, splits):
    def placed(case):
        inputs = inputs_of(Case(5)) | {
            name: tensor for name, tensor in inputs_of(case, 1).items() if name not in OP.constants
        }
        return {name: tensor.to(one_family.device) for name, tensor in inputs.items()}

    weights = [placed(Case(5))[name] for name in OP.constants]
    prepared = programs.run(OP, passes.PREPARING, weights, (EPS,), False)
    for inputs in placed(Case(5)), placed(Case(3, is_shared=True)):
        tensors = [*map(inputs.get, OP.inputs), *prepared]
        (found,) = programs.run(OP, passes.PREPARED, tensors, (EPS,), False)
        assert torch.equal(found, ours(inputs))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_a_sweep_of_sizes(cuda, seed):
    """Calls in a row, at widths where one token's error is a mean of many."""
    draw = random.Random(seed)
    for _ in range(4):
        heads = draw.choice([1, 3, 8, 16])
        case = Case(
            draw.choice([30, 31, 64, 129, 257, 400]), draw.randint(1, 2), draw.choice([1, 2, 5]),
            *(8 * draw.randint(8, 288) for _ in range(2)), heads,
            heads * draw.choice([8, 32, 48, 64]), 8 * draw.randint(8, 288),
            draw.random() < 0.5, tuple(name for name in OPTIONAL if draw.random() < 0.3),
        )  # fmt: skip
        with matmul_precision(draw.choice(["highest", "high"])):
            assert_as_accurate(inputs_of(case, seed), "cuda")

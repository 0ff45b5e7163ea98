"""A diffusion transformer is as accurate as PyTorch's, at the precision that PyTorch is set to."""

import random

import pytest
import torch

from evoformer._ops import passes
from evoformer._ops.diffusion_transformer import HEAD_NORMS, OP, Options, forward, operands, prepare
from evoformer._torch import programs
from tests.ops.common import matmul_precision
from tests.ops.diffusion_transformer import cases
from tests.ops.diffusion_transformer.cases import (
    KEY_NORM,
    MODELS,
    Case,
    assert_as_accurate,
    errors,
    in_bfloat16,
    in_tf32,
    inputs_of,
    ours,
)

OPTIONAL = tuple(n for n in OP.inputs if n.endswith(("mask", "_bias", "norm_weight", "r_weight")))
OPTIONAL = tuple(name for name in OPTIONAL if name not in ("pair_weight", *HEAD_NORMS[:2]))
SHAPES = {
    "usual": Case(),
    "smallest": Case(1, 1, 1, 1, 8, 8, 1, 32, 8),
    "bare": Case(5, is_shared=True, absent=(*OPTIONAL, *KEY_NORM)),
    "wide heads": Case(70, 1, 1, 1, 16, 8, 2, 96, 16, pair=5),
    "long lines": Case(2, 1, 1, 1, 136, 136, 3, 144, 264),
    "atoms": Case(37, 2, 2, 1, 16, 8, 2, 64, 16, keys=70, pair=4, is_shared=True, absent=()),
    "chained": Case(5, 1, 2, keys=8, is_chained=True, absent=()),
    "normed heads": Case(9, 1, 2, 2, 40, 24, 3, 144, 16, has_head_norms=True, is_parallel=True),
    "normed atoms": Case(5, 1, 2, keys=8, absent=("q_norm_bias",), has_head_norms=True),
}


def scaled(*names, by):
    def change(inputs):
        for name in inputs.keys() & names:
            inputs[name] *= by

    return change


def off_centre(inputs):
    for name in inputs.keys() & {"x", "condition", "atom_condition"}:
        inputs[name] += 30 + 1000 * (torch.arange(inputs[name].shape[-1]) == 3)


def uneven_tokens(inputs):
    inputs["x"] *= torch.logspace(-4, 5, inputs["x"].shape[2])[:, None]


def uneven_units(inputs):
    """Each is as large as the weights that read it are small."""
    for source, reader in ("up", "down"), ("v", "out"), ("k", "q"):
        sizes = torch.logspace(-2, 2, inputs[f"{source}_weight"].shape[1])
        inputs[f"{source}_weight"] *= sizes[:, None]
        inputs[f"{reader}_weight"] /= sizes[:, None] if reader == "q" else sizes
    scaled("q_bias", by=1 / sizes)(inputs)


def closed_norms(inputs):
    """Far below the bound on their length, which sets their scale. The weights make up for it."""
    for norm in "attention", "key", "transition":
        if f"{norm}_scale_bias" in inputs:
            inputs[f"{norm}_scale_bias"] -= 7
            inputs[f"{norm}_shift_weight"] *= 1e-3
    scaled("q_weight", "k_weight", "v_weight", "swish_weight", "up_weight", by=150)(inputs)


VALUES = {
    "normal": scaled(by=1),
    "tiny": scaled("x", "condition", "atom_condition", "out_weight", "down_weight", by=1e-4),
    "large x": scaled("x", by=1e5),
    "past float16": scaled("v_weight", "up_weight", "swish_weight", by=1e5),
    "small weights": scaled("x", "v_weight", "up_weight", by=1e-8),
    "zeros": scaled("attention_scale_weight", "transition_output_weight", "k_weight", by=0),
    "sharp": scaled("q_weight", "pair", by=8),
    "off centre": off_centre,
    "uneven tokens": uneven_tokens,
    "uneven units": uneven_units,
    "closed norms": closed_norms,
}


@pytest.fixture
def splits(monkeypatch):
    monkeypatch.setattr(operands, "SHORTEST_SPLIT", 0)


@pytest.mark.parametrize("shape", SHAPES)
def test_each_family(backend, shape, splits):
    assert errors(SHAPES[shape], inputs_of(SHAPES[shape]), backend.device)[0] < 1e-6


@pytest.mark.parametrize("shape", [name for name in SHAPES if name not in ("smallest", "bare")])
def test_the_fast_mode_has_the_error_of_tf32(backend, shape):
    case = SHAPES[shape]._replace(is_fast=True)
    assert_as_accurate(case, inputs_of(case), backend.device, in_tf32)


@pytest.mark.parametrize("shape", ["usual", "atoms", "chained", "normed heads", "normed atoms"])
def test_the_doctors_formula(shape):
    inputs = inputs_of(case := SHAPES[shape])
    found = OP.formula(torch, Options(*cases.options_of(case)), **inputs)
    torch.testing.assert_close(found, cases.plain(case, inputs), rtol=0, atol=1e-4)


def test_by_blocks_of_the_bias_and_of_the_layers(one_family, monkeypatch):
    monkeypatch.setattr(prepare, "_BIAS_BLOCK", 1)
    monkeypatch.setattr(forward, "_CONDITIONING_BYTES", 2 * 37 * 6 * 16 * 4)
    for case in SHAPES["atoms"], Case(37, 1, 1, 3, 16, 8, 1, 32, 8, pair=3):
        assert_as_accurate(case, inputs_of(case), one_family.device)


@pytest.mark.parametrize("values", VALUES)
def test_three_parts_keep_the_range_of_float32(one_family, values, splits):
    """Real widths, which are too slow to emulate, are held to twice PyTorch's error below."""
    VALUES[values](inputs := inputs_of(case := Case(9, 1, 2, 1)))
    error, own = errors(case, inputs, one_family.device)
    assert error < max(1e-6, 2 * own)


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("values", VALUES)
def test_hard_values_on_the_kernels(one_family, values, precision):
    """On enough tokens that no single one decides."""
    VALUES[values](inputs := inputs_of(case := Case(40, 1, 2, 1, pair=8)))
    with matmul_precision(precision):
        matmul = in_tf32 if precision == "high" else torch.matmul
        assert_as_accurate(case, inputs, one_family.device, matmul)


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("size", [1e-7, 1e6])
def test_the_heads_norms_keep_the_range_of_float32(one_family, size, precision):
    inputs = inputs_of(case := Case(40, 1, 1, 1, has_head_norms=True))
    scaled("q_weight", "q_bias", "k_weight", "k_norm_weight", "k_norm_bias", by=size)(inputs)
    scaled("q_norm_weight", "q_norm_bias", by=1 / size)(inputs)
    with matmul_precision(precision):
        matmul = in_tf32 if precision == "high" else torch.matmul
        assert_as_accurate(case, inputs, one_family.device, matmul)


@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("values", VALUES)
@pytest.mark.parametrize("model", MODELS)
def test_real_widths(cuda, model, values, precision):
    VALUES[values](inputs := inputs_of(MODELS[model]))
    with matmul_precision(precision):
        assert_as_accurate(MODELS[model], inputs, "cuda")


@pytest.mark.parametrize("values", VALUES)
@pytest.mark.parametrize("model", ["boltz", "openfold3", "boltz atoms"])
def test_real_widths_in_the_fast_mode(cuda, model, values):
    VALUES[values](inputs := inputs_of(case := MODELS[model]._replace(is_fast=True)))
    error, own = errors(case, inputs, "cuda", in_bfloat16)
    assert error <= max(own, 2**-23)


@pytest.mark.parametrize("model", ["boltz", "protenix atoms", "rf3"])
def test_real_widths_on_the_cpu(model):
    case = MODELS[model]._replace(tokens=20, layers=1)
    assert_as_accurate(case, inputs_of(case), "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_other_layouts(one_family, dtype):
    case = Case(7, layers=1, keys=9, is_shared=True)
    inputs = {name: tensor.to(one_family.device) for name, tensor in inputs_of(case).items()}
    inputs["pair"] = inputs["pair"].half().bfloat16().float()
    others = {n: torch.cat([t[..., :1], t], -1)[..., 1:] for n, t in inputs.items()}
    others["atom_condition"] = others["atom_condition"].expand(-1, 3, -1, -1)
    others["pair"] = torch.cat([inputs["pair"]] * 2, -1).to(dtype)[..., case.heads :]
    torch.testing.assert_close(ours(case, others), ours(case, inputs), rtol=0, atol=1e-5)


@pytest.mark.parametrize("keys", [0, 9])
def test_what_is_prepared_serves_other_calls(one_family, splits, keys):
    case = Case(5, layers=1, keys=keys, is_shared=True)
    options, changing = cases.options_of(case), [n for n in OP.inputs if n not in OP.constants]
    first = {name: tensor.to(one_family.device) for name, tensor in inputs_of(case).items()}
    prepared = programs.run(OP, passes.PREPARING, [*map(first.get, OP.constants)], options, False)
    for other in case, case._replace(samples=1):
        drawn = {
            n: t.to(one_family.device) for n, t in inputs_of(other, 1).items() if n in changing
        }
        tensors = [*map(drawn.get, changing), *prepared]
        (found,) = programs.run(OP, passes.PREPARED, tensors, options, False)
        assert torch.equal(found, ours(other, first | drawn))


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(12))
def test_a_sweep_of_sizes(cuda, seed):
    """Calls in a row, at widths where one token's error is a mean of many."""
    draw = random.Random(seed)
    for _ in range(4):
        heads, keys = draw.choice([1, 3, 8, 16]), draw.choice([0, 0, 100, 128])
        absent = [name for name in OPTIONAL if draw.random() < 0.3]
        absent += KEY_NORM if not keys or draw.random() < 0.5 else ()
        channels = draw.choice([128 if keys else 768, 8 * draw.randint(8, 16 if keys else 96)])
        case = Case(
            draw.choice([30, 31, 64, 129, 257, 400]), draw.randint(1, 2), draw.choice([1, 2, 5]),
            draw.randint(1, 3), channels, 8 * draw.randint(8, 96),
            heads, heads * (32 if keys else draw.choice([32, 48])),
            8 * draw.randint(8, 192), draw.choice([0, 16]), keys,
            draw.random() < 0.5, draw.random() < 0.5, False, tuple(absent),
            draw.random() < 0.3, draw.random() < 0.3,
        )  # fmt: skip
        with matmul_precision(draw.choice(["highest", "high"])):
            assert_as_accurate(case, inputs_of(case, seed), "cuda")

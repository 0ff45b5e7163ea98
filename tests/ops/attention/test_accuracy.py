"""Sizes, precisions and ranges of values."""

import collections
import functools

import pytest
import torch

from tests.ops.attention.cases import INPUTS, draw, run, spans, via_deepspeed
from tests.ops.attention.reference import assert_same_bits, check, exact, plain
from tests.ops.common import BF16, DTYPES, F16, F32, label, matmul_precision

DEEPSPEED_SHAPES = [(256, 256, 4, 32), (512, 256, 8, 8)]
MODEL_SHAPES = [
    *((16, 200, heads, width) for heads, width in [(8, 32), (8, 8), (4, 32), (4, 16), (8, 64)]),
    (1, 200, 16, 24),
    (48, 200, 16, 48),
]


@pytest.mark.parametrize("dtype", [F16, BF16], ids=label)
@pytest.mark.parametrize("shape", DEEPSPEED_SHAPES + MODEL_SHAPES, ids=label)
def test_error_is_at_most_twice_pytorchs_with_no_floor(fast_backend, shape, dtype):
    rows, *others = shape
    rows = rows if fast_backend.name == "cuda" else min(rows, 2)
    case = draw(rows, *others, dtype, device=fast_backend.device)
    got = run(case, via_deepspeed, wanted=INPUTS)
    in_dtype = functools.partial(plain, softmax_dtype=dtype)

    ours, theirs = collections.Counter(), collections.Counter()
    true_dbias = their_dbias = 0
    step = 2**25 // case.bias.numel()  # bounds the float64 logits
    for start in range(0, rows, step):
        span = slice(start, start + step)
        truth = exact(case.rows(span), INPUTS)
        pytorch = run(case.rows(span), in_dtype, wanted=INPUTS)
        true_dbias += truth.pop("dbias")
        their_dbias += pytorch["dbias"].double()
        for name in truth:
            ours[name] += (got[name][:, span] - truth[name]).square().sum()
            theirs[name] += (pytorch[name] - truth[name]).square().sum()
    ours["dbias"] = (got["dbias"] - true_dbias).square().sum()
    theirs["dbias"] = (their_dbias - true_dbias).square().sum()
    ratios = {name: float(ours[name] / theirs[name]) ** 0.5 for name in got}
    assert all(0 < ratio <= 2 for ratio in ratios.values()), ratios


@pytest.mark.parametrize("shape", MODEL_SHAPES, ids=label)
def test_model_shapes_in_float32(fast_backend, shape):
    rows, _, heads, width = shape
    check(fast_backend, draw(min(rows, 3), 70, heads, width, F32))


@pytest.mark.parametrize("first", range(1, 129, 16))
def test_every_width(fast_backend, first):
    for width in range(first, first + 16):
        check(fast_backend, draw(3, 19, 2, width, DTYPES[width % 3], seed=width))


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("width", [1, 8, 16, 24, 32, 48, 64, 72, 128])
def test_widths_across_tiles(backend, width, dtype):
    queries, keys = (19, 70) if backend.is_emulated else (133, 150)
    check(backend, draw(3, queries, 1, width, dtype, keys=keys))


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize(
    "lengths",
    [(1, 1), (1, 70), (70, 1), (2, 3), (16, 16), (17, 15), (64, 64), (129, 33), (9, 129)],
    ids=label,
)
def test_lengths(backend, lengths, dtype):
    queries, keys = lengths
    check(backend, draw(3, queries, 1, 32, dtype, keys=keys), wanted=INPUTS)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=label)
@pytest.mark.parametrize("length", [127, 128, 129, 192, 255, 257, 437])
def test_lengths_around_block_edges(fast_backend, length, dtype):
    check(fast_backend, draw(5, length, 2, 32, dtype))


@pytest.mark.parametrize("rows", [1, 2, 4, 5, 9])
def test_row_counts(backend, rows):
    check(backend, draw(rows, 18, 1, 32, F16, batch=(2,)))


@pytest.mark.parametrize("bias_dtype", [F16, BF16, F32, torch.float64], ids=label)
@pytest.mark.parametrize("rows", [23, 24])
def test_the_bias_gradient_by_either_way_out(cuda, rows, bias_dtype):
    """From 24 rows on, Hopper's dk/dv kernel writes it."""
    case = draw(rows, 131, 5, keys=203, batch=(2,))
    check(cuda, case.but(bias=case.bias.to(bias_dtype)))


@pytest.mark.parametrize(
    ("dtype", "width"), [(BF16, 32), (F16, 16), (BF16, 64), (F32, 8)], ids=label
)
@pytest.mark.parametrize("kind", ["bool", "-1e9"])
def test_more_blocks_than_fit_at_once(cuda, dtype, width, kind):
    """A persistent block must forget one work tile's mask and softmax before it takes the next."""
    rows, length = 203, 150
    generator = torch.Generator().manual_seed(0)
    ends = torch.randint(-40, length + 40, (rows, 2), generator=generator).sort().values
    case = draw(rows, length, 4, width, dtype, device="cuda")
    check(cuda, case.masked(spans(length, *ends.tolist()).cuda(), kind))


def test_three_thousand_tokens(cuda):
    check(cuda, draw(3, 3001, 1, 32, device="cuda"))


def test_more_rows_than_a_grid_axis_holds(fast_backend):
    check(fast_backend, draw(66_000, 3, 1, 8, device=fast_backend.device), wanted=INPUTS)


@pytest.mark.parametrize("shape", [{"batch": (66_000,)}, {"heads": 66_000}], ids=label)
def test_more_batches_or_heads_than_a_grid_axis_holds(fast_backend, shape):
    sizes = {"rows": 1, "queries": 3, "heads": 1, "width": 8} | shape
    check(fast_backend, draw(**sizes, device=fast_backend.device))


def _profile(name, keys):
    """An offset for each key's logit."""
    index = torch.arange(keys, dtype=F32)
    return {
        "climbs": 3 * index,
        "creeps": 0.2 * index,
        "falls": -3 * index,
        "jumps late": 300.0 * (index >= keys - 5),
        "jumps twice": 200.0 * (index >= 40) + 200.0 * (index >= 100),
        "starts low": -400.0 * (index < 70),
        "all high": 500 + 0 * index,
        "all low": -500 + 0 * index,
        "just low": -14 + 0 * index,
        "one spike": 100.0 * (index == 77),
    }[name]


PROFILES = [
    *("climbs", "creeps", "falls", "jumps late", "jumps twice", "starts low"),
    *("all high", "all low", "just low", "one spike"),
]


@pytest.mark.parametrize("dtype", [F16, BF16], ids=label)
@pytest.mark.parametrize("profile", PROFILES)
def test_large_logits_from_the_bias(backend, profile, dtype):
    """Only some queries follow the profile, so neighbours in one warp need different rescaling."""
    case = draw(3, 19, 1, 32, dtype, keys=140)
    follows = (torch.arange(19) % 3 != 1)[:, None]
    check(backend, case.but(bias=case.bias.float() + follows * _profile(profile, 140)))


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("profile", ["climbs", "jumps late", "all low"])
@pytest.mark.parametrize("source", ["product", "mask"])
def test_large_logits_from_elsewhere(backend, source, profile, dtype):
    """Only the second row follows the profile, so rows in one block need different rescaling."""
    case = draw(3, 10, 1, 16, dtype, keys=140, mask=None)
    offsets = torch.stack([torch.zeros(140), _profile(profile, 140), torch.zeros(140)])
    if source == "mask":
        case = case.but(mask=offsets[None, :, None, None])
    else:
        case.q[..., 0] = 4  # cancels the scale
        case.k[..., 0] = offsets[..., None]
    check(backend, case, wanted=INPUTS)


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("scale", [0.0, -0.3, 1, 1e-6, 20.0])
def test_scale(backend, scale, dtype):
    case = draw(3, 9, 1, 16, dtype, keys=70).masked(spans(70, (0, 50), (20, 70), (0, 70)), "-inf")
    check(backend, case.but(scale=scale))


@pytest.mark.parametrize("factor", [2.0**-60, 2.0**60], ids=["small", "large"])
def test_bfloat16_keeps_its_range(backend, factor):
    case = draw(3, 20, 1)
    scaled = {"q": case.q * factor, "k": case.k / factor, "v": case.v * factor}
    check(backend, case.but(**scaled, dout=case.dout / factor))


def test_bfloat16_values_near_the_largest(backend):
    """Weights above 1, which a lagging maximum gives, must not overflow their sum with v."""
    case = draw(3, 20, 1)
    check(backend, case.but(v=case.v * 1e30, bias=case.bias + 10, dout=case.dout * 1e-30))


@pytest.mark.parametrize("width", [8, 20, 32, 64, 128])
def test_tf32(backend, width):
    case = draw(3, 20 if backend.is_emulated else 140, 1, width, F32, keys=70)

    def with_tf32(*arguments):
        with matmul_precision("high"):
            return via_deepspeed(*arguments)

    # The CPU's own matmul obeys the setting too, with an accuracy that depends on the processor.
    call = via_deepspeed if backend.name == "cpu" else with_tf32
    check(backend, case, call, wanted=INPUTS, tf32=True)


def test_tf32_leaves_16_bit_inputs_alone(cuda):
    case = draw().to("cuda")
    with matmul_precision("high"):
        allowed = run(case, wanted=("q", "k", "v"))
    assert_same_bits({"out": allowed["out"]}, run(case, wanted=()))

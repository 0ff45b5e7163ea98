"""The recorder's own copies, fills, sums and products, against torch's in float64."""

import itertools
import math

import pytest
import torch

from evoformer._torch import programs
from evoformer._torch.arguments import TYPES
from evoformer.runtime.abi import Type
from tests.ops.common import BF16, DTYPES, F16, F32, F64, label, matmul_precision, normal, recorded
from tests.ops.conftest import CPU, CUDA, EMULATED, backend_fixture

backend = backend_fixture([*CPU, EMULATED[0], EMULATED[-1], *CUDA], "Before Ampere, and since.")

LAYOUTS = {
    "contiguous": lambda t: t,
    "misaligned": lambda t: t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t),
    "transposed": lambda t: t.mT.contiguous().mT,
    "wider": lambda t: torch.cat([t, t], -1)[..., : t.shape[-1]],
    "gaps": lambda t: torch.stack([t, t], -1)[..., 0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_copy_casts_as_torch_does(backend, layout):
    values = normal((3, 5, 24), F64) * 1e3
    values[0, 0, :4] = torch.tensor([0.0, -0.0, math.inf, 1e-7])
    sources = [values.to(dtype) for dtype in (*DTYPES, F64)]
    sources += [values > 0, values.clamp(-99, 99).int()]
    for source, dtype in itertools.product(sources, (*DTYPES, F64)):
        if source.dtype is dtype is F64:
            continue  # no pass copies float64 on a GPU
        given = LAYOUTS[layout](source.to(backend.device))
        (got,) = recorded(lambda r, x, dtype=dtype: [r.clone(x, TYPES[dtype])], given)
        expected = source.float().to(dtype)
        assert torch.equal(got.cpu(), expected) and torch.equal(
            got.cpu().signbit(), expected.signbit()
        )


def test_copies_in_a_row_keep_their_order(backend):
    """Small ones share launches."""
    memory = normal((20, 1500)).to(backend.device)
    pairs = torch.randint(20, (60, 2), generator=torch.Generator().manual_seed(0)).tolist()
    expected = memory.clone()
    for source, result in pairs:
        expected[result] = 0 if source == result else expected[source]
    recorded(
        lambda r, x: [r.fill(x[b], 0) if a == b else r.copy(x[a], x[b]) for a, b in pairs][:0],
        memory,
    )
    assert torch.equal(memory, expected)


def test_joining_weights_takes_one_launch(backend):
    parts = [
        normal((n, 300), dtype).to(backend.device) for n, dtype in ((5, F32), (1, F16), (9, F64))
    ]
    (got,) = recorded(lambda r, *views: [r.concatenate(views, Type.BF16, lines=17)], *parts)
    assert torch.equal(got, torch.cat([*(p.float() for p in parts), parts[0][:2] * 0]).to(BF16))
    (bound,) = programs.cache.entries.values()
    assert backend.name == "cpu" or [len(part.steps) for part in bound.program.parts] == [1]


def test_a_copy_of_more_axes_than_the_kernel_has(backend):
    source = (normal((2, 3) * 4) > 0).to(backend.device).permute(*range(8)[::-1])
    assert torch.equal(recorded(lambda r, x: [r.clone(x)], source)[0], source)


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
def test_filling_and_adding_touch_only_their_own_elements(backend, dtype):
    whole, row = normal((6, 32), dtype).to(backend.device), normal((16,), seed=1).to(backend.device)
    expected = whole.clone()
    expected[1:, :8], expected[:, 16:] = math.inf, expected[:, 16:] + row
    recorded(
        lambda r, x, y: [r.fill(x[1:, :8], math.inf), r.copy(y, x[:, 16:], adds=True)], whole, row
    )
    assert torch.equal(whole, expected)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((144, 9, 16), 0),
        ((9001, 24), 0),
        ((3, 70_000), 1),
        ((5, 1027), 1),
        ((2, 3, 5), 1),
        ((0, 8), 0),
    ],
    ids=label,
)
def test_every_term_of_a_sum_counts(backend, shape, axis, layout):
    """Sums of small whole numbers are exact in any order."""
    source = (normal(shape) * 3 + 20).round().to(backend.device, BF16)
    (got,) = recorded(lambda r, x: [r.sum(x, axis)], LAYOUTS[layout](source))
    assert got.dtype is F32 and torch.equal(got.double(), source.double().sum(axis))


@pytest.mark.parametrize("dtype", DTYPES, ids=label)
@pytest.mark.parametrize("batch", [(), (1,), (19,)], ids=label)
def test_products_in_any_layout(backend, batch, dtype):
    shapes = (5, 8), (8, 3), (5, 3)
    a, b, start = ((normal((*batch, *s), seed=s[1]) * 2).round().to(backend.device) for s in shapes)
    for turn, layouts in enumerate(itertools.product(list(LAYOUTS.values())[1:], repeat=3)):
        adds, result_dtype = turn % 2 == 0, F32 if turn % 3 == 0 else dtype
        given = a.to(dtype), b.to(dtype), start.to(result_dtype, copy=True)
        given = [arrange(tensor) for arrange, tensor in zip(layouts, given, strict=True)]
        options = {"adds": adds, "halvings": int(turn % 5 == 0)}
        recorded(lambda r, *views, options=options: [r.product(*views, **options)], *given)
        expected = a.double() @ b.double() / 2 ** options["halvings"] + start * adds
        assert torch.equal(given[2].double(), expected), turn


def test_a_batch_may_share_one_side(backend):
    a, b = (normal(shape).round().to(backend.device) for shape in ((3, 1, 8), (8, 1)))
    assert torch.equal(recorded(lambda r, *views: [r.product(*views)], a, b)[0], a @ b)


def test_a_product_follows_torchs_tf32_setting_and_leaves_it_alone(cuda):
    a = normal((512, 512), device="cuda")

    def errors():
        products = recorded(lambda r, x: [r.product(x, x)], a)[0], a @ a
        return [(p - a.double() @ a.double()).abs().max().item() for p in products]

    assert max(errors()) < 1e-3
    if torch.cuda.get_device_capability() >= (8, 0):
        with matmul_precision("high"):
            assert min(errors()) > 1e-2
    assert max(errors()) < 1e-3


def test_sums_are_halved_before_they_are_rounded(backend):
    a = torch.full((8, 8), 1024.0, dtype=F16, device=backend.device)
    (got,) = recorded(lambda r, x: [r.product(x, x, halvings=15)], a)
    assert got.dtype is F16 and got.eq(256).all()


def test_a_long_sum_may_exceed_float16(backend):
    a = torch.full((4096, 8), 64.0, dtype=F16, device=backend.device)
    (got,) = recorded(lambda r, x: [r.product(x.T, x, r.empty(Type.F32, 8, 8))], a)
    assert got.eq(2**24).all()

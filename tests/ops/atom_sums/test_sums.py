"""The sums between atoms and tokens are those of a plain loop."""

import pytest
import torch

from evoformer._ops.atom_sums import OP, Options
from tests.ops.atom_sums.cases import inputs_of, ours
from tests.ops.common import BF16, F16, F32, label


def by_a_loop(inputs, is_rectified=False):
    x, weights = inputs["x"].cpu().double(), inputs["weights"].tolist()
    rows, starts = inputs["rows"].tolist(), inputs["starts"].tolist()
    x, out = x.relu() if is_rectified else x, x.new_zeros(len(starts) - 1, x.shape[1])
    for index, line in enumerate(out):
        for term in range(max(starts[index], 0), min(starts[index + 1], len(rows))):
            if 0 <= rows[term] < len(x):
                line += weights[term] * x[rows[term]]
    return out + inputs["addend"].cpu() if "addend" in inputs else out


def assert_right(inputs, is_rectified=False):
    found, expected = ours(inputs, is_rectified).cpu(), by_a_loop(inputs, is_rectified).float()
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("dtype", [F32, BF16, F16], ids=label)
def test_each_family(backend, dtype):
    inputs = inputs_of(device=backend.device)
    inputs["x"] = inputs["x"].to(dtype)
    assert_right(inputs)
    del inputs["addend"]
    assert_right(inputs, is_rectified=True)


@pytest.mark.parametrize("size", ["lines", "terms", "sums", "channels"])
def test_nothing_to_add(one_family, size):
    assert_right(inputs_of(**{size: 0}, device=one_family.device))


def test_other_layouts_and_starts_in_any_order(one_family):
    inputs = inputs_of(device=one_family.device)
    inputs["starts"] = inputs["starts"].roll(5)
    assert_right({name: torch.stack([t, t], -1)[..., 1] for name, t in inputs.items()})


def test_a_nan_passes_the_relu_and_reaches_only_its_own_sums(one_family):
    inputs = inputs_of(device=one_family.device)
    inputs["x"][inputs["rows"][20].clamp(0, 36)] = torch.nan
    assert 0 < by_a_loop(inputs, True).isnan().float().mean() < 1
    assert_right(inputs, is_rectified=True)


def test_the_doctors_formula():
    inputs = inputs_of()
    found = OP.formula(torch, Options(is_rectified=True), **inputs)
    torch.testing.assert_close(found, by_a_loop(inputs, True).float())


def test_a_real_size(cuda):
    assert_right(inputs_of(30001, 30001, 3841, 768, "cuda"), is_rectified=True)


@pytest.mark.parametrize(
    ("name", "change", "error", "text"),
    [
        ("x", lambda t: t.double(), TypeError, "Cast it to f32"),
        ("rows", lambda t: t.long(), TypeError, "Cast it to i32"),
        ("x", lambda t: t[None], ValueError, r"x must be \[lines, channels\]"),
        ("weights", lambda t: t[1:], ValueError, r"rows and weights \[terms\]"),
        ("starts", lambda t: t[:0], ValueError, r"starts \[sums \+ 1\]"),
        ("addend", lambda t: t[1:], ValueError, "the result's shape"),
    ],
)
def test_bad_input_is_named(name, change, error, text):
    inputs = inputs_of()
    with pytest.raises(error, match=text):
        ours(inputs | {name: change(inputs[name])})


def test_an_odd_width_is_refused():
    with pytest.raises(ValueError, match="multiple of 4"):
        ours(inputs_of(channels=6))


def test_a_gradient_is_an_error_and_never_a_zero():
    inputs = inputs_of()
    inputs["x"].requires_grad_()
    with pytest.raises(NotImplementedError, match="is for prediction"):
        ours(inputs).sum().backward()

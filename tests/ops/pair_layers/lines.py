"""The rule of reference.py, with each row and column of a result at its own scale.

On a trained model's streams, a few lines are a hundred times as large as the rest. They would hide
the others' errors, and make a plain norm a matter of luck. So each error is first divided by the
usual sizes of its row and its column. Nothing in those comes from the result under test.
"""

import functools

import torch

from tests.ops.common import normal
from tests.ops.pair_layers.cases import run, run_each
from tests.ops.pair_layers.reference import assert_at_most, in_float64, plain, rounding_of

# Where the tokens are nearly alike, a line's whole error is one normal draw. Were ours as large as
# PyTorch's, one line in 500 million would be this far out.
DEVIATIONS = 6
# A gradient, or PyTorch's error in it, can be small by luck. So both are found for more douts.
_MORE_DOUTS = 3


def assert_each_line_right(got, case, tf32=False):
    rounding, douts = rounding_of(case, tf32), [case.dout] * ("dx" in got)
    for seed in range(_MORE_DOUTS * len(douts)):
        douts.append(case.dout * normal(case.dout.shape, seed=seed).sign().to(case.dout))
    truths = run_each(in_float64(case), [dout.double() for dout in douts], plain)
    pytorch = run_each(case, douts, plain)
    kinks = _kinks(case, truths, rounding) if douts and case.layer == "relu" else {}
    # The residual's own share would hide an error in the update's.
    passed_on = {"out": [case.x], "dx": douts} if case.residual else {}
    for name, result in got.items():
        assert (result.shape, result.dtype) == (pytorch[name].shape[1:], pytorch[name].dtype), name
        truth = truths[name]
        size = truth - torch.stack(passed_on[name]) if name in passed_on else truth
        theirs, floor = (
            t.square().mean(0).sqrt() for t in (pytorch[name] - truth, rounding * size)
        )
        parts = result - truth[0], theirs, floor, kinks.get(name, 0 * floor)
        columns = result.shape[-1] if result.dim() > 1 else 1
        _assert_matrix_right(name, *(part.reshape(-1, columns) for part in parts))


def _assert_matrix_right(name, error, theirs, floor, kinks):
    scales = _scales(floor.square())
    error, theirs, floor, kinks = (part / scales for part in (error, theirs, floor, kinks))
    assert_at_most(name, error.norm(), 2 * theirs.norm().maximum(floor.norm()) + kinks.norm())
    for axis, line in (1, "row"), (0, "column"):
        expected = theirs.norm(dim=axis).maximum(floor.norm(dim=axis))
        expected = expected.clamp(min=expected.square().mean().sqrt())
        own, allowed = error.norm(dim=axis), DEVIATIONS * expected + kinks.norm(dim=axis)
        worst = (own - allowed).argmax()
        assert_at_most(f"{line} {worst} of {name}", own[worst], allowed[worst])


def _scales(squares):
    """A line that is small by cancellation is held to the scale of a usual one."""
    rows, columns = (squares.mean(axis, keepdim=True).sqrt() for axis in (1, 0))
    if not rows.any():
        return 1
    rows, columns = (sizes.clamp(min=sizes[sizes > 0].median()) for sizes in (rows, columns))
    return rows * columns / squares.mean().sqrt()


def _kinks(case, truths, rounding):
    """A ReLU that is within two roundings of zero may go either way."""
    moved = [run(in_float64(case), functools.partial(plain, kink=k * rounding)) for k in (-2, 2)]
    return {n: sum((m[n] - t[0]).abs() for m in moved) for n, t in truths.items() if n != "out"}

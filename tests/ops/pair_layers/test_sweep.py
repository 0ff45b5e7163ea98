"""Hundreds of small calls. See sweep.py."""

import dataclasses

import pytest

from tests.ops.pair_layers import sweep
from tests.ops.pair_layers.cases import predict, run
from tests.ops.pair_layers.reference import assert_within_the_rule, errors_of

PARTS = 12
DRAWS = 8


def errors_on(backend, call):
    with call.settings():
        got = run(case := call.case(backend.device))
        if call.precision == "tf32":  # which PyTorch has only on the GPU
            # A prediction has fused kernels that training lacks.
            predicted = errors_of({"out": predict(case)}, case, tf32=True)
            return errors_of(got, case, tf32=True) | {"prediction": predicted["out"]}
    # On the CPU, since processes that share a GPU wait for each other at every copy.
    got = {name: result.cpu() for name, result in got.items()}
    return errors_of(got, call.case("cpu"))


def assert_call_right(backend, call):
    """One channel, or one ReLU that rounding flips, can be all of a small call's error, on either
    side. So a draw that misses is judged again, together with more of the same call."""
    draws = [errors_on(backend, call)]
    try:
        assert_within_the_rule(draws)
    except AssertionError:
        seeds = [call.seed + 1000 * draw for draw in range(1, DRAWS)]
        draws += [errors_on(backend, dataclasses.replace(call, seed=seed)) for seed in seeds]
        assert_within_the_rule(draws)


def assert_all_right(backend, calls):
    wrong = []
    for call in calls:
        try:
            assert_call_right(backend, call)
        except AssertionError as error:
            wrong.append(f"{call}: {error}")
    assert not wrong, "\n".join([f"{len(wrong)} of {len(calls)} calls are wrong:", *wrong])


@pytest.mark.sweep
@pytest.mark.parametrize("part", range(PARTS))
def test_the_whole_sweep(cuda, part):
    assert_all_right(cuda, sweep.calls()[part::PARTS])


def test_a_sample_of_the_sweep(backend):
    small = [call for call in sweep.calls() if call.side <= 16 and call.hidden <= 136]
    assert_all_right(backend, small[: 10 if backend.is_emulated else 100])

"""One call of an op, forward and backward, beside its formula in float64 on the CPU."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from evoformer._ops.op import Op, Trial, Values
from evoformer.jax import dispatch, plain, versions
from evoformer.jax.passes import DTYPES
from evoformer.runtime.abi import Type

Arrays = dict[str, Any]


def errors(op: Op, trial: Trial, device: Any) -> dict[str, float]:
    """The largest error of the output and each gradient, relative to its largest element."""
    generator = np.random.default_rng(0)
    drawn = {name: _draw(values, generator) for name, values in trial.inputs.items()}
    learned = tuple(n for n, v in trial.inputs.items() if trial.has_gradients and not v.dropped)

    def ours(inputs: Arrays) -> Any:
        return dispatch.call(op, inputs, trial.options)

    def formula(inputs: Arrays) -> Any:
        return op.formula(plain.Namespace(), trial.options, **inputs)

    out = jax.eval_shape(ours, drawn)
    drawn["dout"] = generator.standard_normal(out.shape).astype(out.dtype)
    found = _results(ours, learned, jax.device_put(drawn, device))
    with versions.float64():
        exact = {n: a if a.dtype == bool else a.astype("float64") for n, a in drawn.items()}
        expected = _results(formula, learned, jax.device_put(exact, jax.devices("cpu")[0]))
    return {name: _error(found[name], expected[name]) for name in expected}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _results(function: Callable[[Arrays], Any], learned: tuple[str, ...], given: Arrays) -> Arrays:
    inputs = {name: array for name, array in given.items() if name != "dout"}
    out, pull_back = jax.vjp(lambda own: function(inputs | own), {n: inputs[n] for n in learned})
    (gradients,) = pull_back(given["dout"])
    return {"out": out, **{f"d{name}": gradient for name, gradient in gradients.items()}}


def _draw(values: Values, generator: Any) -> Any:
    dtype = DTYPES[values.type]
    if values.dropped is None:
        return generator.normal(values.mean, values.deviation, values.shape).astype(dtype)
    is_dropped = generator.random(values.shape) < values.dropped
    with np.errstate(over="ignore"):  # in float16 it is meant to be infinite
        return ~is_dropped if values.type is Type.BOOL else (is_dropped * -1e9).astype(dtype)


def _error(found: Any, expected: Any) -> float:
    found, expected = np.asarray(found, "float64"), np.asarray(expected)
    error = float(abs(found - expected).max() / abs(expected).max())
    return np.inf if np.isnan(error) else error

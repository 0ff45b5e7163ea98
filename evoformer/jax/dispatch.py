"""Checks a call of any op, and gives it its gradient."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from evoformer import _usage
from evoformer._ops.op import Op
from evoformer._ops.passes import PREDICTING, SAVING
from evoformer.jax import primitive, versions
from evoformer.jax.passes import Pass, allows_tf32, describe


def as_arrays(op: Op, inputs: Mapping[str, object]) -> dict[str, Any]:
    """Those that are present, in the op's order."""
    arrays = {}
    for name in op.inputs:
        if (value := inputs.get(name)) is None and name not in op.needs:
            continue
        if not isinstance(value, jax.Array | np.ndarray):
            cure = "Pass a JAX array." if name in op.needs else "Pass a JAX array or None."
            raise TypeError(f"{op.titles.get(name, name)} is a {type(value).__name__}. {cure}")
        arrays[name] = jnp.asarray(value)
    return arrays


def call(op: Op, inputs: Mapping[str, object], options: Any) -> jax.Array:
    """The first output. Bad input raises here, and so as a function is traced."""
    arrays = as_arrays(op, inputs)
    op.check(describe(op, arrays), options, False)
    if op.is_counted:
        _usage.count_traced(op.function)
    forward = Pass(op, PREDICTING, options, tuple(arrays), allows_tf32())
    out: jax.Array = _predict(forward, *versions.vary_alike(list(arrays.values())))
    return out


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _predict(forward: Pass, *inputs: Any) -> Any:
    return primitive.run(*inputs, call=forward)[0]


def _save(forward: Pass, *inputs: Any) -> tuple[Any, Any]:
    saving = _for_training(forward, SAVING)
    results = dict(zip(saving.results, primitive.run(*inputs, call=saving), strict=True))
    return results[forward.op.outputs[0]], (*inputs, *(results[n] for n in forward.op.saved))


def _differentiate(forward: Pass, residuals: Any, dout: Any) -> tuple[Any, ...]:
    """It asks for every gradient. The primitive drops those that turn out to be unused."""
    op, inputs = forward.op, forward.named(residuals[: len(forward.given)])
    learned = {name for group in op.gradients.values() for name in group}
    learned &= {name for name, array in inputs.items() if array.dtype != bool}
    backward = _for_training(forward, tuple(name in learned for name in op.inputs))
    backward = backward._replace(given=("dout", *forward.given, *op.saved))
    gradients = primitive.run(dout, *residuals, call=backward)
    return tuple(map(dict(zip(backward.results, gradients, strict=True)).get, forward.given))


def _for_training(forward: Pass, which: Any) -> Pass:
    """The backward pass needs the inputs, so none is overwritten."""
    options = forward.options
    if getattr(options, "inplace", False):
        options = options._replace(inplace=False)
    return forward._replace(which=which, options=options)


_predict.defvjp(_save, _differentiate)

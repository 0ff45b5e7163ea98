"""The CPU path: an op's formula, in JAX's own operations and in at least float32."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from evoformer.jax.passes import Pass

_MOST_LOGITS = 2**24


class Namespace:
    """jax.numpy, with a softmax's peak held constant, and a way to hold few logits at a time."""

    def __getattr__(self, name: str) -> Any:
        return getattr(jnp, name)

    @staticmethod
    def amax(logits: Any, **options: Any) -> Any:
        # Its gradient cancels anyway. JAX would share it among the logits that equal the peak,
        # which is 0 / 0 if XLA computes them twice and rounds them differently.
        return jnp.amax(jax.lax.stop_gradient(logits), **options)

    @staticmethod
    def by_rows(attend: Callable[..., Any]) -> Callable[..., Any]:
        def attend_by_rows(*arrays: Any) -> Any:
            q, k = arrays[:2]
            rows = q.shape[-4]
            if rows == 1 or math.prod(q.shape[:-1]) * k.shape[-3] <= _MOST_LOGITS:
                return attend(*arrays)
            is_split = [a is not None and a.ndim > 3 and a.shape[-4] == rows for a in arrays]
            pairs = list(zip(arrays, is_split, strict=True))

            def attend_row(parts: list[Any]) -> Any:
                own = iter(parts)
                row = (jnp.expand_dims(next(own), -4) if split else a for a, split in pairs)
                return jnp.squeeze(attend(*row), -4)

            by_row = [jnp.moveaxis(array, -4, 0) for array, split in pairs if split]
            return jnp.moveaxis(jax.lax.map(jax.checkpoint(attend_row), by_row), 0, -4)

        return attend_by_rows


def run(*operands: Any, call: Pass) -> list[Any]:
    """Its backward pass starts again from the inputs, so what it saves is zeros."""
    op, arrays = call.op, call.named(operands)
    inputs = {name: _widened(arrays[name]) for name in op.inputs if name in arrays}

    def formula(changing: dict[str, Any]) -> Any:
        return op.formula(Namespace(), call.options, **inputs | changing)

    if is_empty(call, operands):
        found = {}
    elif call.is_backward:
        out, pull_back = jax.vjp(formula, {name: inputs[name] for name in call.results})
        (found,) = pull_back(arrays["dout"].astype(out.dtype))
    else:
        found = {op.outputs[0]: formula({})}
    return [
        found[name].astype(dtype) if name in found else jnp.zeros(shape, dtype)
        for name, (shape, dtype) in zip(call.results, call.shapes(operands), strict=True)
    ]


def is_empty(call: Pass, operands: Any) -> bool:
    """Then every result is empty, or zeros."""
    return any(0 in call.named(operands)[name].shape for name in call.op.needs)


def _widened(array: Any) -> Any:
    return array if array.dtype == bool else array.astype(jnp.promote_types(array.dtype, "float32"))

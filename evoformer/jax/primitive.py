"""The one primitive, which runs any pass of any op, and its rules."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir, partial_eval

from evoformer._ops.passes import PREDICTING
from evoformer.jax import foreign, gpus, plain, versions
from evoformer.jax.passes import Pass

PRIMITIVE = versions.Primitive("evoformer")
PRIMITIVE.multiple_results = True

_lower_plain = mlir.lower_fun(plain.run, multiple_results=True)


def run(*operands: Any, call: Pass) -> list[Any]:
    results: list[Any] = PRIMITIVE.bind(*operands, call=call)
    return results


def _describe(*operands: Any, call: Pass) -> list[Any]:
    arrays = call.named(operands)
    return [
        versions.shaped(arrays.get(name, operands[0]), shape, dtype)
        for name, (shape, dtype) in zip(call.results, call.shapes(operands), strict=True)
    ]


def _run_eagerly(*operands: Any, call: Pass) -> Any:
    with jax.disable_jit(False):
        return _jitted(*operands, call=call)


def _lower_for_gpu(context: Any, *operands: Any, call: Pass) -> Any:
    lower = _lower_plain if plain.is_empty(call, context.avals_in) else foreign.lower
    return lower(context, *operands, call=call)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], call: Pass) -> Any:
    """The mapped axis becomes a batch axis of the op, if all that has it can take one."""
    mapped = {
        name: jnp.moveaxis(array, axis, 0)
        for name, array, axis in zip(call.given, operands, axes, strict=True)
        if axis is not None
    }
    arrays, op = call.named(operands), call.op
    if not {*mapped, *call.results} <= {"dout", *op.last_axes(call.options)}:
        results = jax.lax.map(lambda own: run(*(arrays | own).values(), call=call), mapped)
        return results, [0] * len(results)

    size = len(next(iter(mapped.values())))
    own_shapes = {n: mapped[n].shape[1:] if n in mapped else a.shape for n, a in arrays.items()}
    for name in {"dout", *op.needs, *op.saved, *call.results} & arrays.keys() - mapped.keys():
        mapped[name] = jnp.broadcast_to(arrays[name], (size, *own_shapes[name]))
    rank = len(own_shapes[op.inputs[0]])
    last_axes = op.last_axes(call.options)
    batch_rank = rank - len(last_axes[op.inputs[0]])
    for name, array in mapped.items():  # it may have left out axes that it broadcasts over
        lacking = batch_rank + len(last_axes.get(name, last_axes["out"])) - len(own_shapes[name])
        arrays[name] = array.reshape(size, *[1] * lacking, *own_shapes[name])
    results = run(*arrays.values(), call=call)
    if call.is_backward:
        pairs = zip(call.results, results, strict=True)
        results = [result.reshape(size, *own_shapes[name]) for name, result in pairs]
    return results, [0] * len(results)


def _prune(are_used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    """Spares the gradients of frozen weights, and what remat's first pass would save in vain."""
    equation = rest[-1]  # jax 0.12 passes more before it
    if not any(are_used):
        return [False] * len(equation.invars), None
    call: Pass = equation.params["call"]
    used = set(itertools.compress(call.results, are_used))
    results = dict(zip(call.results, equation.outvars, strict=True))
    if call.is_backward:
        call = call._replace(which=tuple(name in used for name in call.op.inputs))
    elif used == {call.op.outputs[0]}:
        call = call._replace(which=PREDICTING)
    pruned = equation.replace(outvars=[results[n] for n in call.results], params={"call": call})
    return [True] * len(equation.invars), pruned


def _refuse_derivative(*_: object, call: Pass) -> NoReturn:
    raise NotImplementedError(
        f"evoformer {call.op.function} has no second derivative. Stop the gradient of its "
        "gradients, or write this layer in jax.numpy where the loss depends on them."
    )


_jitted = functools.partial(jax.jit, static_argnames="call")(run)
PRIMITIVE.def_impl(_run_eagerly)
PRIMITIVE.def_abstract_eval(_describe)
mlir.register_lowering(PRIMITIVE, _lower_plain, platform="cpu")
mlir.register_lowering(PRIMITIVE, _lower_for_gpu, platform=gpus.PLATFORM)
batching.primitive_batchers[PRIMITIVE] = _batch
partial_eval.dce_rules[PRIMITIVE] = _prune
ad.primitive_jvps[PRIMITIVE] = _refuse_derivative
versions.allow_under_shard_map(PRIMITIVE)

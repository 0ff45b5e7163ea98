"""The custom ops that torch.compile, torch.export and other tracers record. Needs torch 2.4.

Each op has two, and stored programs depend on their schemas:

    FUNCTION(*inputs, *options, saving=True) -> (*outputs, *saved)
    FUNCTION_backward(dout, *inputs, *saved, *options, *askers) -> [*gradients]

Unless it is saving, the forward op is a prediction, and its saved tensors are empty. Results are
always contiguous, so fake and real strides agree whatever a compiler does to the inputs.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from evoformer._ops import passes
from evoformer._ops.op import Op
from evoformer._ops.registry import ops
from evoformer._torch import arguments, eager, precision, programs
from evoformer._torch.arguments import DTYPES, Tensors
from evoformer.runtime.abi import Type

_SCHEMA_TYPES = {Type: "ScalarType", float: "float", int: "int", bool: "bool"}
# By function: how many options its schema has, and whether `saving` follows them.
_TAKES: dict[str, tuple[int, bool]] = {}


def call(op: Op, tensors: Tensors, options: Sequence[Any]) -> Sequence[Tensor]:
    count, takes_saving = _TAKES[op.function]
    given = [*tensors, *options[:count]]
    if takes_saving:
        is_learning = any(t is not None and t.requires_grad for t in tensors)
        given.append(torch.is_grad_enabled() and is_learning)
    results = getattr(torch.ops.evoformer, op.function)(*given)
    return (results,) if isinstance(results, Tensor) else results


def _schemas(op: Op) -> tuple[str, str]:
    """Spelt out, since torch before 2.7 cannot infer `list[Tensor]`."""
    inputs = [f"Tensor{'' if name in op.needs else '?'} {name}" for name in op.inputs]
    saved = [f"Tensor saved{index}" for index in range(len(op.saved))]
    options = [
        f"{_SCHEMA_TYPES[kind]} {name}"
        for name, kind in op.options_type.__annotations__.items()
        if name not in op.options_type._field_defaults
    ]
    askers = [f"bool {asker}" for asker in op.gradients if asker]
    results = ["Tensor"] * len(passes.result_names(op, passes.SAVING))
    return (
        f"({', '.join([*inputs, *options, 'bool saving=True'])}) -> ({', '.join(results)})",
        f"({', '.join(['Tensor dout', *inputs, *saved, *options, *askers])}) -> Tensor[]",
    )


class _CustomOps:
    def __init__(self, op: Op) -> None:
        self.op, self.count = op, len(op.inputs)
        self.names = passes.result_names(op, passes.SAVING)
        self.askers = [asker for asker in op.gradients if asker]
        schemas = op.schemas or _schemas(op)
        taken = [{a.name for a in torch._C.parse_schema(f"op{s}").arguments} for s in schemas]
        self.option_counts = [len(names.intersection(op.options_type._fields)) for names in taken]
        _TAKES[op.function] = self.option_counts[0], "saving" in taken[0]

        define = partial(torch.library.custom_op, mutates_args=())
        name = f"evoformer::{op.function}"
        self.forward_op = define(name, schema=schemas[0])(lambda *a: self.forward(*a))
        self.forward_op.register_fake(self.fake_forward)
        self.forward_op.register_autograd(self.differentiate, setup_context=self.save)
        self.backward_op = define(f"{name}_backward", schema=schemas[1])(
            lambda *a: self.backward(*a)
        )
        self.backward_op.register_fake(self.fake_backward)
        self.backward_op.register_autograd(partial(eager.refuse_second_derivative, op.function))

    def _split(self, given: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...], bool]:
        """torch leaves out a last argument that has its default."""
        end = self.count + self.option_counts[0]
        return given[: self.count], given[self.count : end], all(given[end:])

    def _pack(self, results: list[Tensor]) -> Any:
        results += [results[0].new_empty(0) for _ in self.names[len(results) :]]
        return tuple(results) if len(results) > 1 else results[0]

    def forward(self, *given: Any) -> Any:
        op, (tensors, options, is_saving) = self.op, self._split(given)
        which = passes.SAVING if is_saving else passes.PREDICTING
        # A graph does not record which public function was called.
        return self._pack(
            programs.run(op, which, tensors, options, precision.allows_tf32(), op.function)
        )

    def fake_forward(self, *given: Any) -> Any:
        op, (tensors, options, is_saving) = self.op, self._split(given)
        found = op.results(arguments.describe(op, tensors), arguments.as_options(op, options))
        described = [found[name] for name in (self.names if is_saving else op.outputs)]
        return self._pack([tensors[0].new_empty(shape, dtype=DTYPES[t]) for shape, t in described])

    def _wanted(self, inputs: Tensors, asked: Sequence[bool]) -> tuple[bool, ...]:
        """For each input, whether the backward op gives its gradient."""
        askers = ["", *(a for a, is_asked in zip(self.askers, asked, strict=True) if is_asked)]
        names = {name for asker in askers for name in self.op.gradients[asker]}
        pairs = zip(self.op.inputs, inputs, strict=False)
        return tuple(name in names and tensor is not None for name, tensor in pairs)

    def backward(self, *given: Any) -> list[Tensor]:
        start = 1 + self.count + len(self.op.saved)
        end = start + self.option_counts[1]
        wanted, tf32 = self._wanted(given[1:], given[end:]), precision.allows_tf32()
        found = programs.run(self.op, wanted, given[:start], given[start:end], tf32)
        return [gradient for gradient in found if gradient is not None]

    def fake_backward(self, dout: Tensor, *given: Any) -> list[Tensor]:
        wanted = self._wanted(given, given[len(given) - len(self.askers) :])
        return [
            t.new_empty(t.shape) for t, is_wanted in zip(given, wanted, strict=False) if is_wanted
        ]

    def save(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        results = (output,) if isinstance(output, Tensor) else output
        tensors, ctx.options, ctx.has_saved = self._split(inputs)
        ctx.save_for_backward(*tensors, *self._saved(results))
        ctx.mark_non_differentiable(*results[1:])
        ctx.set_materialize_grads(False)  # or each saved tensor would get a gradient of zeros

    def _saved(self, results: Sequence[Tensor]) -> list[Tensor]:
        return [results[self.names.index(name)] for name in self.op.saved]

    def differentiate(self, ctx: Any, dout: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        op, tensors, needs = self.op, ctx.saved_tensors, ctx.needs_input_grad
        if dout is None:
            return (None,) * len(needs)
        inputs, saved = tensors[: self.count], tensors[self.count :]
        if op.saved and not ctx.has_saved:  # it was traced as a prediction
            saved = self._saved(self.forward_op(*inputs, *ctx.options))
        asked = [any(needs[op.inputs.index(n)] for n in op.gradients[a]) for a in self.askers]
        options = ctx.options[: self.option_counts[1]]
        found = iter(self.backward_op(dout, *inputs, *saved, *options, *asked))
        gradients = [next(found) if is_given else None for is_given in self._wanted(inputs, asked)]
        return *gradients, *[None] * (len(needs) - self.count)


for _op in ops():
    _CustomOps(_op)

"""Describes a pass of any op in JAX's terms: its arrays, and the settings that it follows."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from evoformer._ops import passes
from evoformer._ops.op import Argument, Op
from evoformer._program.view import Shape
from evoformer.runtime.abi import Type

DTYPES = {
    Type.F16: jnp.dtype("float16"),
    Type.BF16: jnp.dtype("bfloat16"),
    Type.F32: jnp.dtype("float32"),
    Type.F64: jnp.dtype("float64"),
    Type.BOOL: jnp.dtype("bool"),
}
TYPES = {dtype: element for element, dtype in DTYPES.items()}

# The values of jax_default_matmul_precision under which XLA multiplies float32 in TF32.
_TF32 = (
    None,
    "default",
    "fastest",
    "bfloat16",
    "high",
    "bfloat16_3x",
    "tensorfloat32",
    "TF32_TF32_F32",
)
_REPEATABLE = re.compile(
    r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=(true|1))?(\s|$)", re.IGNORECASE
)


class Pass(NamedTuple):
    """The primitive's one parameter."""

    op: Op
    which: passes.Pass
    options: Any
    given: tuple[str, ...]  # the operands' names, in the op's order
    allows_tf32: bool

    @property
    def is_backward(self) -> bool:
        return not isinstance(self.which, int)

    @property
    def results(self) -> tuple[str, ...]:
        """A gradient goes by its input's name."""
        if isinstance(self.which, int):
            # Only the first output is ever returned.
            names = passes.result_names(self.op, self.which)
            return names[:1] if self.which == passes.PREDICTING else names
        return tuple(n for n, needs in zip(self.op.inputs, self.which, strict=True) if needs)

    def named(self, operands: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self.given, operands, strict=True))

    def shapes(self, operands: Sequence[Any]) -> list[tuple[Shape, Any]]:
        """The shape and dtype of each result."""
        arrays = self.named(operands)
        if self.is_backward:
            return [(arrays[name].shape, arrays[name].dtype) for name in self.results]
        found = self.op.results(describe(self.op, arrays), self.options)
        return [(found[name][0], DTYPES[found[name][1]]) for name in self.results]


def type_of(array: Any) -> Type:
    return TYPES.get(array.dtype, Type.ABSENT)


def describe(op: Op, arrays: Mapping[str, Any]) -> dict[str, Argument | None]:
    present = {n: Argument(tuple(a.shape), type_of(a), str(a.dtype)) for n, a in arrays.items()}
    return {name: present.get(name) for name in op.inputs}


def allows_tf32() -> bool:
    settings: Any = jax.config
    is_forbidden = os.environ.get("NVIDIA_TF32_OVERRIDE") == "0"
    return settings.jax_default_matmul_precision in _TF32 and not is_forbidden


def is_deterministic() -> bool:
    return bool(_REPEATABLE.search(os.environ.get("XLA_FLAGS", "")))

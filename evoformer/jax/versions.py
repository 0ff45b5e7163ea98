"""All that differs between the releases of JAX that we serve."""

import ctypes
import importlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jaxlib.version
from jax.interpreters import mlir

from evoformer.errors import EvoformerError
from evoformer.runtime import xla

OLDEST = 0, 4, 25
_TARGET = "evoformer"
_CAPSULE_NAME = b"xla._CUSTOM_CALL_TARGET"  # a capsule keeps the address of its name

JAX: tuple[int, ...] = jax.__version_info__
if JAX < OLDEST:
    raise EvoformerError(
        f"evoformer.jax needs jax 0.4.25 or later, and this is {jax.__version__}. Upgrade jax."
    )

# Before it, XLA's foreign function interface changed with each release.
IS_LEGACY: bool = jaxlib.version.__version_info__ < (0, 4, 33)
_LEGACY_CONVENTION = 1  # (stream, buffers, opaque, length)

_core: Any = importlib.import_module("jax._src.core")
Primitive: Any = _core.Primitive


def _ffi() -> Any:
    return importlib.import_module("jax.ffi" if JAX >= (0, 5) else "jax.extend.ffi")


def register_handler(address: int, platform: str) -> None:
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    capsule = make(("PyCapsule_New", ctypes.pythonapi))(address, _CAPSULE_NAME, None)
    if IS_LEGACY:
        client = importlib.import_module("jaxlib.xla_client")
        client.register_custom_call_target(_TARGET, capsule, platform=platform)
    else:
        _ffi().register_ffi_target(_TARGET, capsule, platform=platform)


def call_handler(
    context: Any, operands: Sequence[Any], key: str, aliases: Mapping[int, int]
) -> Sequence[Any]:
    """Every buffer is row-major. `aliases` gives the result that takes an operand's memory."""
    assert len(key) == xla.KEY_LENGTH
    if not IS_LEGACY:
        lower = _ffi().ffi_lowering(_TARGET, operand_output_aliases=dict(aliases))
        return list(lower(context, *operands, key=key))
    old: Any = mlir
    layouts = [
        [list(reversed(range(array.ndim))) for array in arrays]
        for arrays in (context.avals_in, context.avals_out)
    ]
    call = old.custom_call(
        _TARGET,
        result_types=list(map(old.aval_to_ir_type, context.avals_out)),
        operands=operands,
        backend_config=key,
        api_version=_LEGACY_CONVENTION,
        operand_layouts=layouts[0],
        result_layouts=layouts[1],
        operand_output_aliases=dict(aliases),
    )
    return list(call.results)


def shaped(like: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    """An abstract array that varies over the same axes of a shard_map."""
    sharding = getattr(like, "sharding", None)
    changes = {"shape": shape, "dtype": dtype, "weak_type": False}
    if sharding is not None and shape != like.shape:
        changes["sharding"] = type(sharding)(sharding.mesh, jax.sharding.PartitionSpec())
    return like.update(**changes)


def vary_alike(arrays: Sequence[Any]) -> Sequence[Any]:
    """Under shard_map, so that the gradient of a weight that the devices share is summed."""
    insert = getattr(_core, "standard_insert_pvary", None) or getattr(
        _core, "auto_insert_reshard", None
    )
    return insert(*arrays) if insert else arrays


def allow_under_shard_map(primitive: Any) -> None:
    """Later releases read this from the abstract arrays."""
    if JAX < (0, 6, 1):
        shard_map = importlib.import_module("jax.experimental.shard_map")
        shard_map.register_standard_check(primitive)
        shard_map.register_standard_rewrite(primitive)


def float64() -> Any:
    """A context in which arrays may be in float64."""
    return importlib.import_module("jax" if JAX >= (0, 8) else "jax.experimental").enable_x64(True)

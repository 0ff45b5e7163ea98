"""Runs each op's trials on a GPU under JAX, and holds their errors to a limit."""

import os
from typing import Any

import jax
import jax.numpy as jnp

from evoformer._ops.op import Op
from evoformer.doctor.report import LIMITS, Check
from evoformer.errors import EvoformerError
from evoformer.jax import gpus, passes, trial


def jax_device(ordinal: int) -> Any:
    # It would take three quarters of each GPU, which a running job may need.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    settings: Any = jax.config
    if chosen := settings.jax_platforms:
        if not {"cuda", "gpu"} & set(chosen.split(",")):
            raise EvoformerError(f"JAX_PLATFORMS is {chosen!r}, so JAX uses no GPU. Unset it.")
        if "cpu" not in chosen:  # which computes what to expect
            settings.update("jax_platforms", f"{chosen},cpu")
    return jax.local_devices(backend=gpus.PLATFORM)[gpus.ordinals().index(ordinal)]


def run_jax_kernels(ordinal: int) -> None:
    """Raises if JAX itself cannot use the GPU. A long sort is one of its built-in kernels."""
    with jax.default_device(jax_device(ordinal)):
        least = jnp.sort(-jnp.arange(2**20))[0].item()
    if least != 1 - 2**20:
        raise RuntimeError(f"it sorted {least} first, and not {1 - 2**20}")


def check_dtype(ordinal: int, op: Op, name: str, is_brief: bool) -> Check:
    """The worst error of the op's trials. `name` is a key of LIMITS."""
    dtype = jnp.dtype("float32" if name == "tf32" else name)
    with jax.default_matmul_precision("tensorfloat32" if name == "tf32" else "float32"):
        is_tf32 = name == "tf32" and passes.allows_tf32()
        error, where = max(
            (error, f"{result} at {call.where}")
            for call in op.trials(passes.TYPES[dtype], is_tf32, is_brief)
            for result, error in trial.errors(op, call, jax_device(ordinal)).items()
        )
    return Check(op.name, name, error, LIMITS["tf32" if is_tf32 else dtype.name], where, "jax")

"""Attention and the pair layers for JAX, on the same programs and modules as for torch.

functions -> dispatch, for gradients -> primitive, one for any pass of any op
          -> foreign, on a GPU -> gpus
          -> plain, on the CPU
passes describes a pass to all of them, and versions holds all that differs between releases of JAX.
trial is for the doctor.
"""

import importlib.util
import sys

if importlib.util.find_spec("jax") is None:
    raise ModuleNotFoundError(
        f"evoformer.jax needs jax 0.4.25 or later, and {sys.executable} has none. "
        "Activate your model's environment, or run `pip install 'jax[cuda12]'`.",
        name="jax",
    )

from evoformer.jax.functions import (
    attention,
    transition,
    triangle_multiplicative_update,
    triangle_self_attention,
)

__all__ = ["attention", "transition", "triangle_multiplicative_update", "triangle_self_attention"]

"""What AlphaFold 3 needs on a GPU of compute capability 7.x, such as a V100 or a T4.

There, one of XLA's optional passes gives it wrong results, and its script refuses Triton's
attention. `prepare` runs before JAX is imported, and so this file imports none.
"""

import os
import re
import sys
from typing import Any

from evoformer.errors import EvoformerError

_OPTION, _PASS = "--xla_disable_hlo_passes=", "custom-kernel-fusion-rewriter"
_LIST = re.compile(rf"{_OPTION}(\S*)")
_ATTENTION = "flash_attention_implementation"


def prepare() -> None:
    """The pass is turned off whatever the GPU, since to ask for it would start CUDA too soon."""
    # Once XLA has read its flags, a new one would only deceive the script's own check.
    has_started = getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None)
    if not (has_started or _is_pass_off()):
        flags = os.environ.get("XLA_FLAGS", "")
        passes = ",".join(filter(None, [_PASS, *_LIST.findall(flags)[-1:]]))
        os.environ["XLA_FLAGS"] = f"{_LIST.sub('', flags)} {_OPTION}{passes}".strip()
    if app := sys.modules.get("absl.app"):
        app.call_after_init(_choose_attention)


def refuse_wrong_results() -> None:
    if not _is_pass_off() and any(7 <= capability < 8 for capability in _capabilities()):
        raise EvoformerError(
            "AlphaFold 3 gives wrong results on this GPU unless XLA_FLAGS has "
            f"{_OPTION}{_PASS}, and JAX started without that. Set it before Python starts."
        )


def _is_pass_off() -> bool:
    lists = _LIST.findall(os.environ.get("XLA_FLAGS", ""))
    return bool(lists) and _PASS in lists[-1].split(",")  # XLA takes the last


def _choose_attention() -> None:
    """For run_alphafold.py, unless the user chose. Our layers take the place of either kind."""
    flags: Any = sys.modules["absl.flags"].FLAGS
    is_open = _ATTENTION in flags and not flags[_ATTENTION].present
    if is_open and getattr(flags, "run_inference", False):
        chosen = _capabilities()[getattr(flags, "gpu_device", 0) :][:1]
        if chosen and chosen[0] < 8:
            setattr(flags, _ATTENTION, "xla")


def _capabilities() -> list[float]:
    import jax

    return [
        float(d.compute_capability)
        for d in jax.local_devices()
        if "cuda" in d.client.platform_version
    ]

"""Replays the calls that a prediction repeats, as CUDA graphs. It knows no model.

roles, which an adapter declares -> prediction, which holds all that is kept, for one prediction
  -> series, which takes like calls from the model's code to their replay
     -> recording -> recorder -> tape, and capture
     -> state, which tells calls and modules apart
  -> loop, which takes the steps of our own samplers, and checks them later
  -> sampler, which sees what runs between two steps
  -> templates, which computes equal ones once
"""

import os

from evoformer.errors import EvoformerError

VARIABLE = "EVOFORMER_REPLAY"


class Refused(Exception):
    """Its text says why a call cannot be replayed."""


class RefusedForNow(Refused):
    """The next prediction may fare better."""


class ShortOfMemory(RefusedForNow):
    def __init__(self) -> None:
        super().__init__("the GPU is short of memory")


def is_wanted() -> bool:
    value = os.environ.get(VARIABLE, "")
    if value.strip() not in ("", "0", "1"):
        raise EvoformerError(f"{VARIABLE} is {value!r}. Set it to 0 or 1, or leave it unset.")
    return value.strip() != "0"

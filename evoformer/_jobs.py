"""How many compilers may run at once."""

import os
from collections.abc import Mapping

from evoformer.errors import BuildError


def job_count(variables: Mapping[str, str] = os.environ) -> int:
    """MAX_JOBS, or else the cores that this process may use."""
    text = variables.get("MAX_JOBS", "").strip()
    if not text:
        return len(os.sched_getaffinity(0))
    if not text.isdecimal() or int(text) < 1:
        raise BuildError(f"MAX_JOBS is {text!r}. Set it to a whole number from 1, or unset it.")
    return int(text)

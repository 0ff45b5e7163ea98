"""Which drivers support a GPU at all, whatever code it is given."""

from typing import NamedTuple

from evoformer.archs.gpus import GPUS, Version, is_newer_than_known

# R580 is the last driver for Maxwell, Pascal and Volta.
_TURING = Version(7, 5)
_LAST_BEFORE_TURING = Version(13, 0)


class Mismatch(NamedTuple):
    cause: str  # a clause
    cure: str  # a sentence


def first_driver(gpu: Version) -> Version | None:
    """For a GPU that came after the table, this is only a lower bound."""
    if gpu in GPUS:
        return GPUS[gpu].first_cuda
    return max(known.first_cuda for known in GPUS.values()) if is_newer_than_known(gpu) else None


def driver_mismatch(gpu: Version, driver: Version | None) -> Mismatch | None:
    """`driver` is the newest CUDA that the driver supports, or None for any that suits the GPU."""
    if driver is None:
        return None
    if (first := first_driver(gpu)) and driver < first:
        return Mismatch(
            f"{gpu} GPUs need a driver for CUDA {first} or later, and this one is for CUDA "
            f"{driver}",
            f"Update the NVIDIA driver to one for CUDA {first} or later.",
        )
    if gpu < _TURING and driver > _LAST_BEFORE_TURING:
        return Mismatch(
            f"the last driver for {gpu} GPUs is R580, for CUDA {_LAST_BEFORE_TURING}, and this "
            f"one is for CUDA {driver}",
            "Keep their nodes on the R580 driver.",
        )
    return None

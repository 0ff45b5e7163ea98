"""Every GPU generation that the package knows, by compute capability."""

from typing import NamedTuple


class Version(NamedTuple):
    """A compute capability, or the version of a CUDA compiler or driver."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class Gpu(NamedTuple):
    examples: str
    shared_kib: int  # the most shared memory that one block can ask for
    first_cuda: Version


GPUS = {
    Version(5, 0): Gpu("Tesla M10", 48, Version(6, 0)),
    Version(5, 2): Gpu("Tesla M40", 48, Version(6, 5)),
    Version(5, 3): Gpu("Jetson Nano", 48, Version(7, 0)),
    Version(6, 0): Gpu("P100", 48, Version(8, 0)),
    Version(6, 1): Gpu("P40, GTX 10", 48, Version(8, 0)),
    Version(6, 2): Gpu("Jetson TX2", 48, Version(8, 0)),
    Version(7, 0): Gpu("V100", 96, Version(9, 0)),
    Version(7, 2): Gpu("Jetson Xavier", 96, Version(10, 0)),
    Version(7, 5): Gpu("T4, RTX 20", 64, Version(10, 0)),
    Version(8, 0): Gpu("A100, A30", 163, Version(11, 0)),
    Version(8, 6): Gpu("A40, A10, RTX 30", 99, Version(11, 1)),
    Version(8, 7): Gpu("Jetson Orin", 163, Version(11, 4)),
    Version(8, 8): Gpu("embedded Ampere", 99, Version(13, 0)),
    Version(8, 9): Gpu("L40S, L4, RTX 40", 99, Version(11, 8)),
    Version(9, 0): Gpu("H100, H200, GH200", 227, Version(11, 8)),
    Version(10, 0): Gpu("B200, GB200", 227, Version(12, 8)),
    Version(10, 1): Gpu("Thor, before CUDA 13", 227, Version(12, 8)),
    Version(10, 3): Gpu("B300, GB300", 227, Version(12, 9)),
    Version(11, 0): Gpu("Thor", 227, Version(13, 0)),
    Version(12, 0): Gpu("RTX 50, RTX PRO", 99, Version(12, 8)),
    Version(12, 1): Gpu("GB10", 99, Version(12, 9)),
}

# One chip, which CUDA 13 renumbered.
OTHER_NUMBER = {Version(10, 1): Version(11, 0), Version(11, 0): Version(10, 1)}

# NVIDIA does not promise that machine code carries over to or from these, even within a major
# version.
JETSONS = {Version(5, 3), Version(6, 2), Version(7, 2), Version(8, 7), Version(8, 8)}

_FIRST_OPEN_MAJOR = 10  # Blackwell and its successors still gain new minor versions
_FAR_FUTURE = 20  # from here on, "80.0" and the like are typing errors


def is_newer_than_known(gpu: Version) -> bool:
    """Whether a GPU that came after this table could have this number, as Rubin has 10.7."""
    return _FIRST_OPEN_MAJOR <= gpu.major < _FAR_FUTURE and all(
        known < gpu for known in GPUS if known.major == gpu.major
    )

"""A compile target, and the rules for which GPUs and drivers can load its code."""

import re
from dataclasses import dataclass

from evoformer.archs.gpus import GPUS, JETSONS, OTHER_NUMBER, Version

_NAME = re.compile(r"(sm|compute)_([1-9][0-9]?)([0-9])([af]?)")


@dataclass(frozen=True, order=True)
class Target:
    """Machine code (sm_80) or PTX (compute_80). Machine code sorts first, then oldest first."""

    is_ptx: bool
    capability: Version
    suffix: str = ""  # "a": this GPU alone; "f": this GPU's family

    @classmethod
    def from_name(cls, name: str) -> "Target":
        match = _NAME.fullmatch(name)
        if not match:
            raise ValueError(f"{name!r} is not a target such as sm_80 or compute_80")
        return cls(match[1] == "compute", Version(int(match[2]), int(match[3])), match[4])

    def __str__(self) -> str:
        major, minor = self.capability
        return f"{'compute' if self.is_ptx else 'sm'}_{major}{minor}{self.suffix}"

    def why_not_on(self, gpu: Version) -> str | None:
        """Why a GPU cannot load this code, or None if it can."""
        own = self.capability
        if gpu in (own, OTHER_NUMBER.get(own)):
            return None
        if self.is_ptx and not self.suffix:
            return None if gpu > own else f"is for {own} and later GPUs"
        if self.suffix == "a" or own in OTHER_NUMBER:
            return f"is for {own} GPUs alone"
        if gpu.major != own.major or gpu < own:
            return f"is for {own.major}.x GPUs" + (f" from {own} on" if own.minor else "")
        if gpu in OTHER_NUMBER:
            return f"is not for Thor ({gpu}), which is a family of its own"
        return None

    def loads_on(self, gpu: Version) -> bool:
        return self.why_not_on(gpu) is None

    def is_promised_on(self, gpu: Version) -> bool:
        """False for machine code that fits by number, but was made for or is given to a Jetson."""
        crosses = gpu != self.capability and not JETSONS.isdisjoint((gpu, self.capability))
        return self.loads_on(gpu) and (self.is_ptx or not crosses)

    def oldest_driver(self, compiler: Version) -> Version:
        """The CUDA version that a driver must support to load what `compiler` wrote."""
        if self.is_ptx:
            return compiler
        # Machine code works across a major CUDA version, once the driver knows the GPU.
        needs = [Version(compiler.major, 0)]
        if self.capability in GPUS:
            needs.append(GPUS[self.capability].first_cuda)
        if self.suffix == "f":
            needs.append(FIRST_CUDA_WITH_FAMILIES)
        return min(compiler, max(needs))


FIRST_CUDA_WITH_FAMILIES = Version(12, 9)

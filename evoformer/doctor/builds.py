"""Whether a build of torch or of JAX has code for a GPU."""

from dataclasses import dataclass, field

from evoformer.archs.gpus import Version
from evoformer.archs.targets import Target

FIRST_IN_CUDA_13 = Version(7, 5)


@dataclass(frozen=True)
class Build:
    version: str
    cuda: Version | None  # None in a build for the CPU or for ROCm
    targets: tuple[Target, ...] = field(hash=False)  # a survey hashes one for each node

    def why_not_on(self, gpu: Version, driver: Version | None) -> str | None:
        """`driver` is None for any that is new enough."""
        if self.cuda is None:
            return "is built without CUDA"
        fitting = [target for target in self.targets if target.loads_on(gpu)]
        if self.targets and not fitting:
            return f"has no code for {gpu} GPUs, only {', '.join(map(str, self.targets))}"
        if not self.targets and self.cuda.major >= 13 and gpu < FIRST_IN_CUDA_13:
            return f"has no code for {gpu} GPUs, which CUDA {self.cuda} cannot compile for"
        needs = [target.oldest_driver(self.cuda) for target in fitting]
        needed = min(needs, default=Version(self.cuda.major, 0))
        if driver and driver < needed:
            return f"needs a driver for CUDA {needed} or later, and this one is for CUDA {driver}"
        return None


def parse_build(version: str, cuda: str | None, targets: str) -> Build:
    compiler = Version(*map(int, cuda.split(".")[:2])) if cuda else None
    return Build(version, compiler, tuple(map(Target.from_name, targets.split())))

"""What the readers of cubins and of PTX both return."""

from dataclasses import dataclass, field

from evoformer.archs.gpus import Version
from evoformer.archs.targets import Target


@dataclass(frozen=True)
class Image:
    """A cubin or a PTX text, alone or as one slice of a fatbin."""

    target: Target
    compiler: Version | None = None  # for PTX, the first CUDA that has its ISA version
    kernels: dict[str, int] = field(default_factory=dict)  # bytes of machine code; 0 in PTX
    # The rest is known only of a fatbin's slices.
    fault: str | None = None  # why it could not be decoded
    compression: str | None = None
    is_intermediate: bool = False  # such as LTO IR: input for a linker, not for the driver

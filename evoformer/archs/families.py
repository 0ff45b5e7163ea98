"""The one table of GPU families. A family's GPUs run the same sources, with the same features."""

import enum
from typing import NamedTuple

from evoformer.archs.gpus import Version
from evoformer.archs.targets import Target


class Feature(enum.IntFlag):
    """What a module's code may use. csrc/common/features.h describes each."""

    MMA_M8N8K4 = 1 << 0
    MMA_M16N8K8 = 1 << 1
    MMA_M16N8K16 = 1 << 2
    MMA_TF32 = 1 << 3
    CP_ASYNC = 1 << 4
    LARGE_SHARED = 1 << 5
    WGMMA = 1 << 6
    TMA = 1 << 7
    DEPENDENT_LAUNCH = 1 << 8


class Family(NamedTuple):
    name: str  # manifests store it
    first_gpu: Version
    features: Feature
    # Later GPUs lack these features, so it serves only its first GPU's "a" target, such as sm_90a.
    is_arch_specific: bool = False

    def has(self, features: Feature) -> bool:
        return self.features & features == features

    def serves(self, target: Target) -> bool:
        if self.is_arch_specific:
            return target == Target(False, self.first_gpu, "a")
        return target.capability >= self.first_gpu


_AMPERE = Feature.MMA_M16N8K16 | Feature.MMA_TF32 | Feature.CP_ASYNC | Feature.LARGE_SHARED
_HOPPER = _AMPERE | Feature.WGMMA | Feature.TMA | Feature.DEPENDENT_LAUNCH

# A target is built in the last family that serves it, and a GPU prefers a later family's module.
_TABLE = (
    Family("generic", Version(5, 0), Feature(0)),
    Family("sm70", Version(7, 0), Feature.MMA_M8N8K4),
    Family("sm75", Version(7, 5), Feature.MMA_M16N8K8),
    Family("sm80", Version(8, 0), _AMPERE),
    Family("sm90", Version(9, 0), _HOPPER, is_arch_specific=True),
)

FAMILIES = {family.name: family for family in _TABLE}


def family_of(target: Target) -> Family:
    return next(family for family in reversed(_TABLE) if family.serves(target))


def has_arch_specific_family(gpu: Version) -> bool:
    return any(family.is_arch_specific and family.first_gpu == gpu for family in _TABLE)

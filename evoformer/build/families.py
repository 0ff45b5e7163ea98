"""The contract with csrc/, as data: what each module holds and how it is compiled."""

from dataclasses import dataclass

from evoformer.archs.gpus import Version
from evoformer.archs.targets import Target


@dataclass(frozen=True)
class UnitSource:
    """How to compile one file of a module, and the kernels that must be found in it."""

    name: str
    source: str  # relative to csrc/
    kernels: tuple[str, ...]
    defines: tuple[str, ...] = ()
    declares_shared_bytes: bool = True  # each kernel K has a constant named K_shared_bytes


WIDTHS = (16, 32, 64, 128)
PASSES = ("forward", "backward_queries", "backward_keys")


def _attention_units(
    folder: str, *types: str, suffix: str = "", defines: tuple[str, ...] = ()
) -> list[UnitSource]:
    return [
        UnitSource(
            name=(name := f"{element}_d{width}{suffix}"),
            source=f"kernels/{folder}/kernels.cu",
            kernels=tuple(f"evoformer_{step}_{name}" for step in PASSES),
            defines=(f"EVO_UNIT={name}", f"EVO_TYPE={element}", f"EVO_WIDTH={width}", *defines),
        )
        for element in types
        for width in WIDTHS
    ]


_STAGING = UnitSource(
    name="staging",
    source="kernels/staging.cu",
    kernels=("evoformer_stage", "evoformer_gather_dbias"),
    declares_shared_bytes=False,
)

_SM80 = [
    _STAGING,
    *_attention_units("sm80", "f16", "bf16", "f32", "tf32"),
    *_attention_units("sm80", "f16", "bf16", suffix="_single", defines=("EVO_SINGLE=true",)),
]

UNITS = {
    "generic": [_STAGING, *_attention_units("generic", "f16", "bf16", "f32")],
    "sm70": [_STAGING, *_attention_units("sm70", "f16", "bf16", "f32")],
    "sm75": [_STAGING, *_attention_units("sm75", "f16", "bf16", "f32")],
    "sm80": _SM80,
    "sm90": [*_SM80, *_attention_units("sm90", "f16", "bf16", suffix="_tma")],
}

# The first compute capability that each family serves. sm90 serves sm_90a alone.
_FIRST_GPU = {
    "sm80": Version(8, 0),
    "sm75": Version(7, 5),
    "sm70": Version(7, 0),
    "generic": Version(5, 0),
}


def family_of(target: Target) -> str:
    if str(target) == "sm_90a":
        return "sm90"
    return next(family for family, first in _FIRST_GPU.items() if target.capability >= first)


NVRTC_OPTIONS = ("-std=c++17", "-default-device")

ABI_FOLDERS = ("include", "common")
ABI_HEADER = "include/evoformer.h"

LAUNCHER_SOURCES = "launcher/*.cpp"
LAUNCHER_OPTIONS = (
    *("-std=c++17", "-O2", "-fPIC", "-shared", "-fvisibility=hidden"),
    *("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"),
)
# --as-needed drops the libstdc++ that a C++ driver adds unasked.
LAUNCHER_LIBRARIES = ("-Wl,--as-needed", "-ldl", "-lpthread")

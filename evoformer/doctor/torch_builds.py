"""Reads the build of torch on disk, and says which to install for a GPU that it lacks."""

import importlib.util
import mmap
import re
from pathlib import Path

from evoformer.archs.gpus import Version
from evoformer.doctor.builds import Build, parse_build

# The constant that torch._C._cuda_getArchFlags() returns.
_ARCH_FLAGS = re.compile(rb"(sm_(?<=\0sm_)[1-9]\d\d?[af]?(?: (?:sm|compute)_[1-9]\d\d?[af]?)*)\0")

# PyPI's wheels for x86_64, newest first. `evoformer audit` read these lists from the wheels.
_PUBLISHED = (
    parse_build("2.14.1", "13.0", "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"),
    parse_build("2.10.0", "12.8", "sm_70 sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"),
    parse_build("2.7.1", "12.6", "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"),
)


def torch_on_disk() -> Build | None:
    """Reads torch's files, since importing it takes seconds. None if there is none to be read."""
    try:
        spec = importlib.util.find_spec("torch")
        if not spec or not spec.origin:
            return None
        folder = Path(spec.origin).parent
        source = (folder / "version.py").read_text(errors="replace")
    except (OSError, ValueError):
        return None
    version = re.search(r"(?m)^__version__\b.*= *['\"]([\w.+-]+)", source)
    cuda = re.search(r"(?m)^cuda\b.*= *['\"](\d+\.\d+)", source)
    if not version:
        return None
    targets = _arch_flags(folder / "lib" / "libtorch_python.so") if cuda else ""
    return parse_build(version[1], cuda[1] if cuda else None, targets)


def _arch_flags(library: Path) -> str:
    try:
        with library.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as image:
            found: list[bytes] = _ARCH_FLAGS.findall(image)
    except (OSError, ValueError):  # the second is for an empty file
        return ""
    return max(found, key=len, default=b"").decode()


def recommend(gpus: list[Version], driver: Version | None, cpu_type: str) -> str:
    """A cure that serves all of `gpus` at once."""
    names = " and ".join(map(str, sorted(set(gpus))))
    if cpu_type == "x86_64":
        for build in _PUBLISHED:
            if not any(build.why_not_on(gpu, driver) for gpu in gpus):
                return (
                    f"Install PyPI's build for CUDA {build.cuda}, which has code for {names}: "
                    f"pip install --force-reinstall torch=={build.version}"
                )
    archs = ";".join(map(str, sorted(set(gpus))))
    built_for = f"is built for CUDA {driver} or older and " if driver else ""
    return (
        f"Install a torch that {built_for}has code for {names}, "
        f"from https://pytorch.org/get-started or from source with TORCH_CUDA_ARCH_LIST='{archs}'."
    )

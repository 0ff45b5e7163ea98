"""Finds the build's tools: NVRTC, the host's C++ compiler and ninja."""

import os
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from evoformer.archs.gpus import Version
from evoformer.build.nvrtc import Nvrtc
from evoformer.errors import BuildError

OLDEST_NVRTC = Version(12, 1)

_TOOLKIT_FOLDERS = ("lib64", "lib", "targets/*/lib", "lib/*-linux-gnu", "")
_PACKAGE_FOLDERS = ("nvidia/cuda_nvrtc/lib", "nvidia/cu13/lib")  # CUDA 12 reaches more GPUs
_GET_NVRTC = (
    "Run `pip install nvidia-cuda-nvrtc-cu12==12.9.86` and leave EVOFORMER_CUDA_HOME unset, or set "
    f"it to a CUDA toolkit of version {OLDEST_NVRTC} or later."
)


@dataclass(frozen=True)
class DeviceCompiler:
    library: Path
    version: Version
    gpus: frozenset[Version]


@dataclass(frozen=True)
class HostCompiler:
    command: list[str]
    version: str
    flags: list[str]
    link_flags: list[str]


def find_device_compiler() -> DeviceCompiler:
    library = _find_nvrtc()
    try:
        nvrtc = Nvrtc(library)
        version = Version(*nvrtc.version())
        if version < OLDEST_NVRTC:
            raise BuildError(f"{library} is NVRTC {version}, which is too old. {_GET_NVRTC}")
        gpus = frozenset(Version(*divmod(arch, 10)) for arch in nvrtc.supported_archs())
    except (OSError, AttributeError) as error:
        raise BuildError(f"Cannot use {library}: {error}. {_GET_NVRTC}") from None
    return DeviceCompiler(library, version, gpus)


def _find_nvrtc() -> Path:
    if home := os.environ.get("EVOFORMER_CUDA_HOME"):
        places = [(home, folder) for folder in _TOOLKIT_FOLDERS]
        absent = f"EVOFORMER_CUDA_HOME is {home}, but there is no libnvrtc.so.* in its lib folders."
    else:
        places = [(root, folder) for folder in _PACKAGE_FOLDERS for root in sys.path]
        absent = "NVRTC, the CUDA compiler that this build uses, is not installed."
    for root, folder in places:
        if found := sorted(Path(root).glob(os.path.join(folder, "libnvrtc.so.*"))):
            return found[0].absolute()
    raise BuildError(f"{absent} {_GET_NVRTC}")


def find_host_compiler() -> HostCompiler:
    command = _words("CXX") or [next(filter(shutil.which, ("c++", "g++", "clang++")), "c++")]
    try:
        answer = subprocess.run([*command, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        raise BuildError(
            f"The launcher needs a C++17 compiler, but `{shlex.join(command)}` does not run. "
            "Install g++, or name a compiler in CXX."
        ) from None
    if os.sep in command[0]:
        command[0] = os.path.abspath(command[0])  # ninja runs it from the build folder
    version = answer.stdout.partition("\n")[0]
    return HostCompiler(command, version, _words("CXXFLAGS"), _words("LDFLAGS"))


def find_ninja() -> str:
    # Beside the interpreter is where pip puts it in an environment that was never activated.
    found = shutil.which("ninja", path=Path(sys.executable).parent) or shutil.which("ninja")
    if not found:
        raise BuildError("The build needs ninja, which is not on PATH. Run `pip install ninja`.")
    return os.path.abspath(found)


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(f"Cannot read {variable}: {error}. Check its quoting.") from None

"""Reads ci/matrix.toml."""

import tomllib
from dataclasses import dataclass
from pathlib import Path

from evoformer import __version__

ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Cpu:
    runner: str
    platform: str
    base_image: str


@dataclass(frozen=True)
class Toolchain:
    foss: str
    pytorch: str
    cuda: str


@dataclass(frozen=True)
class Torch:
    python: str
    build: str
    numpy: str = "numpy"
    gate: bool = False


@dataclass(frozen=True)
class Jax:
    python: str
    packages: list[str]
    gate: bool = False


@dataclass(frozen=True)
class Matrix:
    targets: list[str]
    nvrtc: str
    oldest_nvrtc: str
    glibc: str
    max_wheel_bytes: int
    cpus: dict[str, Cpu]
    toolkits: dict[str, str]
    easybuild: list[Toolchain]
    torches: dict[str, Torch]
    jaxes: dict[str, Jax]

    @property
    def archs(self) -> str:
        return ";".join(self.targets)


def load_matrix() -> Matrix:
    data = tomllib.loads((ROOT / "ci/matrix.toml").read_text())
    data["cpus"] = {name: Cpu(**entry) for name, entry in data["cpus"].items()}
    data["easybuild"] = [Toolchain(**entry) for entry in data["easybuild"]]
    data["torches"] = {name: Torch(**entry) for name, entry in data["torches"].items()}
    data["jaxes"] = {name: Jax(**entry) for name, entry in data["jaxes"].items()}
    return Matrix(**data)


def project_version() -> str:
    return __version__

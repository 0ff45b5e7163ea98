"""Builds the builder image, and runs commands in it with no network."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ci.release import ReleaseError
from ci.release.matrix import ROOT
from evoformer.build import unit_cache

_ENGINES = ("podman", "docker")


def find_engine() -> str:
    chosen = os.environ.get("CONTAINER_ENGINE")
    if chosen and chosen not in _ENGINES:
        raise ReleaseError(f"CONTAINER_ENGINE is {chosen!r}. Set it to podman or docker.")
    candidates = [chosen] if chosen else _ENGINES
    if not (found := next(filter(shutil.which, candidates), None)):
        raise ReleaseError(f"This step needs {' or '.join(candidates)} on PATH. Install it.")
    return found


def run(
    command: Sequence[str | Path], cwd: Path = ROOT, environment: Mapping[str, str] | None = None
) -> None:
    words = list(map(str, command))
    if status := subprocess.run(words, cwd=cwd, env=environment, check=False).returncode:
        raise ReleaseError(f"This failed with status {status}; see above: {shlex.join(words)}")


@dataclass(frozen=True)
class Builder:
    engine: str
    image: str
    platform: str

    def build(self, base_image: str) -> None:
        folder = ROOT / "containers"
        command: list[str | Path] = [
            *(self.engine, "build", "--quiet", f"--platform={self.platform}"),
            *(f"--build-arg=BASE_IMAGE={base_image}", f"--tag={self.image}"),
            *("--file", folder / "builder.Containerfile", folder),
        ]
        try:
            run(command)
        except ReleaseError as error:
            raise ReleaseError(
                f"{error}\nIf the base image is out of reach, name another with --base-image. If "
                f"this machine cannot run {self.platform}, register qemu or use --cross."
            ) from None

    def run(
        self, command: Sequence[str], source: Path, work: Path, use_unit_cache: bool = False
    ) -> None:
        """Runs in /source, which is read-only. `work` appears as /out."""
        cache = []
        if use_unit_cache and (folder := unit_cache.folder()):
            folder.mkdir(parents=True, exist_ok=True)
            cache = [f"--volume={folder.resolve()}:/units", f"--env={unit_cache.VARIABLE}=/units"]
        # Docker's root would own the results. Rootless podman's root is already the caller.
        user = [f"--user={os.getuid()}:{os.getgid()}"] if self.engine == "docker" else []
        run(
            [
                *(self.engine, "run", "--rm", "--network=none", f"--platform={self.platform}"),
                *("--pull=never", "--security-opt=label=disable", *user),
                *(f"--volume={source}:/source:ro", f"--volume={work}:/out", *cache),
                *("--env=HOME=/tmp", f"--env=MAX_JOBS={os.environ.get('MAX_JOBS', '')}"),
                *(self.image, *command),
            ]
        )

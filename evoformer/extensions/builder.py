"""Runs pip on the source, with our nvcc in front of the site's, and keeps what it finishes."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from evoformer.archs.targets import Target
from evoformer.audit.policy import listed
from evoformer.errors import BuildError
from evoformer.extensions import failures, source, variables
from evoformer.extensions.place import Place
from evoformer.extensions.source import Source
from evoformer.extensions.standalone import nvcc
from evoformer.extensions.toolchain import Toolchain

_PIP_OPTIONS = (
    *("--verbose", "--no-deps", "--no-build-isolation", "--no-binary=:all:", "--no-cache-dir"),
    *("--no-input", "--disable-pip-version-check"),
)
# Inherited variables that can change a build. The rest differ from one job to the next.
_SHAPES_A_BUILD = re.compile(
    r"(?!SLURM|PBS|CUDA_VISIBLE|CMAKE_BUILD_PARALLEL)"
    r"(CC|CXX|.*(FLAGS|CMAKE|CUDA|NVCC|CUTLASS|BUILD|FORCE|ARCH).*)"
)
_QUIET_SECONDS = 60


class Compiled(NamedTuple):
    """One call of nvcc."""

    file: str
    targets: list[str]
    is_for_one_architecture: bool
    is_cut_short: bool


class Build(NamedTuple):
    targets: tuple[Target, ...]
    wheel: Path
    log: Path
    compiled: list[Compiled]


@dataclass(frozen=True)
class Builder:
    place: Place
    toolchain: Toolchain
    work: Path
    lock: int  # the descriptor that holds `work` for us
    jobs: int
    say: Callable[[str], None]

    def identify(
        self, origin: Source, targets: Sequence[Target], given: Mapping[str, str]
    ) -> Source:
        report, log = self.work / "report.json", self.work / "logs/source.log"
        options = ["install", "--dry-run", "--ignore-installed", f"--report={report}"]
        if not self._pip(options, origin, targets, variables.expand(given, targets), log):
            raise BuildError(failures.of_pip(f"pip cannot read {origin.text}", log, self.toolchain))
        return source.pinned(origin, json.loads(report.read_text()))

    def build(self, origin: Source, targets: tuple[Target, ...], given: Mapping[str, str]) -> Build:
        gpus = sorted({target.capability for target in targets})
        values = variables.expand(given, targets)
        folder = self.work / "builds" / self._key(origin, targets, values)
        log = self.work / "logs" / f"{'-'.join(map(str, gpus))}.log"
        if folder.exists():
            self.say(f"Keeping the finished build for {listed(gpus)}")
        else:
            self.say(f"Building for {listed(gpus)}. Its log is {log}")
            unfinished = self.work / "unfinished"
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir()
            if not self._pip(["wheel", f"--wheel-dir={unfinished}"], origin, targets, values, log):
                cause = f"the build of {origin.name} for {listed(gpus)} failed"
                raise BuildError(failures.of_pip(cause, log, self.toolchain))
            self._calls.rename(unfinished / self._calls.name)
            folder.parent.mkdir(exist_ok=True)
            unfinished.rename(folder)
        return Build(targets, next(folder.glob("*.whl")), log, _read(folder / self._calls.name))

    @property
    def _calls(self) -> Path:
        return self.work / "calls.jsonl"

    def _key(self, origin: Source, targets: Sequence[Target], values: dict[str, str]) -> str:
        tools = self.toolchain
        inherited = {n: v for n, v in tools.environment.items() if _SHAPES_A_BUILD.fullmatch(n)}
        facts = (
            *(origin.identity, targets, sorted((inherited | values).items()), self.place.image),
            *(tools.nvcc, tools.cuda, tools.python, tools.python_version, tools.torch, tools.cpu),
        )
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]

    def _pip(
        self,
        options: list[str],
        origin: Source,
        targets: Sequence[Target],
        values: dict[str, str],
        log: Path,
    ) -> bool:
        pip = [self.toolchain.python, "-m", "pip", *options, *_PIP_OPTIONS]
        pip.append(source.fresh(origin, self.work / "tree"))
        command = self.place.command(self._aim_nvcc(targets, values), pip)
        self._calls.write_text("")
        log.parent.mkdir(exist_ok=True)
        log.write_text(f"$ {shlex.join(command)}\n", errors="replace")
        with (
            log.open("ab") as output,
            subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                # If only we are killed, pip still writes here, and a second command must not.
                pass_fds=() if self.place.image else (self.lock,),
            ) as process,
        ):
            try:
                return self._follow(process) == 0
            finally:
                process.terminate()

    def _aim_nvcc(self, targets: Sequence[Target], values: dict[str, str]) -> dict[str, str]:
        """Tells our nvcc the list, and returns the variables that lead each builder to it."""
        tools = self.toolchain
        inherited = tools.environment | values
        names = " ".join(map(str, targets))
        appended = [target.as_option() for target in nvcc.targets_in(names)]
        settings = {
            "nvcc": tools.nvcc,
            "prefix": str(tools.prefix),
            "targets": names,
            "appended": appended,
            "jobs": self.jobs,
            "calls": str(self._calls),
        }
        tools.write_nvcc(settings)
        homes = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDAToolkit_ROOT", "CUDA_BIN_PATH")
        # ninja and CMake are often installed beside a Python that has not been activated.
        folders = [
            tools.mirror / "bin",
            inherited.get("PATH", os.defpath),
            Path(tools.python).parent,
        ]
        return {
            "MAX_JOBS": str(self.jobs),
            "CMAKE_BUILD_PARALLEL_LEVEL": str(self.jobs),
            "PYTHONHASHSEED": "0",  # some setup.py list a set, and each build must agree
            **values,
            **dict.fromkeys(homes, str(tools.mirror)),
            **dict.fromkeys(("CUDACXX", "NVCC", "PYTORCH_NVCC"), str(tools.mirror / "bin/nvcc")),
            "PATH": os.pathsep.join(map(str, folders)),
            # A call by nvcc's absolute path passes ours by, but still gains the list.
            "NVCC_APPEND_FLAGS": " ".join([inherited.get("NVCC_APPEND_FLAGS", ""), *appended]),
        }

    def _follow(self, process: subprocess.Popen[bytes]) -> int:
        start = spoken = time.monotonic()
        shown = 0
        while True:
            try:
                status = process.wait(timeout=1)
            except subprocess.TimeoutExpired:
                status = None
            now, compiled = time.monotonic(), _read(self._calls)
            lines = [f"compiled {call.file}" for call in compiled[shown:]]
            for line in lines or ["still building"] * (now - spoken > _QUIET_SECONDS):
                minutes, seconds = divmod(int(now - start), 60)
                self.say(f"  {minutes:3d}:{seconds:02d}  {line}")
                spoken = now
            shown = len(compiled)
            if status is not None:
                return status


def _read(calls: Path) -> list[Compiled]:
    whole_lines = calls.read_text().split("\n")[:-1]
    return [Compiled(**json.loads(line)) for line in whole_lines]

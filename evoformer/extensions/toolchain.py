"""The Python and the CUDA toolkit that build, and whether they can build a list."""

import json
import shlex
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from evoformer.archs.gpus import GPUS, OTHER_NUMBER, Version
from evoformer.archs.parser import GpuList
from evoformer.archs.targets import FIRST_CUDA_WITH_FAMILIES, Target
from evoformer.errors import BuildError
from evoformer.extensions.place import Place

STANDALONE = Path(__file__).with_name("standalone")
_FIRST_PIP_WITH_REPORTS = (22, 2)
_FIRST_CUDA_WITH_SUFFIXES = Version(12, 0)


@dataclass(frozen=True)
class Toolchain:
    nvcc: str
    root: str
    cuda: Version
    codes: list[str]  # such as sm_80
    python: str
    python_version: str
    cpu: str
    pip: str
    torch: str
    cutlass: str  # the headers of the Python's nvidia-cutlass, if it has that
    environment: dict[str, str]
    prefix: Path  # the toolkit's mirror is at its own path under this folder

    @property
    def mirror(self) -> Path:
        return Path(f"{self.prefix}{self.root}")

    def write_nvcc(self, settings: Mapping[str, object]) -> None:
        """Each list gives another script, so that ccache in front of it never mixes two builds."""
        path, script = self.prefix.with_name("tools") / "nvcc.json", self.mirror / "bin/nvcc"
        path.write_text(json.dumps(settings))
        words = shlex.join([self.python, "-I", "-S", str(path.with_suffix(".py")), str(path)])
        script.write_text(f'#!/bin/sh\n# {settings["targets"]}\nexec {words} "$@"\n')
        script.chmod(0o755)

    def targets_for(self, wanted: GpuList) -> tuple[Target, ...]:
        """The list as this nvcc spells it. Raises now what the audit would after the build."""
        if others := sorted(pair for pair in wanted.cpus if pair[1] != self.cpu):
            gpu, cpu = others[0]
            raise BuildError(
                f"the nodes with {gpu} have {cpu} CPUs, and this builds for {self.cpu}. Leave them "
                "out of the list, and build their wheel on one of them."
            )
        for gpu in wanted.gpus:
            if not any(t.capability == gpu and not t.is_ptx for t in wanted.targets):
                raise BuildError(
                    f"the list has only PTX for {gpu}, which the audit refuses. Write '{gpu}+PTX'."
                )
        return tuple(sorted(set(map(self._spelt, wanted.targets))))

    def _spelt(self, target: Target) -> Target:
        gpu = target.capability
        known = {Target.from_name(code).capability for code in self.codes}
        if gpu not in known and OTHER_NUMBER.get(gpu) in known:
            return replace(target, capability=OTHER_NUMBER[gpu])
        lacks_family = target.suffix == "f" and self.cuda < FIRST_CUDA_WITH_FAMILIES
        if gpu in known and not lacks_family:
            return replace(target, suffix="") if self.cuda < _FIRST_CUDA_WITH_SUFFIXES else target
        if lacks_family:
            needed = f"CUDA {FIRST_CUDA_WITH_FAMILIES} or later"
        elif known and gpu < min(known):
            needed = "CUDA 12" if gpu in GPUS else "an older CUDA"
        else:
            needed = f"CUDA {GPUS[gpu].first_cuda} or later" if gpu in GPUS else "a newer CUDA"
        products = f" ({GPUS[gpu].examples})" if gpu in GPUS else ""
        raise BuildError(
            f"{self.nvcc}, of CUDA {self.cuda}, cannot compile for {gpu}{target.suffix}{products}. "
            f"Set CUDA_HOME to {needed}, with a torch to match, or take {gpu} out of the list."
        )


def prepare(place: Place, work: Path, given: Mapping[str, str]) -> Toolchain:
    """Finds the toolkit, and makes a mirror of it with room for our nvcc."""
    tools, prefix = work / "tools", work / "toolkit"
    for folder in tools, prefix:
        shutil.rmtree(folder, ignore_errors=True)
    tools.mkdir()
    for name in "probe.py", "nvcc.py":
        shutil.copyfile(STANDALONE / name, tools / name)
    answer = tools / "answer.json"
    command = place.command(given, [place.python, *map(str, (tools / "probe.py", answer, prefix))])
    probe = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if probe.returncode or not answer.exists():
        where = f"in {place.image}: " if place.image else ""
        said = probe.stderr.strip() or f"{place.python} gave no answer. Name a Python in --python."
        raise BuildError(f"{where}{said}")
    facts = json.loads(answer.read_text())
    answer.unlink()  # an environment can hold secrets
    found = Toolchain(**facts | {"cuda": Version(*facts["cuda"])}, prefix=prefix)
    if not found.pip or tuple(map(int, found.pip.split(".")[:2])) < _FIRST_PIP_WITH_REPORTS:
        raise BuildError(
            f"{found.python} needs pip 22.2 or later. Run `{found.python} -m ensurepip`, then "
            f"`{found.python} -m pip install --upgrade pip`."
        )
    return found

"""The compiler commands of a build, each with a key: a hash of all that decides its output.

So content decides what is rebuilt, not time stamps, which checkouts and sdists make unreliable.
"""

import hashlib
import json
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from evoformer._ops.op import UnitSource
from evoformer.build import nvrtc, options, receipt
from evoformer.build.plan import ModulePlan
from evoformer.build.sources import Sources
from evoformer.build.toolchain import DeviceCompiler, HostCompiler
from evoformer.runtime.manifest import LAUNCHER_NAME

BARE_PYTHON = (sys.executable, "-I", "-S")


@dataclass(frozen=True)
class Step:
    """Its paths are relative to the build folder, where its command runs."""

    label: str
    command: tuple[str, ...]
    outputs: tuple[str, ...]
    key: str
    subject: str  # these three are for the message if the compiler crashes
    compiler: str
    other_compiler: str

    @property
    def receipt(self) -> str:
        return str(Path(self.outputs[0]).with_suffix(".receipt"))

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.outputs, self.receipt)

    def is_done(self, build_dir: Path) -> bool:
        outputs = [build_dir / name for name in self.outputs]
        return receipt.vouches_for(build_dir / self.receipt, self.key, outputs)


def unit_stem(module: ModulePlan, unit: UnitSource) -> str:
    """Where a unit's .cubin, .ptx and .log lie in the build folder. sm_80 and compute_80 share."""
    return f"{module.arch}/{unit.name}"


def unit_steps(plan: list[ModulePlan], sources: Sources, device: DeviceCompiler) -> list[Step]:
    builtins = device.library.parent.glob(nvrtc.BUILTINS)
    tools = sorted({_hash_tool(path) for path in (device.library, *builtins, Path(nvrtc.__file__))})
    steps = {}
    for module in plan:
        for unit in module.units:
            stem = unit_stem(module, unit)
            files = [unit.source, *sources.headers_of(unit.source)]
            flags = [*options.NVRTC_OPTIONS, f"-arch={module.arch}"]
            flags += [f"-D{define}" for define in unit.defines]
            arguments = [stem, *files, *(f"--option={flag}" for flag in flags)]
            steps[stem] = Step(
                label=f"{module.arch} {unit.name}",
                command=(*BARE_PYTHON, nvrtc.__file__, str(device.library), *arguments),
                outputs=tuple(f"{stem}.{kind}" for kind in ("cubin", "ptx", "log")),
                # No tool's path is in it: pip moves them on every isolated build.
                key=_key(arguments, sources.hash(files), tools),
                subject=f"the unit {unit.name} for {module.arch} (csrc/{unit.source})",
                compiler=f"NVRTC {device.version}",
                other_compiler="Point EVOFORMER_CUDA_HOME at another version of the toolkit",
            )
    return list(steps.values())


def launcher_step(sources: Sources, host: HostCompiler, build_dir: Path) -> Step:
    command = (
        *(*host.command, *options.LAUNCHER_OPTIONS, *host.flags),
        *("-Icsrc", f'-DEVO_ABI_HASH="{sources.abi_hash}"'),
        *(f"csrc/{name}" for name in sources.host_files),
        *("-o", LAUNCHER_NAME, *host.link_flags, *options.LAUNCHER_LIBRARIES),
        f"-fdebug-prefix-map={build_dir.resolve()}=.",
    )
    return Step(
        label="launcher",
        command=command,
        outputs=(LAUNCHER_NAME,),
        key=_key(command, sources.source_hash, host.version),
        subject="the launcher",
        compiler=host.version,
        other_compiler="Name another compiler in CXX",
    )


def _key(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _hash_tool(path: Path) -> str:
    """By content, since NVRTC reports no patch level."""
    status = path.stat()
    return _hash_once(path.resolve(), status.st_size, status.st_ctime_ns)


@cache
def _hash_once(path: Path, *stamp: int) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()

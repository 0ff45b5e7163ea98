"""Checks the compilers' output against the plan. What ships is exactly the bytes checked here."""

import hashlib
import re
from pathlib import Path

from evoformer._binary import cubin, ptx
from evoformer._binary.elf import Elf
from evoformer._binary.limits import Unreadable
from evoformer._binary.sources import Memory
from evoformer._ops.op import UnitSource
from evoformer._ops.registry import kernel_sets
from evoformer.archs.gpus import GPUS, Version
from evoformer.archs.targets import Target
from evoformer.build import options
from evoformer.build.plan import ModulePlan
from evoformer.build.ptxas_log import read_assembler_log
from evoformer.build.sources import Sources
from evoformer.build.steps import unit_stem
from evoformer.errors import BuildError
from evoformer.runtime.manifest import LAUNCHER_NAME, Kernel, Module, Unit


def smallest_gpu(target: Target) -> Version:
    """Of the GPUs that can load a target, the one with the least shared memory."""
    return min(filter(target.loads_on, GPUS), key=lambda gpu: GPUS[gpu].shared_kib)


def read_modules(
    plan: list[ModulePlan], compiler: Version, build_dir: Path
) -> tuple[list[Module], dict[str, bytes]]:
    """The modules, and their files by name. Reports every fault at once."""
    modules, files, faults = [], {}, []
    for module in plan:
        units = {}
        for unit in module.units:
            file = f"{module.target}/{unit.name}.{'ptx' if module.target.is_ptx else 'cubin'}"
            stem = build_dir / unit_stem(module, unit)
            try:
                files[file], kernels = _read_unit(module.target, unit, stem)
                units[unit.name] = Unit(file, hashlib.sha256(files[file]).hexdigest(), kernels)
            except (Unreadable, ValueError, OSError) as error:
                faults.append(f"  {file}: {error}")
        modules.append(Module(str(module.target), module.family, compiler, units))
    if faults:
        cure = "Mend the kernels in csrc/. If they are unchanged, try another NVRTC."
        raise BuildError("\n".join(["The compiled modules failed their checks:", *faults, cure]))
    return modules, files


def read_launcher(sources: Sources, build_dir: Path) -> bytes:
    """Reads the library without loading it, since it may be for another CPU type."""
    path = build_dir / LAUNCHER_NAME
    image = path.read_bytes()
    declared = re.findall(
        r"^EVO_API [^(]*?(\w+)\(", sources.files[options.ABI_HEADER].decode(), re.M
    )
    problems = [problem for kernels in kernel_sets() for problem in kernels.problems]
    declared += [f"evo_{verb}_{problem.step}" for problem in problems for verb in ("plan", "facts")]
    try:
        exported = {symbol.name for symbol in Elf(image).symbols(dynamic=True) if symbol.section}
        if missing := sorted(set(declared) - exported):
            raise ValueError(f"it does not export {', '.join(missing)}")
        if sources.abi_hash.encode() not in image:
            raise ValueError("it does not hold the ABI hash of these sources")
    except (Unreadable, ValueError) as error:
        raise BuildError(
            f"{path} failed its check: {error}. Check CXX and its flags, delete it and retry."
        ) from None
    return image


def _read_unit(target: Target, unit: UnitSource, stem: Path) -> tuple[bytes, dict[str, Kernel]]:
    data = text = stem.with_suffix(".ptx").read_bytes()
    if target.is_ptx:
        image, constants = ptx.read_ptx(text), ptx.read_constants(text)
    else:
        data = stem.with_suffix(".cubin").read_bytes()
        image, constants = cubin.read_cubin(Memory(data)), cubin.read_constants(Memory(data))
    held = {name for name, code_bytes in image.kernels.items() if code_bytes or target.is_ptx}
    if image.target.capability != target.capability:
        raise ValueError(f"it holds code for {image.target.capability}")
    if missing := sorted(set(unit.kernels) - held):
        raise ValueError(f"it lacks {', '.join(missing)}")
    if extra := sorted(held - set(unit.kernels)):
        raise ValueError(
            f"it holds {', '.join(extra)}, which its folder in evoformer/_ops does not list"
        )

    writers = ptx.kernels_that_write(text)
    reports = read_assembler_log(stem.with_suffix(".log").read_text(errors="replace"))
    gpu = smallest_gpu(target)
    kernels = {}
    for name in unit.kernels:
        if name not in writers:
            raise ValueError(f"{name} compiled to nothing: it never writes to global memory")
        if unit.declares_shared_bytes and f"{name}_shared_bytes" not in constants:
            raise ValueError(f"it lacks the constant {name}_shared_bytes")
        if name not in reports:
            raise ValueError(f"the assembler gave no report on {name}")
        report = reports[name]
        shared = report.static_shared_bytes + constants.get(f"{name}_shared_bytes", 0)
        if shared > (limit := GPUS[gpu].shared_kib * 1024):
            raise ValueError(
                f"{name} needs {shared} bytes of shared memory, but {gpu} GPUs "
                f"({GPUS[gpu].examples}) can load {target} and allow {limit}"
            )
        kernels[name] = Kernel(shared, report.registers, report.spill_bytes)
    return data, kernels

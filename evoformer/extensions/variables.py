"""The variables of a build: the user's, and those that popular packages are known to need."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from evoformer.archs.targets import Target
from evoformer.errors import BuildError
from evoformer.extensions.toolchain import Toolchain

_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
_FOR_EACH_GPU = {"sm", "cc"}
_PLACEHOLDERS = {*_FOR_EACH_GPU, "sm_list", "cc_list"}


class Known(NamedTuple):
    variables: Mapping[str, str] = {}
    if_no_kernels: str = ""  # the cure
    before: tuple[int, ...] | None = None  # the first version that it is not for
    needs_cutlass: bool = False


_FORCE_CUDA = Known({"FORCE_CUDA": "1"})
_DEEPSPEED = Known(
    # With no GPU in sight, it would build for the CPU.
    {"DS_ACCELERATOR": "cuda", "DS_BUILD_EVOFORMER_ATTN": "1"},
    needs_cutlass=True,
)
_KNOWN: dict[str, Sequence[Known]] = {
    "causal-conv1d": [Known({"CAUSAL_CONV1D_FORCE_BUILD": "TRUE"})],
    "deepspeed": [
        Known(_DEEPSPEED.variables, "Set CUTLASS_PATH, or build 0.18.5 or later.", (0, 18, 5)),
        _DEEPSPEED._replace(
            variables={**_DEEPSPEED.variables, "DS_EVOFORMER_GPU_ARCH": "{sm}"}, before=(0, 18, 8)
        ),
        _DEEPSPEED,
    ],
    "flash-attn": [
        Known({"FLASH_ATTENTION_FORCE_BUILD": "TRUE", "FLASH_ATTN_CUDA_ARCHS": "{sm_list}"})
    ],
    "mamba-ssm": [Known({"MAMBA_FORCE_BUILD": "TRUE"})],
    "openfold": [
        Known({}, "OpenFold builds a CPU stub where it sees no GPU. Build on a GPU node.")
    ],
    **{f"torch-{name}": [_FORCE_CUDA] for name in ("cluster", "scatter", "sparse", "spline-conv")},
    "xformers": [_FORCE_CUDA],
}


def known_for(name: str, version: str) -> Known:
    release = tuple(map(int, re.findall(r"\d+", version)[:3]))
    entries = _KNOWN.get(re.sub(r"[-_.]+", "-", name.lower()), ())
    return next((one for one in entries if not one.before or release < one.before), Known())


def parse(settings: Iterable[str]) -> dict[str, str]:
    variables = {}
    for setting in settings:
        name, equals, value = setting.partition("=")
        if not equals or not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise BuildError(f"--env {setting!r} is not NAME=VALUE. Write it as in 'ARCH={{sm}}'.")
        if unknown := set(_PLACEHOLDER.findall(value)) - _PLACEHOLDERS:
            raise BuildError(
                f"--env {setting!r} has the unknown placeholder {{{min(unknown)}}}. Write {{sm}} "
                "for 70, {cc} for 7.0, {sm_list} for 70;80 or {cc_list} for 7.0;8.0."
            )
        variables[name] = value
    return variables


def combine(known: Known, tools: Toolchain, given: dict[str, str]) -> dict[str, str]:
    """An exported value beats the table's, unless that follows the list of GPUs."""
    table = {
        name: value if _PLACEHOLDER.search(value) else tools.environment.get(name) or value
        for name, value in known.variables.items()
    }
    cutlass = _for_cutlass(tools.environment | given, tools.cutlass) if known.needs_cutlass else {}
    return table | given | cutlass


def _for_cutlass(environment: dict[str, str], installed: str) -> dict[str, str]:
    """DeepSpeed 0.18.5's setup.py crashes on any folder in CUTLASS_PATH, so it goes in CPATH."""
    named = environment.get("CUTLASS_PATH", "")
    root = os.path.abspath(named) if named and not named.startswith("DS_") else installed
    folders = [f"{root}/include", f"{root}/tools/util/include"] if root else []
    path = os.pathsep.join(filter(None, [*folders, environment.get("CPATH")]))
    return {"CUTLASS_PATH": "DS_IGNORE_CUTLASS_DETECTION", "CPATH": path}


def differ_by_gpu(variables: Mapping[str, str]) -> list[str]:
    return [n for n, value in variables.items() if _FOR_EACH_GPU & {*_PLACEHOLDER.findall(value)}]


def expand(variables: Mapping[str, str], targets: Sequence[Target]) -> dict[str, str]:
    """With the list in torch's and CMake's variables, which some packages choose their files by."""
    gpus = sorted({target.capability for target in targets})
    with_ptx = {target.capability for target in targets if target.is_ptx}
    numbers = [f"{gpu.major}{gpu.minor}" for gpu in gpus]
    values = {
        "sm": numbers[0],
        "cc": str(gpus[0]),
        "sm_list": ";".join(numbers),
        "cc_list": ";".join(map(str, gpus)),
    }
    lists = {
        "TORCH_CUDA_ARCH_LIST": ";".join(f"{gpu}{'+PTX' * (gpu in with_ptx)}" for gpu in gpus),
        "CUDAARCHS": values["sm_list"],
    }
    return lists | {
        name: _PLACEHOLDER.sub(lambda found: values.get(found[1], found[0]), value)
        for name, value in variables.items()
    }

"""Puts a failed build in a few lines: what went wrong, and what to do."""

import re
from pathlib import Path

from evoformer.audit.terminal import printable
from evoformer.extensions.toolchain import Toolchain

_LINES_SHOWN = 12
_LINE_WIDTH = 300
_ERROR = re.compile(
    r"\berror\b\s*:|\bfatal\b|\w+(Error|Exception|Unavailable)\b|ERROR|Killed|: \*\*\*"
)
_PIPS_OWN = re.compile(
    r"subprocess-exited-with-error|metadata-generation-failed|Failed (building|to build)|"
    r"^\s*(raise|except) |failed-wheel-build"
)
_CURES = {
    r"(?:No module named|Cannot import) '(\w+)|invalid command 'bdist_(wheel)'": (
        "The build uses the packages of {python}, which lacks `{0}`. Install it there, or name "
        "another environment with --python."
    ),
    r"CUDA_HOME environment variable is not set": (
        "torch says that where it is built without CUDA. Install a CUDA build in {python}."
    ),
    r"detected CUDA version .* mismatches|CUDAMismatchException": (
        "nvcc is of CUDA {cuda}, and torch of another. Set CUDA_HOME to a toolkit of torch's."
    ),
    r"cutlass/\S+: No such file": (
        "It needs CUTLASS. Run `{python} -m pip install --no-deps nvidia-cutlass==3.5.1.0`, or put "
        "its headers in CPATH."
    ),
    r"Found no NVIDIA driver|No CUDA GPUs are available": (
        "It asks for this machine's GPU. If a variable can name one instead, give that as in "
        "--env 'NAME={{sm}}'. Or build on a GPU node."
    ),
    r"unsupported GNU version": "Load an older GCC, which CUDA {cuda} supports.",
    r"Killed|signal 9|out of memory": "It may have run out of memory. Set MAX_JOBS lower.",
    r"No space left": "Free some space in TMPDIR and --build-dir, or name other folders.",
    r"No matching distribution": (
        "Check the name and the version. If the index has only wheels of it, give its git URL."
    ),
}


def of_pip(cause: str, log: Path, toolchain: Toolchain) -> str:
    lines = [line.strip() for line in log.read_text(errors="replace").splitlines()[1:]]
    errors = [line for line in lines if _ERROR.search(line) and not _PIPS_OWN.search(line)]
    shown = list(dict.fromkeys(errors))[:_LINES_SHOWN] or lines[-_LINES_SHOWN:]
    cure = "Mend that."
    for pattern, advice in _CURES.items():
        if found := re.search(pattern, "\n".join(errors)):
            words = filter(None, found.groups())
            cure = advice.format(*words, python=toolchain.python, cuda=toolchain.cuda)
            break
    quoted = "".join(f"    {printable(line[:_LINE_WIDTH])}\n" for line in shown)
    return (
        f"{cause}:\n{quoted}{cure} The same command then goes on from any finished builds. The "
        f"whole log is {log}."
    )

"""Installs an NVRTC from PyPI, apart from the others."""

import contextlib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from ci.release import ReleaseError


def install(requirement: str, parent: Path) -> Path:
    """The folder to name in EVOFORMER_CUDA_HOME."""
    folder = parent / re.sub(r"[^\w.]+", "-", requirement.replace("*", "x"))
    if not folder.exists():
        parent.mkdir(parents=True, exist_ok=True)
        # By a rename, so that an interrupted install is never taken for a whole one.
        with tempfile.TemporaryDirectory(dir=parent) as scratch:
            partial = Path(scratch, "site")
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
            if subprocess.run([*pip, f"--target={partial}", requirement], stdout=2).returncode:
                raise ReleaseError(f"pip could not install {requirement}; see above.")
            with contextlib.suppress(OSError):  # another run was first
                partial.rename(folder)
    if library := next(folder.glob("nvidia/*/lib/libnvrtc.so.*"), None):
        return library.parents[1]
    raise ReleaseError(f"{folder} holds no NVRTC. Delete it, and check ci/matrix.toml.")

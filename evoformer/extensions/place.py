"""Where the build's commands run: under a Python of this machine, or in a container."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from evoformer.errors import BuildError

_ENGINES = ("podman", "docker", "apptainer", "singularity")
# What pip needs to reach the site's index.
_PASSED_IN = re.compile(r"PIP_(EXTRA_)?INDEX_URL|PIP_TRUSTED_HOST|(?i:(https?|no)_proxy)")


@dataclass(frozen=True)
class Place:
    python: str
    prefix: tuple[str, ...] = ()  # the words before each command
    image: str = ""

    def command(self, variables: Mapping[str, str], words: Sequence[str]) -> list[str]:
        settings = [f"{name}={value}" for name, value in variables.items()]
        return [*self.prefix, "env", *settings, *words]


def on_this_machine(python: str) -> Place:
    if not (found := shutil.which(python)):
        raise BuildError(f"--python {python} is not a program. Name an environment's bin/python.")
    return Place(os.path.abspath(found))


def in_image(image: str, python: str, work: Path) -> Place:
    """The container sees `work`, under the same path, and no other folder of ours."""
    if not image or image.startswith("-"):
        raise BuildError(f"--image {image!r} is not an image. Give its name, or a SIF file.")
    engine = _find_engine(image)
    passed = sorted(filter(_PASSED_IN.fullmatch, os.environ))
    if engine in ("podman", "docker"):
        # Docker's root would own the results. Rootless podman's root is already the caller.
        user = [f"--user={os.getuid()}:{os.getgid()}"] if engine == "docker" else []
        options = [
            *("run", "--rm", "--init", "--security-opt=label=disable", *user),
            *(f"--volume={work}:{work}", f"--workdir={work}", "--env=HOME=/tmp"),
            *(f"--env={name}" for name in passed),
        ]
    else:
        # An index's URL can hold a password, which must not show in `ps`.
        lines = [f"{name}={shlex.quote(os.environ[name])}\n" for name in passed]
        (work / "pip.env").write_text("".join(lines))
        options = [
            *("exec", "--cleanenv", "--no-home", f"--bind={work}", f"--pwd={work}"),
            f"--env-file={work}/pip.env",
        ]
    return Place(python, (engine, *options, image), image)


def _find_engine(image: str) -> str:
    is_apptainers = os.path.exists(image) or "://" in image or image.endswith(".sif")
    engines = _ENGINES[2:] if is_apptainers else _ENGINES[:2]
    if (chosen := os.environ.get("CONTAINER_ENGINE")) in engines:
        return str(chosen)
    if found := next(filter(shutil.which, engines), None):
        return found
    other = "" if is_apptainers else " For Apptainer, write docker:// before the name."
    raise BuildError(f"--image {image} needs {' or '.join(engines)} on PATH. Install it.{other}")

"""One build for the whole list where that passes the audit, and else one for each GPU."""

import contextlib
import fcntl
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from evoformer._jobs import job_count
from evoformer.archs.parser import GpuList
from evoformer.archs.targets import Target
from evoformer.audit.site_policy import SitePolicy
from evoformer.audit.verdict import Verdict
from evoformer.errors import BuildError
from evoformer.extensions import archive, merge, place, source, toolchain, variables, verdicts
from evoformer.extensions.builder import Build, Builder
from evoformer.extensions.source import Source

_REFUSED = "refused"  # a file that marks the finished builds as having failed the audit


@dataclass(frozen=True)
class Request:
    source: Source
    gpus: GpuList
    out: Path
    variables: dict[str, str]
    python: str
    image: str | None
    policy: SitePolicy
    build_dir: Path


def build_wheel(request: Request, say: Callable[[str], None]) -> tuple[Path, Verdict]:
    jobs = job_count({**os.environ, **request.variables})
    _check_writable(request.out)
    _check_decoders()
    with _work_folder(request) as (work, lock):
        if request.image is None:
            where = place.on_this_machine(request.python)
        else:
            where = place.in_image(request.image, request.python, work)
        tools = toolchain.prepare(where, work, request.variables)
        targets = tools.targets_for(request.gpus)
        torch = f"torch {tools.torch}" if tools.torch else "no torch"
        say(f"Using {tools.nvcc} (CUDA {tools.cuda}), and {tools.python} with {torch}")
        # The cause may since have been mended, in ways that we cannot see. A waiver needs no build.
        if (work / _REFUSED).exists() and not request.policy.path:
            shutil.rmtree(work / "builds", ignore_errors=True)
        (work / _REFUSED).unlink(missing_ok=True)
        builder = Builder(where, tools, work, lock, jobs, say)
        origin = source.snapshot(request.source, work / "source", {request.out, request.build_dir})
        origin = builder.identify(origin, targets, request.variables)
        wheel, found = _Job(request, builder, origin).run(targets)
        return _publish(wheel, request.out), found


class _Job:
    def __init__(self, request: Request, builder: Builder, origin: Source) -> None:
        self._policy, self._builder, self._origin = request.policy, builder, origin
        self._known = variables.known_for(origin.name, origin.version)
        self._variables = variables.combine(self._known, builder.toolchain, request.variables)

    def run(self, targets: tuple[Target, ...]) -> tuple[Path, Verdict]:
        say, origin = self._builder.say, self._origin
        settings = shlex.join(f"{name}={value}" for name, value in self._variables.items())
        say(f"{origin.name} {origin.version}" + (f", with {settings}" if settings else ""))
        gpus = sorted({target.capability for target in targets})
        if len(gpus) > 1 and (names := variables.differ_by_gpu(self._variables)):
            reason: str | None = f"{names[0]} names one"
        else:
            build = self._builder.build(origin, targets, self._variables)
            wheel, found = self._assemble([build])
            if len(gpus) == 1 or not (reason := verdicts.why_split(found, build)):
                return wheel, self._passed(found, [build])
        say(f"It needs a build for each GPU, since {reason}")
        builds = []
        for gpu in gpus:
            own = tuple(target for target in targets if target.capability == gpu)
            builds.append(build := self._builder.build(origin, own, self._variables))
            self._passed(self._assemble([build])[1], [build])  # before hours go into the others
        wheel, found = self._assemble(builds)
        return wheel, self._passed(found, builds)

    def _assemble(self, builds: Sequence[Build]) -> tuple[Path, Verdict]:
        staging = self._builder.work / "staging"
        shutil.rmtree(staging, ignore_errors=True)
        merge.merge(builds, staging / "tree", self._builder.toolchain.prefix)
        archive.pack(staging / "tree", wheel := staging / builds[0].wheel.name)
        return wheel, verdicts.audit(wheel, builds, self._policy)

    def _passed(self, found: Verdict, builds: Sequence[Build]) -> Verdict:
        if found.ok:
            return found
        (self._builder.work / _REFUSED).touch()
        for build in builds:
            if not build.compiled:  # it is quick to make again
                shutil.rmtree(build.wheel.parent)
        raise verdicts.refusal(found, builds, self._known)


def _check_decoders() -> None:
    """The audit would miss them only after the build."""
    if missing := [name for name in ("lz4", "zstandard") if not importlib.util.find_spec(name)]:
        raise BuildError(
            "it reads the built code back, which needs evoformer's `audit` extra. Run "
            f"`{sys.executable} -m pip install {' '.join(missing)}`."
        )


def _check_writable(out: Path) -> None:
    nearest = next(folder for folder in (out, *out.parents) if folder.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BuildError(f"{nearest} is not a folder that you can write to. Give another --out.")


@contextlib.contextmanager
def _work_folder(request: Request) -> Iterator[tuple[Path, int]]:
    """The same for each run of a command. Logs always stay, and finished builds until it passes."""
    text = request.source.text
    name = re.sub(r"[^\w.]+", "-", text.rstrip("/").rpartition("/")[2], flags=re.ASCII)[:40]
    digest = hashlib.sha256(os.fsencode(f"{text}\0{request.out}")).hexdigest()[:8]
    work = request.build_dir / f"{name}-{digest}"
    if re.search(r"[\s:,'\"$]", str(work)):
        raise BuildError(
            f"{request.build_dir} has a space or one of :,'\"$ in its path, which builders would "
            "misread in the path of nvcc. Give another --build-dir."
        )
    work.mkdir(0o700, parents=True, exist_ok=True)  # its logs hold the build's variables
    with (work / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise BuildError(
                f"another command is building {text} for {request.out}. Wait for it to end."
            ) from None
        except OSError as error:
            raise BuildError(
                f"files in {work} cannot be locked ({error.strerror}). Give a local --build-dir."
            ) from None
        try:
            yield work, lock.fileno()
            shutil.rmtree(work / "builds")
        finally:
            for scratch in "source", "tree", "staging", "unfinished", "tools", "toolkit":
                shutil.rmtree(work / scratch, ignore_errors=True)
            (work / "pip.env").unlink(missing_ok=True)


def _publish(wheel: Path, out: Path) -> Path:
    """By a rename, so that `out` never holds part of a wheel."""
    out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out, prefix=".") as scratch:
        return Path(shutil.copyfile(wheel, Path(scratch, "wheel"))).replace(out / wheel.name)

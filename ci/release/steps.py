"""The steps of a release. Each runs alone in a hosted job, and leaves its result in `work`.

Every step builds from the sdist, so a file that the sdist lacks stops the release.
"""

import os
import platform
import shutil
import sys
from functools import cached_property
from pathlib import Path

from ci.release import ReleaseError, contents
from ci.release.engine import Builder, find_engine, run
from ci.release.matrix import ROOT, Matrix, project_version
from evoformer.archs.parser import parse_targets
from evoformer.build import merge
from evoformer.build.sources import Sources
from evoformer.runtime.manifest import load_manifest

_MODULES_IN_TREE = "build/modules"  # cibuildwheel sees nothing outside the source tree


class Release:
    def __init__(self, matrix: Matrix, work: Path, base_image: str | None, cross: bool) -> None:
        self._matrix, self._work = matrix, work
        self._base_image, self._cross = base_image, cross
        self._host = platform.machine()
        self._builders: dict[str, Builder] = {}

    def images(self) -> None:
        """Builds them all now, so that a CPU type that cannot run shows before any compiling."""
        for cpu in [self._host] if self._cross else self._matrix.cpus:
            self._builder(cpu)

    def module(self, target: str) -> None:
        if parse_targets(target) not in map(parse_targets, self._matrix.targets):
            raise ReleaseError(
                f"{target} is not one of the jobs, which are {self._matrix.archs}. Choose one of "
                "them, or give --archs."
            )
        job = job_name(target)
        self._compile(f"Module {target}", target, f"modules/{job}", f"cache/{job}", shared=True)

    def merge(self) -> None:
        sources = Sources(self._source / "csrc")
        _announce("Merge")
        # A job that left nothing shows as a missing target.
        jobs = [self._work / "modules" / job_name(target) for target in self._matrix.targets]
        merged = merge.merge(
            filter(Path.exists, jobs),
            parse_targets(self._matrix.archs),
            sources,
            _emptied(self._work / "merged"),
        )
        print("Merged", *(module.target for module in merged.modules))

    def wheel(self, cpu: str) -> None:
        if not (self._work / "merged").is_dir():
            raise ReleaseError("There are no merged modules. Run `ci/matrix merge` first.")
        is_cross = self._cross and cpu != self._host
        builder_cpu = self._host if is_cross else cpu
        builder, source = self._builder(builder_cpu), self._source
        variables = {"EVOFORMER_ARCHS": self._matrix.archs, "_EVOFORMER_MODULES": _MODULES_IN_TREE}
        compiler = f"{cpu}-linux-gnu-g++"
        if is_cross:
            variables |= {"CXX": compiler, "_PYTHON_HOST_PLATFORM": f"linux-{cpu}"}

        _announce(f"Wheel for {cpu}")
        shutil.copytree(self._work / "merged", _emptied(source / _MODULES_IN_TREE))
        passed = _emptied(self._work / "wheels" / cpu)
        built = _emptied(self._work / "ungated")
        settings = {
            "CIBW_ARCHS": builder_cpu,
            f"CIBW_MANYLINUX_{builder_cpu.upper()}_IMAGE": builder.image,
            "CIBW_CONTAINER_ENGINE": f"{builder.engine}; create_args: --network=none; "
            "disable_host_mount: true",
            "CIBW_ENVIRONMENT_PASS_LINUX": " ".join(variables),
        }
        # The caller's SOURCE_DATE_EPOCH would be passed in, and make the wheel depend on it.
        environment = {**os.environ, **settings, **variables, "SOURCE_DATE_EPOCH": "1580601600"}
        cibuildwheel = [sys.executable, "-m", "cibuildwheel", "--platform=linux"]
        run([*cibuildwheel, f"--output-dir={built}"], source, environment)

        _announce(f"Gates for {cpu}")
        (wheel,) = built.iterdir()
        gates = ["python", "-m", "ci.release.gates", f"/out/ungated/{wheel.name}", cpu]
        gates += [self._matrix.archs, *([f"--cross-compiler={compiler}"] if is_cross else [])]
        builder.run(gates, source, self._work)
        passed.parent.mkdir(exist_ok=True)
        built.rename(passed)

    def compare(self) -> None:
        wheels = self._wheels()
        # Through the unit cache it would compare the modules with themselves.
        archs = self._matrix.archs
        self._compile("One-step build", archs, "one-step", "cache/one-step", shared=False)
        manifest = load_manifest(self._work / "one-step")
        for wheel in wheels:
            count = contents.check_modules(wheel, manifest, "the one-step build")
            print(f"{wheel.name}: its {count} module files equal the one-step build's")

    def assemble(self, out: Path, url: str | None) -> None:
        wheels = self._wheels()
        self.merge()
        _announce("Assemble")
        merged = load_manifest(self._work / "merged")
        contents.assemble(self._matrix, self._sdist, wheels, merged, out, url or out.as_uri())
        print(f"{out} holds:", *sorted(path.name for path in out.iterdir()), sep="\n  ")

    def _wheels(self) -> list[Path]:
        found = {cpu: list(self._work.glob(f"wheels/{cpu}/*.whl")) for cpu in self._matrix.cpus}
        for cpu, wheels in found.items():
            if len(wheels) != 1:
                raise ReleaseError(
                    f"{len(wheels)} wheels for {cpu} have passed the gates, not 1. Run "
                    f"`ci/matrix wheel {cpu}`."
                )
        return [wheel for (wheel,) in found.values()]

    def _compile(self, title: str, archs: str, out: str, cache: str, shared: bool) -> None:
        source = self._source
        _announce(title)
        _emptied(self._work / out)  # a failed job must not leave an earlier result behind
        build = ["python", "-m", "evoformer", "build", f"--archs={archs}"]
        build += [f"--out=/out/{out}", f"--build-dir=/out/{cache}"]
        self._builder(self._host).run(build, source, self._work, use_unit_cache=shared)

    def _builder(self, cpu: str) -> Builder:
        if cpu not in self._matrix.cpus:
            raise ReleaseError(
                f"There is no image for {cpu}. Run this on a CPU type of the matrix."
            )
        if cpu not in self._builders:
            settings = self._matrix.cpus[cpu]
            builder = Builder(
                find_engine(), f"localhost/evoformer-builder:{cpu}", settings.platform
            )
            _announce(f"Image {builder.image}")
            builder.build((self._base_image or settings.base_image).replace("{cpu}", cpu))
            self._builders[cpu] = builder
        return self._builders[cpu]

    @cached_property
    def _sdist(self) -> Path:
        """Made anew on each run. It is reproducible, so every job makes the same one."""
        builder = self._builder(self._host)
        _announce("Source distribution")
        folder = _emptied(self._work / "sdist")
        folder.mkdir(parents=True)
        command = ["python", "-m", "hatchling", "build", "--target=sdist", "-d", "/out/sdist"]
        builder.run(command, ROOT, self._work)
        return folder / f"evoformer-{project_version()}.tar.gz"

    @cached_property
    def _source(self) -> Path:
        sdist, folder = self._sdist, _emptied(self._work / "source")
        folder.mkdir()
        run(["tar", "--extract", "--strip-components=1", "--file", sdist], folder)
        return folder


def job_name(target: str) -> str:
    return str(parse_targets(target)[0])


def _emptied(folder: Path) -> Path:
    if folder.exists():
        shutil.rmtree(folder)
    return folder


def _announce(title: str) -> None:
    print(f"\n== {title}", flush=True)

"""Runs, through ninja, the steps that neither the build folder nor the unit cache holds whole."""

import os
import shlex
import subprocess
from pathlib import Path

from evoformer._jobs import job_count
from evoformer.build import failures, receipt, toolchain, unit_cache
from evoformer.build.sources import Sources
from evoformer.build.steps import BARE_PYTHON, Step
from evoformer.errors import BuildError

_RULE = """\
rule step
  command = $command_line
  description = $label
"""


def compile_steps(
    units: list[Step], launcher: Step | None, sources: Sources, build_dir: Path
) -> None:
    ninja = [toolchain.find_ninja(), f"-j{job_count()}"]
    sources.write_to(build_dir / "csrc")
    # The launcher stays out of the cache: its key does not cover the system's headers.
    unit_cache.restore(units, build_dir)
    steps = [launcher, *units] if launcher else units
    try:
        if pending := [step for step in steps if not step.is_done(build_dir)]:
            _run(ninja, pending, build_dir)
    finally:
        unit_cache.store(units, build_dir)


def _run(ninja: list[str], steps: list[Step], build_dir: Path) -> None:
    for step in steps:
        for name in step.files:
            (build_dir / name).unlink(missing_ok=True)  # or ninja would trust its time stamp
    (build_dir / "build.ninja").write_text("\n".join([_RULE, *map(_statement, steps)]))
    # The compiler records PWD, and the launcher's options replace this spelling of it.
    environment = {"NINJA_STATUS": "[%f/%t, %es] ", **os.environ, "PWD": str(build_dir.resolve())}
    if status := subprocess.run(ninja, cwd=build_dir, env=environment, check=False).returncode:
        raise BuildError(failures.explain(steps, status, build_dir))


def _statement(step: Step) -> str:
    outputs = [f"--output={name}" for name in step.outputs]
    command = [*BARE_PYTHON, receipt.__file__, *outputs, step.receipt, step.key, *step.command]
    return (
        f"build {' '.join(step.outputs)}: step\n"
        f"  command_line = {shlex.join(command).replace('$', '$$')}\n"
        f"  label = {step.label}\n"
    )

"""Collects the JSON of each command. As a program, it prints a new reports.json."""

import contextlib
import io
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

from evoformer.cli import main
from evoformer.doctor import checks, node, report, torch_builds
from tests.released import stored
from tests.standin.driver import A100, P100
from tests.standin.machine import Machine

ON_STORED_MODULES = (
    "targets V100 T4 A40 H100 B200 --driver 12.9",
    "targets P100,L40S --driver 12.4",
    "targets banana",
    "audit {0} --require V100,H100 --strict",
    "audit {0} --require P100,A100 --driver 12.9",
    "audit {0}/sm_70/staging.cubin {0}/compute_80/staging.ptx --require A100 --details",
    "audit {0}/absent.whl --require A100",
)


def collect(folder):
    """Each command's status and JSON, with `folder` left out of the paths."""
    modules = stored.install(folder / "modules")
    with mock.patch.dict(os.environ, _EVOFORMER_NATIVE_DIR=str(modules), EVOFORMER_TARGET=""):
        found = {command: _ask(command, modules) for command in ON_STORED_MODULES}
    build = torch_builds.parse_build("2.7.1", "12.6", "sm_60 sm_80")
    with (
        Machine(folder, [A100, P100], targets=["sm_70", "sm_80"]).active(),
        mock.patch.dict(os.environ, EVOFORMER_REPLACE=""),
        mock.patch.object(node, "installed_torch", lambda: build),
        mock.patch.multiple(checks, run_torch_kernel=mock.DEFAULT, check_dtype=_passing_check),
        mock.patch("platform.node", lambda: "node01"),
        mock.patch.object(node, "VERSION", "0.1.0"),
    ):
        return found | {"doctor": _ask("doctor", modules)}


def _passing_check(ordinal, op, dtype, is_brief):
    return report.Check(op.name, dtype, 1e-6, 5e-5, "nowhere")


def _ask(command, modules):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main([*(word.format(modules) for word in command.split()), "--json"])
    return {
        "status": status,
        "json": json.loads(output.getvalue().replace(str(modules), "modules")),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(collect(Path(scratch)), indent=1))

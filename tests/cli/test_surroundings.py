"""Trouble around a command gives a message and status 2, never the 1 that means "not covered"."""

import json
import os
import subprocess
import sys

import pytest

from tests.audit.made_up import fatbin, library
from tests.runtime import made_up
from tests.standin.compiler import ROOT

COMMANDS = {
    "targets": "targets V100",
    "targets as JSON": "targets --json",
    "audit": "audit {0}/op.so",
    "doctor": "doctor",
    "build": "build --archs 8.0 --out {0}/out --build-dir {0}/work",
    "help": "audit --help",
    "version": "--version",
    "run": "run true",
}


@pytest.fixture
def shell(tmp_path):
    """Runs a script in which `evoformer` is the command. Only the build needs site-packages."""
    made_up.install("7.0", tmp_path)
    (tmp_path / "op.so").write_bytes(library(fatbin("sm_70")))
    (tmp_path / "doomed").mkdir()

    def run(script, **variables):
        isolation = "" if " build " in script else "-S"
        function = f'evoformer() {{ "{sys.executable}" {isolation} -m evoformer "$@"; }}\n'
        variables |= {"PYTHONPATH": str(ROOT), "_EVOFORMER_NATIVE_DIR": str(tmp_path)}
        return subprocess.run(
            ["sh", "-c", function + script.format(tmp_path)],
            cwd=tmp_path,
            env=os.environ | {"EVOFORMER_TARGET": "", "PYTHONUNBUFFERED": ""} | variables,
            capture_output=True,
            text=True,
        )

    return run


def assert_one_message(done, said):
    (line,) = done.stderr.splitlines()
    assert (done.returncode, line.startswith("evoformer")) == (2, True)
    assert said in line


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "run"])
@pytest.mark.parametrize("output", [">/dev/full", ">&-", "1</dev/null"])
def test_output_that_cannot_be_written(shell, command, output):
    assert_one_message(shell(f"evoformer {COMMANDS[command]} {output}"), "cannot write its output")


@pytest.mark.parametrize("command", ["targets", "help"])
def test_unbuffered_output_to_a_full_disk(shell, command):
    done = shell(f"evoformer {COMMANDS[command]} >/dev/full", PYTHONUNBUFFERED="1")
    assert_one_message(done, "No space left on device")


@pytest.mark.parametrize("errors", ["2>/dev/full", "2>&-"])
def test_without_stderr_the_status_and_the_json_still_stand(shell, errors):
    assert shell(f"evoformer audit op.so {errors}").returncode == 0
    done = shell(f"evoformer targets banana --json {errors}")
    assert done.returncode == 2
    assert "banana" in json.loads(done.stdout)["error"]


def test_a_program_that_is_run_may_have_no_output(shell):
    assert shell("evoformer run true >&-").returncode == 0


@pytest.mark.parametrize("command", [name for name in COMMANDS if name not in ("help", "version")])
def test_a_deleted_working_folder(shell, command):
    done = shell(f"cd doomed && rmdir ../doomed && evoformer {COMMANDS[command]}")
    assert_one_message(done, "the working folder has been deleted")

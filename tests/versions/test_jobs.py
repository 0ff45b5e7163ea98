"""ci/lib/jobs.sh, on which the gate's verdict rests when checks run side by side."""

import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def bash(script, folder):
    prelude = 'source ci/lib/common.sh; source ci/lib/jobs.sh; cd "$1"\n'
    command = ["bash", "-c", prelude + script, "gate", folder]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(
    "job",
    ["job() { return 3; }", "job() { false; true; }", "job() { kill -KILL $BASHPID; }"],
    ids=["fails", "fails midway", "is killed"],
)
def test_one_bad_job_fails_the_script_by_name(job, tmp_path):
    done = bash(f"{job}; start bad job; start good echo fine; finish; echo after", tmp_path)
    assert done.returncode == 1
    assert "their output is above: bad." in done.stderr
    assert "\nfine\n" in done.stdout and "after" not in done.stdout


def test_an_earlier_success_does_not_answer_for_a_later_job(tmp_path):
    done = bash("start first true; finish; echo between; start second false; finish", tmp_path)
    assert done.returncode == 1
    assert "between" in done.stdout and "above: second." in done.stderr


def test_a_failure_in_the_foreground_stops_the_jobs_and_their_children(tmp_path):
    script = """
job() { flock held bash -c 'touch started; sleep 600'; }
start slow job
until [[ -f started ]]; do sleep 0.1; done
exit 7"""
    assert bash(script, tmp_path).returncode == 7
    assert subprocess.run(["flock", "--wait", "60", tmp_path / "held", "true"]).returncode == 0


def test_no_more_jobs_run_than_there_are_cores(tmp_path):
    script = """
cores() { echo 1; }
job() { mkdir core; sleep 0.2; rmdir core; }
for name in a b c; do await_a_core; start $name job; done
finish"""
    done = bash(script, tmp_path)
    assert done.returncode == 0, done.stdout


def test_an_install_is_repeated_only_if_it_failed_or_changed(tmp_path):
    install = 'install() { mkdir "$1"; echo "$2"; [[ -f online ]]; }; fill_once folder install '
    assert bash(install + "old", tmp_path).returncode == 1
    (tmp_path / "online").touch()
    said = [bash(install + version, tmp_path).stdout for version in ("old", "old", "new")]
    assert said == ["old\n", "", "new\n"]


@pytest.mark.parametrize(
    ("before", "expected"),
    [("unset _EVOFORMER_UNIT_CACHE", "/evoformer/units"), ("_EVOFORMER_UNIT_CACHE=", "")],
)
def test_the_unit_cache_is_on_only_by_request_and_can_be_turned_off(before, expected, tmp_path):
    show = "printenv _EVOFORMER_UNIT_CACHE"
    script = f"{show} && exit 1; cache_home=/evoformer; {before}; use_unit_cache; {show}"
    assert bash(script, tmp_path).stdout == f"{expected}\n"

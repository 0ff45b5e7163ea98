"""The line at exit, and EVOFORMER_LOG."""

import json
import os
import subprocess
import sys

import pytest

from evoformer.cli import main
from tests.compat.conftest import CALL, HOLLOW_MODEL, PACKAGE, write
from tests.compat.small_openfold import FILES


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_an_unmodified_program_gets_all_three_layers(tmp_path, capsys):
    program = "import torch; from openfold.model.block import Block; Block()(torch.ones(3, 3, 16))"
    write(tmp_path, FILES | {"predict.py": program})
    variables = {"EVOFORMER_LOG": "log", "SLURM_JOB_ID": "41", "PYTHONPATH": str(PACKAGE.parent)}
    command = [sys.executable, "-m", "evoformer", "run", "--precision", "fast", "predict.py"]
    environment = os.environ | variables | {"EVOFORMER_REPLACE": ""}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stderr.endswith(
        "evoformer: served 3 calls (transition 1, triangle_multiplicative_update 1, "
        "triangle_self_attention 1) on the CPU, in the fast mode\n"
    )
    (line,) = lines(tmp_path / "log")
    assert (line["job"], line["model"], line["gpu"]) == ("41", "openfold", None)
    assert "predict" not in str(line) and str(tmp_path) not in str(line)
    assert main(["survey", "--json", str(tmp_path / "log")]) == 0
    assert json.loads(capsys.readouterr().out)["usage"][0]["calls"] == line["calls"]


def test_the_line_and_the_log_say_what_was_replayed(installed):
    code = f"{CALL}_usage.speak_at_exit(); _usage.replayed.update(blocks=1, steps=1980)"
    said = installed.run(code, EVOFORMER_LOG="log").stderr
    assert said.endswith("on the CPU; replayed 1,980 steps and 1 block\n")
    installed.run(CALL, EVOFORMER_LOG="log")
    counts = [line["replayed"] for line in lines(installed.folder / "log")]
    assert counts == [{"steps": 1980, "blocks": 1}, {"steps": 0, "blocks": 0}]


def test_the_line_and_the_log_name_the_fast_mode(installed):
    code = f"{CALL}_usage.speak_at_exit(); _usage.precision = 'fast'"
    assert installed.run(code, EVOFORMER_LOG="log").stderr.endswith("the CPU, in the fast mode\n")
    installed.run(CALL, EVOFORMER_LOG="log")
    assert [line["precision"] for line in lines(installed.folder / "log")] == ["fast", "model"]


@pytest.mark.parametrize(
    ("replace", "reason"), [("layers", "ran no pair layer"), ("deepspeed", "Add layers to")]
)
def test_a_model_that_makes_no_call_is_warned_of(installed, replace, reason):
    write(installed.site_packages, HOLLOW_MODEL)
    said = installed.run("import boltz.model.trunk", replace, EVOFORMER_LOG="log").stderr
    assert said.startswith("evoformer: WARNING: boltz was imported, but no call") and reason in said
    assert [(line["model"], line["calls"]) for line in lines(installed.folder / "log")] == [
        ("boltz", {})
    ]


def test_a_program_of_our_own_callers_is_logged_and_hears_nothing(installed):
    assert installed.run(CALL + "import os; os.chdir('/')", None, EVOFORMER_LOG="log").stderr == ""
    assert lines(installed.folder / "log")[0]["calls"] == {"transition": 1}


def test_each_worker_that_makes_calls_adds_one_line_of_its_own(installed):
    program = f"""
        import multiprocessing, boltz.model.trunk
        if __name__ == "__main__":
            exec({CALL!r})
            workers = [
                multiprocessing.get_context(method).Process(target=exec, args=(code, {{}}))
                for method in ("spawn", "fork") for code in ({CALL!r}, "") for _ in range(4)
            ]
            [worker.start() for worker in workers]
            [worker.join() for worker in workers]
    """
    write(installed.folder, HOLLOW_MODEL | {"parent.py": program})
    said = installed.start("parent.py", EVOFORMER_REPLACE="layers", EVOFORMER_LOG="log").stderr
    assert [line["calls"] for line in lines(installed.folder / "log")] == [{"transition": 1}] * 9
    assert said.count("served 1 call ") == 9 and "WARNING" not in said


WORKERS = {
    "fork": "w = get_context('fork').Process(target=exec, args=(code, {})); w.start(); w.join()",
    "not joined": "get_context('fork').Process(target=exec, args=(NAP + code, {})).start()",
    "spawn": "w = get_context('spawn').Process(target=exec, args=(code, {})); w.start(); w.join()",
    "killed": "with get_context('fork').Pool(2) as pool: pool.apply(exec, (code, {}))",
    "subprocess": "subprocess.run(['sh', '-c', '\"$0\" -c \"$1\"; true', sys.executable, code])",
}


@pytest.mark.parametrize("kind", WORKERS)
@pytest.mark.parametrize("code", [CALL, ""], ids=["busy", "idle"])
def test_a_parent_is_warned_only_if_its_workers_made_no_call_either(installed, kind, code):
    program = f"""
        import subprocess, sys, boltz.model.trunk
        from multiprocessing import get_context
        code, NAP = {code!r}, "import time; time.sleep(0.2)\\n"
        if __name__ == "__main__":
            {WORKERS[kind]}
    """
    write(installed.folder, HOLLOW_MODEL | {"parent.py": program})
    (installed.folder / "log").touch()
    said = installed.start("parent.py", EVOFORMER_REPLACE="layers", EVOFORMER_LOG="log").stderr
    idle = [line for line in lines(installed.folder / "log") if not line["calls"]]
    assert said.count("WARNING") == len(idle) == (0 if code else 1)


@pytest.mark.parametrize("path", ["absent/log", ".", "/dev/full", "fifo"])
def test_a_log_that_cannot_be_written_never_fails_the_job(installed, path):
    os.mkfifo(installed.folder / "fifo")
    assert "cannot add to EVOFORMER_LOG" in installed.run(CALL, EVOFORMER_LOG=path).stderr


def test_a_log_that_stays_locked_does_not_hold_the_job(installed):
    import fcntl

    with (installed.folder / "log").open("w") as held:
        fcntl.lockf(held, fcntl.LOCK_EX)
        installed.run(CALL, EVOFORMER_LOG="log")
    assert len(lines(installed.folder / "log")) == 1


def test_the_line_is_last_though_the_program_shows_every_warning(installed):
    write(installed.site_packages, HOLLOW_MODEL)
    said = installed.run("import boltz.model.trunk", "layers", PYTHONWARNINGS="always").stderr
    assert said.splitlines()[-1].startswith("evoformer: WARNING: boltz was imported")

"""`evoformer run`, in an environment whose Python has no start-up hook of its own."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.compat.conftest import CALL, HOLLOW_MODEL, PACKAGE, Environment, write

PROGRAM = """
import json, os, sys
from cuequivariance_torch import triangle_attention
print(json.dumps([__name__, os.environ["EVOFORMER_REPLACE"], *sys.argv[1:]]))
"""
AWKWARD = ["--", "-m", "--help", "two words", "", "--json"]


@pytest.fixture
def run(bare):
    bare.copy_package(bare.site_packages)
    write(bare.folder, {"program.py": PROGRAM, "notes.txt": "", "lost": "#!/no/such/shell"})
    write(bare.python.parent, {"model": f"#!{bare.python}{PROGRAM}"})
    for path in (bare.python.parent / "model", bare.folder / "lost"):
        path.chmod(0o755)
    return lambda *words, **options: bare.start("-m", "evoformer", "run", *words, **options)


@pytest.mark.parametrize(
    "words", ["program.py", "-m program", "model", "-- model", "venv/bin/python program.py"]
)
def test_each_kind_of_program_gets_its_own_arguments(run, words):
    seen = json.loads(run(*words.split(), *AWKWARD).stdout)
    assert seen == ["__main__", "deepspeed,cuequivariance,layers", *AWKWARD]


@pytest.mark.parametrize("flags", ["-I", "-u -sE", "-S", "-u"])
@pytest.mark.parametrize("in_script", [False, True])
def test_a_python_that_would_skip_the_hook_is_named(run, bare, flags, in_script):
    script = write(bare.folder, {"tool": f"#!/usr/bin/env -S {bare.python} {flags}"}) / "tool"
    script.chmod(0o755)
    said = run(*([script] if in_script else [bare.python, *flags.split(), "-c", "", "-I"])).stderr
    assert ("nothing will be replaced" in said) == (flags != "-u")


@pytest.mark.parametrize(
    ("words", "code", "lines"),
    [
        (["job.py"], "", 1),
        (["launcher.py"], "import torch", 1),
        (["launcher.py"], CALL, 0),
        (["launcher.py"], "import boltz.model.trunk", 0),  # which has a warning of its own
        (["job.py"], CALL, 0),
        (["job.py"], "import os; os.fork() and os.wait()", 1),
        (["job.py"], "import os, sys; os.execv(sys.executable, [sys.executable, '-c', ''])", 1),
        (["sh", "-c", "venv/bin/python -c ''; venv/bin/python job.py; true"], "import torch", 1),
    ],
)
def test_a_run_that_served_nothing_ends_by_saying_so(run, bare, words, code, lines):
    launcher = "import subprocess, sys; [subprocess.run([sys.executable, 'job.py']) for _ in 'ab']"
    write(bare.folder, HOLLOW_MODEL | {"torch.py": "", "job.py": code, "launcher.py": launcher})
    said = run(*words).stderr
    assert said.count("evoformer: served no call. The program") == lines
    assert not lines or "boltz, boltzgen" in said.splitlines()[-1]


@pytest.mark.parametrize(("words", "framework"), [("job.py", "torch"), ("-m job", "jax")])
@pytest.mark.parametrize(
    ("command", "its_place", "active", "expected"),
    [
        ("evoformer", None, {"CONDA_PREFIX": "/envs/boltz"}, "theirs"),
        ("evoformer", None, {}, "theirs"),
        ("-m", None, {}, "theirs"),
        ("evoformer", "installed", {"CONDA_PREFIX": "/envs/boltz"}, "theirs"),
        ("evoformer", "installed", {"VIRTUAL_ENV": "/envs/boltz"}, "theirs"),
        ("evoformer", "a module's", {}, "theirs"),
        ("evoformer", "installed", {}, "ours"),
        ("evoformer", "installed", {"CONDA_PREFIX": "/conda", "CONDA_DEFAULT_ENV": "base"}, "ours"),
        ("-m", "installed", {"CONDA_PREFIX": "/envs/boltz"}, "ours"),
    ],
)
def test_which_python_runs_a_file_or_a_module(
    installed, words, framework, command, its_place, active, expected
):
    ours, theirs = installed, Environment(installed.folder / "theirs")
    script = "import sys; from evoformer.cli import main; sys.exit(main())"
    write(ours.python.parent, {"evoformer": script})
    job = "import sys, cuequivariance_torch; print(sys.executable)"
    write(ours.folder, {"job.py": job, f"module/{framework}.py": ""})
    if its_place == "installed":
        write(ours.site_packages, {f"{framework}.py": ""})
    variables = active | {"PATH": f"/absent:{theirs.python.parent}:{ours.python.parent}"}
    variables["PYTHONPATH"] = str(ours.folder / "module") * (its_place == "a module's")
    start = ["-m", "evoformer"] if command == "-m" else [ours.python.parent / command]
    printed = ours.start(*start, "run", *words.split(), **variables).stdout
    assert printed == f"{(ours if expected == 'ours' else theirs).python}\n"


def test_a_traceback_stays_the_last_word(run, bare):
    write(bare.folder, {"job.py": "1 / 0"})
    assert run("job.py", status=1).stderr.endswith("division by zero\n")


def test_the_variable_narrows_it(run):
    result = run("program.py", EVOFORMER_REPLACE="cuequivariance")
    assert json.loads(result.stdout)[1] == "cuequivariance"
    assert "No module named" in run("program.py", status=1, EVOFORMER_REPLACE="deepspeed").stderr


def test_the_program_keeps_its_path_its_status_and_its_signals(run):
    result = run("sh", "-c", "echo $PYTHONPATH; exit 7", status=7, PYTHONPATH="mine")
    assert result.stdout.endswith("/evoformer/_startup:mine\n")
    run("sh", "-c", "kill -PIPE $$", status=-signal.SIGPIPE)


@pytest.mark.parametrize(
    ("words", "variables", "cause"),
    [
        ([], {}, "no program"),
        (["gone.py"], {}, "neither a command"),
        (["notes.txt"], {}, "not an executable"),
        (["./lost"], {}, "check its #! line"),
        (["program.py"], {"EVOFORMER_REPLACE": "triton"}, "'triton' is not something"),
    ],
)
def test_bad_input_is_named(run, words, variables, cause):
    result = run(*words, status=2, **variables)
    assert cause in result.stderr and "Traceback" not in result.stderr


@pytest.mark.slow
def test_torchrun_workers_compile_a_call_that_imports_the_op(tmp_path):
    worker = """
        import sys, torch

        def layer(x, bias):
            from cuequivariance_torch.primitives.triangle import triangle_attention
            from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention

            heads_first = x.transpose(2, 3)
            one = triangle_attention(heads_first, heads_first, heads_first, bias).transpose(2, 3)
            return one, DS4Sci_EvoformerAttention(x, x, x, [None, bias])

        if hasattr(torch.library, "custom_op"):
            layer = torch.compile(layer, backend="eager", fullgraph=True)
        x = torch.arange(6.0).view(1, 1, 3, 1, 2)
        bias = torch.eye(3).flip(0).log().view(1, 1, 1, 3, 3)
        sys.stdout.write(f"{[out.equal(x.flip(2)) for out in layer(x, bias)]}\\n")
    """
    write(tmp_path, {"worker.py": worker})
    command = [sys.executable, "-m", "evoformer", "run", "-m", "torch.distributed.run"]
    command += ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "worker.py"]
    environment = os.environ | {"PYTHONPATH": str(PACKAGE.parent)}
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.stdout.count("[True, True]\n") == 2, result.stderr

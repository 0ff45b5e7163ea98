"""How the hook starts: from evoformer.pth, or from the start-up folder on PYTHONPATH."""

import ast
import json
import os

import pytest

from evoformer import __version__
from tests.compat.conftest import HOLLOW_MODEL, PACKAGE, write

WHOSE_OP = """
from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention as op
print(op.__module__)
"""
OURS = "evoformer._torch.api\n"
STATE = "import sys; print(len(sys.meta_path), *sorted(sys.modules))"
REPORT = """
from evoformer.compat.status import examine
import json
print(json.dumps(vars(examine())))
"""


@pytest.fixture(params=["pth", "PYTHONPATH", "both"])
def python(request, bare):
    if request.param != "PYTHONPATH":
        bare.install()
    if request.param != "pth":
        bare.expose()
    return bare


def test_the_op_is_ours_and_nothing_is_said(python):
    result = python.run(WHOSE_OP * 2)
    assert result.stdout == OURS * 2
    assert result.stderr == ""


@pytest.mark.parametrize("value", [None, ""])
def test_nothing_changes_without_the_variable(python, value):
    assert "No module named 'deepspeed'" in python.run(WHOSE_OP, value, status=1).stderr
    result = python.run(STATE, value)
    assert "evoformer" not in result.stdout + result.stderr


def test_another_program_gets_finders_but_no_module_and_no_line(python):
    without, result = python.run(STATE, None).stdout.split(), python.run(STATE)
    finders, *modules = result.stdout.split()
    assert int(finders) == int(without[0]) + 1
    assert set(modules) == set(without[1:])
    assert result.stderr == ""


def test_spawned_workers_and_grandchildren_have_it(python):
    program = """
        import multiprocessing, subprocess, sys
        if __name__ == "__main__":
            for method in ("spawn", "forkserver", "fork"):
                context = multiprocessing.get_context(method)
                worker = context.Process(target=exec, args=(sys.argv[1], {}))
                worker.start()
                worker.join()
            subprocess.run([sys.executable, "-c", sys.argv[1]])
    """
    write(python.folder, {"parent.py": program})
    assert python.start("parent.py", WHOSE_OP, EVOFORMER_REPLACE="deepspeed").stdout == OURS * 4


@pytest.mark.parametrize("value", ["DeepSpeed", " cuequivariance, deepspeed,", "deepspeed:"])
def test_spellings(installed, value):
    assert installed.run(WHOSE_OP, value).stdout == OURS


def test_a_misspelt_library_stops_only_the_programs_that_it_concerns(python):
    other = python.run("print('ran')", "deepsped")
    assert other.stdout == "ran\n"
    assert other.stderr.count("'deepsped' is not something") == 1
    probe = "try: import deepspeed\nexcept ImportError: pass"
    assert "EvoformerError: EVOFORMER_REPLACE" in python.run(probe, "deepsped", status=1).stderr


@pytest.mark.parametrize("value", [None, "deepspeed"])
@pytest.mark.parametrize("place", ["PYTHONPATH", "site-packages"])
def test_another_sitecustomize_still_runs(bare, place, value):
    theirs = bare.site_packages if place == "site-packages" else bare.folder / "theirs"
    write(theirs, {"sitecustomize.py": "print('theirs ran')\nOWNER = 'site'"})
    bare.expose(theirs)
    result = bare.run("import sitecustomize; print(sitecustomize.OWNER)", value)
    assert (result.stdout, result.stderr) == ("theirs ran\nsite\n", "")


def test_a_broken_sitecustomize_is_reported_and_leaves_the_hook_alone(bare):
    bare.expose(write(bare.folder / "theirs", {"sitecustomize.py": "import gone"}))
    result = bare.run(WHOSE_OP)
    assert result.stdout == OURS and "No module named 'gone'" in result.stderr


def test_the_folder_may_be_on_the_path_more_than_once(bare):
    theirs = write(bare.folder / "theirs", {"sitecustomize.py": "print('theirs ran')"})
    (bare.folder / "link").symlink_to(bare.folder / "module")
    second = bare.copy_package(bare.folder / "second")
    bare.expose(
        "module/evoformer/_startup/", "link/evoformer/_startup", second / "_startup", theirs
    )
    assert bare.run(WHOSE_OP).stdout == "theirs ran\n" + OURS


def test_the_folder_alone_serves_a_python_that_lacks_evoformer(bare):
    package = bare.copy_package(bare.folder / "elsewhere")
    code = WHOSE_OP + "import sys; assert not any('elsewhere' in entry for entry in sys.path)"
    assert bare.run(code, PYTHONPATH=str(package / "_startup")).stdout == OURS


@pytest.mark.parametrize("file", ["evoformer.py", "evoformer/__init__.py"])
@pytest.mark.parametrize("place", ["beside the script", "PYTHONPATH"])
@pytest.mark.parametrize("first", ["", "import boltz.model.trunk"])
def test_a_project_keeps_an_evoformer_of_its_own(python, file, place, first):
    project = python.folder / "project"
    script = "project/train.py" if place == "beside the script" else "train.py"
    write(python.site_packages, HOLLOW_MODEL)
    write(project, {file: "print('imported')\nclass Stack: ..."})
    program = f"print('started')\n{first}\nfrom evoformer import Stack\nimport boltz.model"
    write(python.folder, {script: program})
    paths = python.variables.get("PYTHONPATH", "").split(os.pathsep)
    if place == "PYTHONPATH":
        paths.insert(0, str(project))
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    result = python.start(script, EVOFORMER_REPLACE="layers,deepspeed,cuequivariance", **variables)
    assert result.stdout == "started\nimported\n"
    said = f"evoformer: nothing is replaced while {project / file} has our package's name."
    assert result.stderr == (f"{said} Rename it.\n" if first else "")


def test_a_projects_folder_of_that_name_is_shared_with_the_start_up_folder(bare):
    package = bare.copy_package(bare.folder / "elsewhere")
    write(bare.folder, {"evoformer/stack.py": "print('its own')"})
    result = bare.run("import evoformer.stack" + WHOSE_OP, PYTHONPATH=str(package / "_startup"))
    assert result.stdout == "its own\n" + OURS


def test_a_pythons_own_install_comes_before_the_start_up_folders(bare):
    own, central = bare.install(), bare.copy_package(bare.folder / "central")
    code = "import evoformer; print(*evoformer.__path__)"
    assert bare.run(code, PYTHONPATH=str(central / "_startup")).stdout == f"{own}\n"
    (bare.site_packages / "evoformer.pth").unlink()
    assert bare.run(code, PYTHONPATH=str(central / "_startup")).stdout == f"{own}\n"


@pytest.mark.parametrize(
    ("code", "lines"),
    [
        ("import json", 0),
        ("import importlib.util; importlib.util.find_spec('deepspeed')", 0),
        ("try: import deepspeed.ops.deepspeed4science\nexcept ImportError: pass", 1),
        ("import boltz.model.trunk, boltz.model.heads", 1),
    ],
)
def test_a_python_that_is_too_old_says_so_when_it_matters(bare, code, lines):
    write(bare.site_packages, HOLLOW_MODEL | {"boltz/model/heads.py": ""})
    hook = bare.expose() / "_startup/sitecustomize.py"
    hook.write_text("import sys; sys.hexversion = 0x030900F0\n" + hook.read_text())
    said = bare.run(code, "layers,deepspeed").stderr
    assert said.count("Use Python 3.10") == len(said.splitlines()) == lines


@pytest.mark.parametrize("name", ["_startup/sitecustomize.py", "compat/__init__.py"])
def test_what_an_old_python_runs_has_its_syntax(name):
    assert ast.parse((PACKAGE / name).read_text(), feature_version=(3, 7)).body


def test_the_status_says_what_is_replaced(python):
    assert json.loads(python.run(REPORT, None).stdout) == {"libraries": {}, "problem": None}
    report = json.loads(python.run(REPORT).stdout)
    assert report["problem"] is None
    assert "pip install deepspeed" in report["libraries"]["deepspeed"]
    assert "triangle_multiplicative_update" in report["libraries"]["cuequivariance"]


@pytest.mark.parametrize("fault", ["no folder", "hidden folder", "misspelt"])
def test_doctor_reports_a_variable_that_does_nothing(bare, fault):
    package = bare.expose()
    theirs = write(bare.folder / "theirs", {"sitecustomize.py": ""})
    paths = {
        "no folder": [package.parent],
        "hidden folder": [theirs, package / "_startup", package.parent],
        "misspelt": [package / "_startup", package.parent],
    }
    result = bare.start(
        *("-m", "evoformer", "doctor", "--json"),
        status=1,
        PYTHONPATH=os.pathsep.join(map(str, paths[fault])),
        EVOFORMER_REPLACE="cueq" if fault == "misspelt" else "deepspeed",
    )
    report = json.loads(result.stdout)
    words = "'cueq' is not" if fault == "misspelt" else f"Put {package / '_startup'} first"
    assert report["replaces"] == {}
    assert any(words in problem for problem in report["problems"])


def test_doctor_shows_what_is_replaced(installed):
    result = installed.start("-m", "evoformer", "doctor", status=1, EVOFORMER_REPLACE="deepspeed")
    assert "Replaces   DeepSpeed's Evoformer attention" in result.stdout
    assert "cuEquivariance" not in result.stdout


@pytest.mark.parametrize("value", ["", "layers"])
def test_the_commands_run_through_the_folder_alone(bare, value):
    package = bare.copy_package(bare.folder / "central")
    write(package.parent, {"torch.py": "raise SystemExit('a neighbour of the package was seen')"})
    variables = {"PYTHONPATH": str(package / "_startup"), "EVOFORMER_REPLACE": value}
    report = json.loads(
        bare.start("-m", "evoformer", "doctor", "--json", status=1, **variables).stdout
    )
    assert (report["version"], list(report["replaces"])) == (__version__, value.split())


@pytest.mark.parametrize("name", ["attention", "accelerate"])
def test_a_python_with_no_torch_is_told_so(bare, name):
    real = PACKAGE / "_startup"  # whose ops are more than names
    said = bare.run(f"from evoformer import {name}", None, status=1, PYTHONPATH=str(real)).stderr
    assert f"evoformer.{name} needs torch 2.1 or later, and {bare.python} has none" in said


@pytest.mark.parametrize(
    ("then", "expected"),
    [
        ("pass", "slow"),
        ("collector.restore()", "own"),
        ("time.monotonic = lambda: math.inf; gc.collect()", "own"),
        ("gc.set_threshold(5000); collector.restore()", "5000"),
    ],
)
def test_the_collector_is_slowed_only_while_a_model_starts(installed, then, expected):
    write(installed.site_packages, {"boltz/__init__.py": ""})
    code = f"""
    import gc, math, time
    from evoformer.compat import collector
    own = gc.get_threshold()[0]
    import boltz
    {then}
    print({{own: "own", 200_000: "slow"}}.get(gc.get_threshold()[0], gc.get_threshold()[0]))
    """
    assert installed.run(code, "layers").stdout.strip() == expected

"""`evoformer doctor --python`. ci/central tries it on real environments, through every check."""

import json
import platform
import shlex
import shutil

import pytest

from evoformer import __version__
from evoformer.cli import main
from evoformer.doctor import elsewhere
from evoformer.survey import health
from tests.compat.conftest import PACKAGE, Environment, write
from tests.standin.driver import V100
from tests.standin.machine import Machine

TORCH = "__version__ = '2.5.1'\nclass version: cuda = None"


@pytest.fixture
def other(tmp_path, monkeypatch):
    """An environment with a torch of its own and no evoformer, in a folder with a space."""
    for name in "PYTHONPATH", "EVOFORMER_REPLACE":
        monkeypatch.delenv(name, raising=False)
    environment = Environment(tmp_path / "my models")
    write(environment.site_packages, {"torch.py": TORCH})
    # Neither is what a job imports, unless its script lies there.
    monkeypatch.chdir(write(tmp_path, {"torch.py": "1 / 0", "evoformer.py": "1 / 0"}))
    return environment


@pytest.fixture
def doctor(capfd):
    def run(python):
        assert main(["doctor", "--json", "--python", str(python)]) == 1
        (line,) = capfd.readouterr().out.splitlines()
        report = json.loads(line)
        assert health.is_report(report) and health.read_report(report).seen.problems
        return report

    return run


@pytest.mark.parametrize("form", ["path", "folder", "home", "command"])
def test_the_report_is_of_the_other_environment(other, doctor, monkeypatch, form):
    monkeypatch.setenv("HOME", str(other.folder))
    noisy = ["sh", "-c", 'printf banner; "$@"; echo {}', "sh", str(other.python)]
    forms = {"path": other.python, "folder": other.folder / "venv", "home": "~/venv/bin/python"}
    report = doctor(forms.get(form) or shlex.join(noisy))
    assert report["python"] == {"path": str(other.python), "version": platform.python_version()}
    assert (report["version"], report["torch"]["version"]) == (__version__, "2.5.1")


def test_the_text_names_the_python(other, capfd):
    assert main(["doctor", "--python", str(other.python)]) == 1
    text = capfd.readouterr().out
    assert text.startswith("Host ") and f"{other.python}\ntorch      2.5.1, without CUDA" in text


@pytest.mark.parametrize("has_folder", [False, True])
def test_the_hook_is_judged_as_a_job_would_have_it(other, doctor, monkeypatch, has_folder):
    monkeypatch.setenv("EVOFORMER_REPLACE", "layers")
    monkeypatch.setenv("PYTHONPATH", str(PACKAGE / "_startup") * has_folder)
    report = doctor(other.python)
    assert list(report["replaces"]) == ["layers"] * has_folder
    assert any("start-up hook" in problem for problem in report["problems"]) != has_folder


def test_an_environment_with_no_torch(other, doctor):
    (other.site_packages / "torch.py").unlink()
    assert "name it with --python" in doctor(other.python)["problems"][-1]


@pytest.mark.parametrize(
    ("python", "file", "said"),
    [
        ("/absent/python", {}, "/absent/python cannot be started"),
        ("false", {}, "`false` ended with status 1 before"),
        ("true", {}, "`true` ended with status 0 before"),
        (None, {"torch.py": "import os; os.kill(os.getpid(), 9)"}, "was killed"),
        (None, {"old.pth": "import sys; sys.hexversion = 0x030900F0"}, "older than Python 3.10"),
    ],
)
def test_a_python_that_gives_no_report_fails_the_node(other, doctor, tmp_path, python, file, said):
    write(other.site_packages, file)
    with Machine(tmp_path, [V100]).active():
        report = doctor(python or other.python)
    (problem,) = report["problems"]
    assert said in problem
    assert (report["python"], report["gpus"][0]["capability"]) == (None, "7.0")


def test_a_container_that_cannot_see_the_install(other, doctor, monkeypatch):
    package = other.copy_package(other.folder / "central")
    monkeypatch.setattr(elsewhere, "STARTUP_FOLDER", str(package / "_startup"))
    shutil.rmtree(package)
    assert f"cannot read {package}. Bind" in doctor(other.python)["problems"][0]


@pytest.mark.parametrize("python", ["", " ", "apptainer exec 'image.sif python"])
def test_an_option_that_names_nothing_is_refused(python, capsys):
    assert main(["doctor", "--python", python]) == 2
    assert "--python is" in capsys.readouterr().err

import json
from pathlib import Path

import pytest

from evoformer.cli import main


@pytest.fixture(autouse=True)
def no_slurm(tmp_path, monkeypatch):
    """These tests must not reach a cluster that they happen to run on."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write():
    def run(**files):
        for name, data in files.items():
            Path(name).write_bytes(data.encode() if isinstance(data, str) else data)
        return list(files)

    return run


@pytest.fixture
def survey(capsys):
    def run(*arguments):
        status = main(["survey", "--json", *arguments])
        report = json.loads(capsys.readouterr().out)
        assert status == (2 if "error" in report else 0 if report["ok"] else 1)
        return report

    return run


@pytest.fixture
def screen(capsys):
    def run(*arguments):
        assert main(["survey", *arguments]) in (0, 1)
        return capsys.readouterr().out

    return run

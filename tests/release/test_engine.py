"""Which of a release's containers see the caller's unit cache."""

import platform
from pathlib import Path

import pytest

from ci.release import engine, steps
from ci.release.matrix import load_matrix
from evoformer.build import unit_cache


@pytest.fixture
def commands(monkeypatch):
    commands = []
    monkeypatch.setattr(engine, "run", commands.append)
    return commands


@pytest.fixture
def release(tmp_path, monkeypatch):
    monkeypatch.setattr(steps, "find_engine", lambda: "podman")
    monkeypatch.setattr(steps.Release, "_source", Path("source"))
    monkeypatch.setattr(steps.Release, "_wheels", lambda _: [])
    monkeypatch.setattr(steps, "load_manifest", lambda _: None)
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    return steps.Release(load_matrix(), tmp_path, None, False)


def test_a_module_job_shares_it_but_the_comparison_compiles_afresh(
    release, commands, tmp_path, monkeypatch
):
    monkeypatch.setenv(unit_cache.VARIABLE, str(tmp_path / "units"))
    sharing = {f"--volume={tmp_path}/units:/units", f"--env={unit_cache.VARIABLE}=/units"}
    release.module("7.0")
    assert sharing <= set(commands[-1])
    assert (tmp_path / "units").is_dir()  # or Docker would make it, for root
    release.compare()
    assert "--out=/out/one-step" in commands[-1]
    assert not sharing & set(commands[-1])


def test_with_no_cache_nothing_more_is_mounted(release, commands, monkeypatch):
    monkeypatch.setenv(unit_cache.VARIABLE, "")
    release.module("7.0")
    assert sum(word.startswith("--volume") for word in commands[-1]) == 2

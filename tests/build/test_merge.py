"""Separate builds of tiny sources, merged."""

import json
import shutil

import pytest

from evoformer.archs.parser import parse_targets
from evoformer.build.merge import merge
from evoformer.build.pipeline import build_from_modules
from evoformer.build.sources import Sources
from evoformer.errors import BuildError
from tests.build.tiny_tree import build, contents, edit

ARCHS = "7.0;8.0+PTX"


@pytest.fixture
def jobs(tree):
    return [build(tree, target, f"job-{target}").directory for target in ARCHS.split(";")]


def merged(tree, jobs, archs=ARCHS):
    return merge(jobs, parse_targets(archs), Sources(tree / "csrc"), tree / "merged")


def rewrite_manifest(folder, change):
    document = json.loads((folder / "manifest.json").read_text())
    change(document["modules"][0])
    (folder / "manifest.json").write_text(json.dumps(document))


def test_merged_modules_make_the_bytes_of_a_one_step_build(tree, jobs, monkeypatch):
    manifest = merged(tree, reversed(jobs))
    assert manifest.launcher is None
    shutil.rmtree(tree / "work")
    build(tree, ARCHS, "one-step")

    monkeypatch.setenv("EVOFORMER_ARCHS", ARCHS)
    monkeypatch.setenv("EVOFORMER_CUDA_HOME", str(tree / "no toolkit is needed"))
    build_from_modules(manifest.directory, tree, tree / "wheel", tree / "wheel-work")
    assert contents(tree / "wheel") == contents(tree / "one-step")


def test_the_list_and_the_modules_must_agree(tree, jobs):
    with pytest.raises(BuildError) as refusal:
        merged(tree, [*jobs, jobs[0]], "7.0;8.0;9.0")
    assert "sm_90a was requested, and is missing" in str(refusal.value)
    assert "compute_80 was not requested" in str(refusal.value)
    assert "sm_70 comes twice" in str(refusal.value)
    assert not (tree / "merged").exists()


def test_a_job_from_other_sources_is_refused(tree, jobs):
    edit(tree, "device/unit.cuh", "^ 1", "^ 2")
    build(tree, "7.0", "job-7.0")
    with pytest.raises(BuildError, match=r"job-8.0\+PTX comes from other sources") as refusal:
        merged(tree, jobs)
    assert "job-7.0" not in str(refusal.value)


def test_every_kind_of_damage_is_named(tree, jobs):
    rewrite_manifest(jobs[0], lambda module: module.update(compiler="12.1"))
    rewrite_manifest(jobs[0], lambda module: module["units"].pop("staging"))
    (jobs[1] / "compute_80/staging.ptx").write_text("cut short")
    with pytest.raises(BuildError) as refusal:
        merged(tree, [*jobs, tree / "lost"])
    for fault in (
        "Different compilers built them: sm_70 by 12.1",
        "sm_70 does not hold the kernels",
        "staging.ptx is damaged",
        "lost/manifest.json is missing",
    ):
        assert fault in str(refusal.value)


def test_a_wheel_refuses_merged_modules_that_lack_a_gpu(tree, jobs, monkeypatch):
    monkeypatch.setenv("EVOFORMER_ARCHS", "7.0;7.5")
    with pytest.raises(BuildError, match="sm_75 was requested, and is missing"):
        build_from_modules(jobs[0], tree, tree / "wheel", tree / "work")
    assert not (tree / "wheel").exists()

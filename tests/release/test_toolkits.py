"""ci/toolkits: what it chooses, what fails it, and that its table has each toolkit that we name."""

import re
from pathlib import Path

import pytest

from ci.release.matrix import ROOT, load_matrix
from ci.toolkit_check import __main__ as command
from ci.toolkit_check.sample import full_plan, sample
from evoformer.archs.parser import parse_targets
from evoformer.build import unit_cache
from evoformer.build.sources import Sources
from evoformer.build.toolchain import find_device_compiler
from tests.build.test_plan import nvrtc
from tests.build.tiny_tree import edit, write_tiny_tree

MATRIX = load_matrix()
VERSION = r"1\d\.(?:\d+|x)"


def toolkits_named_in(text):
    """A CUDA version counts unless its paragraph is about drivers or builds of torch."""
    found = set()
    for paragraph in text.split("\n\n"):
        names = r"NVRTC\s|nvrtc(?:-cu12)?==|CUDA-|cuda@:?|'CUDA', '|toolkit\s+older\s+than\s"
        if not re.search("driver|torch", paragraph, re.I):
            names += r"|CUDA\s"
        series = rf"(?:{names})({VERSION}(?:(?:,|\s+(?:and|or|to))\s+{VERSION})*)"
        cells = re.findall(series, paragraph)
        heading, *rows = [line.split("|") for line in paragraph.splitlines()] or [[]]
        if " NVRTC " in heading or " Toolchain " in heading:
            column = heading.index(" NVRTC " if " NVRTC " in heading else " CUDA ")
            cells += [row[column] for row in rows]
        found.update(re.findall(VERSION, " ".join(cells)))
    return {name if name in MATRIX.toolkits else as_major(name) for name in found}


def as_major(version):
    major = version.partition(".")[0]
    return major if major in MATRIX.toolkits else version


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("with NVRTC 12.2, 12.3 or\n13.x and a driver", {"12.2", "12.3", "13"}),
        ("('CUDA', '12.4.0', '', SYSTEM)", {"12.4"}),
        ('depends_on("cuda@11.8:")', {"11.8"}),
        ("Build it with CUDA 12.5.", {"12.5"}),
        ("| NVRTC | GPUs |\n|---|---|\n| 12.1 to 12.4 | 5.0 to 12.0 |", {"12.1", "12.4"}),
        ("It needs a driver for CUDA 12.4, and a 12.0 GPU.", set()),
    ],
)
def test_the_search_tells_a_toolkit_from_a_driver_or_a_gpu(text, named):
    assert toolkits_named_in(text) == named


def test_the_table_is_exactly_the_toolkits_that_the_recipes_and_the_docs_name():
    patterns = ["README.md", "docs/*.md", "recipes/**/*.eb", "recipes/**/*.py", "containers/*"]
    named = {
        version: path.name
        for pattern in patterns
        for path in ROOT.glob(pattern)
        for version in toolkits_named_in(path.read_text())
    }
    assert named.keys() == MATRIX.toolkits.keys(), named


@pytest.mark.parametrize("each_width", [False, True])
@pytest.mark.parametrize("version", MATRIX.toolkits)
def test_the_sample_has_every_source_for_each_target_and_with_each_define(version, each_width):
    device = nvrtc(*map(int, f"{version}.0".split(".")[:2]))
    whole = full_plan(parse_targets(MATRIX.archs), Sources(ROOT / "csrc").files, device)
    chosen = sample(whole, each_width)
    widths = ("EVO_WIDTH=", "EVO_CHANNELS=")
    ignored = ("EVO_UNIT=",) if each_width else ("EVO_UNIT=", *widths)

    def met(plan):
        return {
            (unit.source, choice)
            for module in plan
            for unit in module.units
            for choice in (str(module.target), *unit.defines)
            if not choice.startswith(ignored)
        }

    listed = {str(path.relative_to(ROOT / "csrc")) for path in ROOT.glob("csrc/**/*.cu")}
    assert {source for source, _ in met(chosen)} == listed
    assert met(chosen) == met(whole)
    assert 2 * sum(len(m.units) for m in chosen) < sum(len(m.units) for m in whole)


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """Tiny sources, and this environment's NVRTC in the place of every toolkit."""
    home = Path(find_device_compiler().library).parent
    monkeypatch.setenv("EVOFORMER_CUDA_HOME", str(home))  # so that main's change is undone
    monkeypatch.delenv(unit_cache.VARIABLE, raising=False)
    monkeypatch.setattr(command, "install", lambda *_: home)
    monkeypatch.setattr(command, "ROOT", tmp_path)
    return write_tiny_tree(tmp_path)


def run_on_this_toolkit():
    return command.main([str(find_device_compiler().version)])


def test_a_source_that_no_unit_compiles_fails_it(tree, capfd):
    (tree / "csrc/ops/new.cu").touch()
    assert run_on_this_toolkit() == 1
    assert "No unit compiles csrc/ops/new.cu" in capfd.readouterr().err


def test_a_compiler_of_another_version_fails_it(tree, capfd):
    assert command.main([MATRIX.oldest_nvrtc]) == 1
    assert f"is NVRTC {find_device_compiler().version}" in capfd.readouterr().err


def test_it_compiles_and_reads_back(tree, monkeypatch, capfd):
    monkeypatch.setattr(command, "sample", lambda plan, each_width: sample(plan[:1], each_width))
    assert run_on_this_toolkit() == 0
    edit(tree, "ops/attention/staging/kernels.cu", "*out = 2;", "")
    assert run_on_this_toolkit() == 1
    assert "evoformer_gather_dbias compiled to nothing" in capfd.readouterr().err

"""The cache of compiled units, in real builds of tiny sources."""

import os
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from evoformer._ops import registry
from evoformer.archs.parser import parse_targets
from evoformer.build import options, unit_cache
from evoformer.build.plan import make_plan
from evoformer.build.sources import Sources
from evoformer.build.steps import unit_steps
from evoformer.build.toolchain import find_device_compiler
from evoformer.errors import BuildError
from tests.build.tiny_tree import build, contents, edit, write_tiny_tree

EVERYTHING = {"launcher", "sm_80 staging", "sm_80 f16_d16"}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv(unit_cache.VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


def build_afresh(tree, archs="8.0"):
    for name in ("work", "out"):
        shutil.rmtree(tree / name, ignore_errors=True)
    build(tree, archs)
    return contents(tree / "out")


def test_another_folder_gets_the_same_bytes_without_compiling(tree, tmp_path, cache, compiled):
    first = build_afresh(tree, "8.0+PTX")
    assert compiled() == EVERYTHING
    assert build_afresh(write_tiny_tree(tmp_path / "other"), "8.0+PTX") == first
    assert compiled() == {"launcher"}


def test_an_empty_variable_means_no_cache(tree, monkeypatch, compiled):
    monkeypatch.setenv(unit_cache.VARIABLE, "")
    monkeypatch.chdir(tree)
    for _ in range(2):
        build_afresh(tree)
        assert compiled() == EVERYTHING
    assert not list(tree.rglob("*.unit"))


def test_the_key_follows_sources_options_and_compiler_but_no_path(tree, tmp_path, monkeypatch):
    real = find_device_compiler()

    def key(archs="8.0", folder="toolkit", library="one", builtins="two"):
        toolkit = tmp_path / f"{folder}-{library}-{builtins}"
        toolkit.mkdir(exist_ok=True)
        (toolkit / "libnvrtc.so.12").write_text(library)
        (toolkit / "libnvrtc-builtins.so.12.9").write_text(builtins)
        device = replace(real, library=toolkit / "libnvrtc.so.12")
        plan = make_plan(parse_targets(archs), device)
        return unit_steps(plan, Sources(tree / "csrc"), device)[1].key

    assert key(folder="moved") == key()
    keys = [key(), key(archs="8.6"), key(library="One"), key(builtins="Two")]
    edit(tree, "common/sizes.h", "2048", "4096")
    keys.append(key())
    monkeypatch.setattr(options, "NVRTC_OPTIONS", ("-std=c++20",))
    keys.append(key())
    staging, unit = registry.UNITS["sm80"]
    monkeypatch.setitem(registry.UNITS, "sm80", [staging, replace(unit, defines=("OTHER=1",))])
    keys.append(key())
    assert len(set(keys)) == len(keys)


def cut_short(entry, other):
    entry.write_bytes(entry.read_bytes()[:-40])


def flip_a_bit(entry, other):
    data = bytearray(entry.read_bytes())
    data[200] ^= 1
    entry.write_bytes(data)


def swap(entry, other):
    shutil.copy(other, entry)


def repack_with_the_ptx_cut_short(entry, other):
    with zipfile.ZipFile(entry) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(entry, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data[:-8] if name.endswith(".ptx") else data)


@pytest.mark.parametrize("damage", [cut_short, flip_a_bit, swap, repack_with_the_ptx_cut_short])
def test_a_damaged_entry_is_compiled_again_and_replaced(tree, cache, compiled, damage):
    sound = build_afresh(tree, "8.0+PTX")
    staging, unit = sorted(cache.iterdir(), key=lambda path: path.stat().st_size)
    damage(unit, staging)
    compiled()
    assert build_afresh(tree, "8.0+PTX") == sound
    assert compiled() == {"launcher", "sm_80 f16_d16"}
    assert build_afresh(tree, "8.0+PTX") == sound
    assert compiled() == {"launcher"}


def test_what_the_cache_gives_is_still_read_back(tree, cache, compiled):
    edit(tree, "ops/attention/staging/kernels.cu", "*out = 2;", "")
    for expected in (EVERYTHING, {"launcher"}):
        with pytest.raises(BuildError, match="evoformer_gather_dbias compiled to nothing"):
            build_afresh(tree)
        assert compiled() == expected


def test_a_failed_build_keeps_the_units_that_compiled_and_no_other(tree, cache, monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "3")
    edit(tree, "device/unit.cuh", "__syncthreads", "misspelt")
    with pytest.raises(BuildError, match="A compiler failed"):
        build(tree)
    (entry,) = cache.iterdir()
    with zipfile.ZipFile(entry) as archive:
        assert "sm_80/staging.cubin" in archive.namelist()


def test_builds_can_share_it_at_once(tree, tmp_path, cache, compiled):
    trees = [write_tiny_tree(tmp_path / name) for name in "abc"]
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(build_afresh, trees))
    assert [path.suffix for path in cache.iterdir()] == [".unit"] * 2
    compiled()
    assert results == [build_afresh(tree)] * 3
    assert compiled() == {"launcher"}


def test_it_drops_what_was_used_longest_ago_and_nothing_else(tree, cache, monkeypatch):
    build(tree)
    used = set(cache.iterdir())
    build(tree, "7.0")
    (cache / "notes.txt").write_text("mine")
    (cache / f"{'0' * 64}.unit.abandoned").write_text("half")
    for path in cache.iterdir():
        os.utime(path, (0, 0 if path in used else 1))
    monkeypatch.setattr(unit_cache, "MAX_BYTES", sum(path.stat().st_size for path in used))
    build(tree)
    assert set(cache.iterdir()) == {*used, cache / "notes.txt"}


def test_an_unusable_cache_is_reported_and_the_build_goes_on(tree, cache, capfd):
    cache.write_text("a file")
    assert build(tree).modules
    assert "Cannot add to the unit cache" in capfd.readouterr().out

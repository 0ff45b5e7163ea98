"""What is particular to SIF and squashfs, with the real mksquashfs and unsquashfs."""

import random
import shutil
import tempfile
from pathlib import Path

import pytest

from evoformer.audit.reader import limits
from tests.audit import packed
from tests.audit.made_up import fatbin, library, write_tree
from tests.audit.packed import PRIMARY, SQUASHFS, squashfs

VOLTA, AMPERE = library(fatbin("sm_70")), library(fatbin("sm_80"))


def test_the_partitions_of_a_sif(audit, tmp_path):
    def partition(files, role, *options):
        folder = write_tree(Path(tempfile.mkdtemp(dir=tmp_path)), files)
        return squashfs(folder, *options), SQUASHFS, role

    image = packed.sif(
        partition({"a.so": AMPERE}, packed.OVERLAY, "-p", "b.so c 0 0 0 0 0"),
        partition({"a.so": VOLTA, "b.so": VOLTA}, PRIMARY),
        partition({"c.so": AMPERE}, packed.DATA),
        (bytes(9), packed.EXT3, packed.OVERLAY),
    )
    outcome = audit(image, "--require=8.0")
    assert outcome.images() == [("sm_80", ["k"])] * 2
    assert outcome.files[-1]["path"].endswith("input[3]/c.so")
    assert "partition 4 is ext3" in outcome.finding("unknown")["message"]


def test_a_corrupt_file_in_a_squashfs_does_not_hide_its_neighbours(audit, tmp_path):
    noise = bytes(random.Random(0).choices(b"ab", k=100_000))
    files = {"a.so": AMPERE, "b.so": AMPERE + b"b", "c.so": VOLTA + noise, "d.so": AMPERE + b"d"}
    image = bytearray(squashfs(write_tree(tmp_path / "t", files), "-no-fragments"))
    image[5000:5100] = bytes(100)
    outcome = audit(image)
    assert outcome.images() == [("sm_80", ["k"])] * 3
    assert outcome.finding("unknown")["path"].endswith("c.so")


def test_a_name_that_looks_like_a_line_of_the_listing_shifts_no_other_file(audit, tmp_path):
    odd = "b\n-rw-r--r-- 0/0 7 2020-01-01 00:00 squashfs-rootc"
    tree = write_tree(tmp_path / "t", {"a": b"a", odd: b"b", "d.so": AMPERE})
    outcome = audit(squashfs(tree), "--require=8.0")
    assert (outcome.images(), outcome.code) == ([("sm_80", ["k"])], {"8.0": "unknown"})


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (None, "`unsquashfs`, which is not on PATH (install squashfs-tools"),
        ("echo unsquashfs version 4.4", "lacks (install squashfs-tools 4.5"),
        (f"echo version 4.6; [ $1 = -version ] || exec {shutil.which('sleep')} 9", "gave nothing"),
        ("echo version 4.6; echo drwxr-xr-x 0/0 3 2020-01-01 00:00 squashfs-root", "only a part"),
    ],
    ids=["missing", "old", "silent", "short"],
)
def test_an_unfit_unsquashfs_is_named(audit, tmp_path, monkeypatch, script, cause):
    image = squashfs(write_tree(tmp_path / "t", {"op.so": AMPERE}))
    if script:
        write_tree(tmp_path, {"unsquashfs": f"#!/bin/sh\n{script}".encode()})
        (tmp_path / "unsquashfs").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    if cause == "gave nothing":
        monkeypatch.setattr(limits, "MAX_SILENT_SECONDS", 0.1)
    assert cause in audit(image).finding("unusable")["message"]

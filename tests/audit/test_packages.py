"""Every format gives the answer that its unpacked tree gives, or says what it could not read."""

import gzip
import json
import os
import sys
import tempfile
import tracemalloc
from pathlib import Path

import pytest

from evoformer.audit.reader import compression, limits, streams
from evoformer.audit.reader.scan import scan
from tests.audit import packed
from tests.audit.made_up import elf, fatbin, library, ptx, static_library, wheel, write_tree
from tests.audit.outcome import Outcome
from tests.audit.packed import COMPRESSIONS, PRIMARY, SQUASHFS, gnu_tar, gzipped, squashfs, tar
from tests.released import stored

VOLTA, AMPERE = library(fatbin("sm_70")), library(fatbin("sm_80"))
SITE = "opt/venv/lib/python3.11/site-packages"

PACKERS = {
    **{
        f"a.tar{suffix}": lambda tree, compress=compress: compress(gnu_tar(tree))
        for suffix, compress in COMPRESSIONS.items()
    },
    "pax.tgz": lambda tree: gzipped(gnu_tar(tree, "--format=pax")),
    "a.conda": lambda tree: packed.conda(gnu_tar(tree)),
    "a.sqsh": squashfs,
    "a.sif": lambda tree: packed.sif((squashfs(tree, "-comp", "zstd"), SQUASHFS, PRIMARY)),
    "a.sif.gz": lambda tree: gzipped(PACKERS["a.sif"](tree)),
    "a.simg": lambda tree: b"#!/usr/bin/env run-singularity\n" + squashfs(tree),
    "docker.tar": lambda tree: packed.docker(gnu_tar(tree)),
    "docker.tar.gz": lambda tree: gzipped(packed.docker(gnu_tar(tree))),
    "oci.tar": lambda tree: tar(packed.oci_files(gzipped(gnu_tar(tree)))),
    "no suffix": lambda tree: gzipped(gnu_tar(tree)),
}


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    files = {
        f"{SITE}/nvidia/old.so": VOLTA,
        f"{SITE}/nvidia/new.so.1": AMPERE,
        f"{SITE}/old-1.0.dist-info/RECORD": b"nvidia/old.so,,\n",
        f"{SITE}/new-2.0.dist-info/RECORD": b"nvidia/new.so.1,,\nnvidia/new.so,,\n",
        f"{SITE}/cut/cut.so": AMPERE[:-9],
        "opt/op.whl": wheel({"op.so": AMPERE}),
        "opt/libop.a": static_library({"op.o": VOLTA}),
        "opt/odd -> [é]*\\\n\udcff.ptx": ptx("compute_80", ["k"]),
        f"opt/{'long' * 40}/-op.so": AMPERE,
        "opt/empty": b"",
    }
    files |= {f"opt/modules/{name}": data for name, data in stored.files().items()}
    root = write_tree(tmp_path_factory.mktemp("packed") / "tree", files)
    links = {f"{SITE}/nvidia/new.so": "new.so.1", "opt/old.so": f"../{SITE}/nvidia/old.so"}
    for name, target in (links | {"lib": "opt", "opt/up": "..", "gone": "a -> b"}).items():
        (root / name).symlink_to(target)
    return root


def answer(path, inside=None):
    outcome = Outcome(path, "--require=7.0;8.0")
    return outcome.status, json.dumps(outcome.report).replace(str(inside or path), "")


@pytest.fixture(scope="module")
def unpacked(tree):
    status, report = answer(tree)
    packages = [os.path.basename(package["path"]) for package in json.loads(report)["packages"]]
    assert sorted(packages) == ["", "cut", "new-2.0", "old-1.0", "op.whl"]
    return status, report


@pytest.mark.parametrize("name", PACKERS)
def test_a_package_gives_the_answer_of_its_tree(tree, unpacked, tmp_path, name):
    write_tree(tmp_path, {name: PACKERS[name](tree)})
    assert answer(tmp_path / name) == unpacked
    assert answer(tmp_path, inside=tmp_path / name) == unpacked


@pytest.mark.parametrize("name", ["a.tar.gz", "a.sif", "docker.tar.gz"])
def test_the_answer_does_not_depend_on_what_fits_in_memory(
    tree, unpacked, tmp_path, monkeypatch, name
):
    for constant in "_LOOK_BACK", "_HELD_IN_MEMORY", "_WORTH_A_RESTART":
        monkeypatch.setattr(streams, constant, 100)
    monkeypatch.setattr("evoformer._binary.limits._MAX_CACHED_BYTES", 0)
    write_tree(tmp_path, {name: PACKERS[name](tree)})
    assert answer(tmp_path / name) == unpacked


@pytest.mark.parametrize("name", ["tiny.sif", "tiny-docker.tar", "tiny-oci.tar"])
def test_what_apptainer_and_podman_really_write(audit, name):
    """ci/images made these, from a folder `tiny` that holds one made-up library."""
    data = gzip.decompress((Path(__file__).parent / "images" / f"{name}.gz").read_bytes())
    outcome = audit(data, "--require=8.0", "--strict")
    assert (outcome.status, outcome.images()) == (0, [("sm_80", ["k"])])
    assert outcome.files[0]["path"].endswith("input/tiny/op.so")


@pytest.fixture
def small(tmp_path):
    return write_tree(tmp_path / "small", {"op.so": AMPERE})


@pytest.mark.parametrize("name", PACKERS)
def test_a_package_that_is_cut_off_is_never_passed(small, tmp_path, name):
    data, folder = PACKERS[name](small), tmp_path / "images"
    content = len(data.rstrip(b"\0"))  # padding may go
    for size in content // 2, content - 9:
        write_tree(folder, {name: data[:size], "sound.so": AMPERE})
        assert Outcome(folder / name).status == 2
        found = Outcome(folder, "--require=8.0")
        assert (found.status, found.code) == (1, {"8.0": "unknown"})


@pytest.mark.parametrize("tail", [b"", b"x" * 512, bytes(1024) + tar({"op.so": VOLTA})], ids=len)
def test_a_tar_file_must_end_properly(audit, tail):
    assert "cut off" in audit(tar({"op.so": AMPERE})[:-1024] + tail).finding("unusable")["message"]


@pytest.mark.parametrize("option", ["--format=v7", "--format=gnu -S", "--format=pax -S"])
def test_old_and_sparse_tar_files(audit, tmp_path, option):
    data = library(fatbin("sm_80"), rodata=bytes(1 << 16) + b"k\0")
    with open(write_tree(tmp_path / "t", {"op.so": b""}) / "op.so", "wb") as file:
        file.write(data[:4096])
        file.seek(1 << 16)
        file.write(data[1 << 16 :])
    archive = gzipped(gnu_tar(tmp_path / "t", *option.split()))
    assert audit(archive, name="a.tgz").images() == [("sm_80", ["k"])]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.tar.lz", b"LZIP\1" + bytes(99), "compression other than"),
        ("a.tgz", gzipped(gzipped(tar({}))), "compression other than"),
        ("a.sif", b"", "cut off"),
        ("a.conda", wheel({"metadata.json": b""}), "lacks the pkg-"),
        ("a.rpm", b"\xed\xab\xee\xdb", "RPM"),
        ("a.7z", b"7z\xbc\xaf\x27\x1c", "7-Zip"),
        ("a.img", bytes(1080) + b"\x53\xef\1\0\1\0", "ext3"),
        ("a.iso", bytes(32769) + b"CD001", "ISO"),
        ("a.sif", packed.sif((bytes(9), packed.EXT3, PRIMARY)), "partition 1 is ext3"),
        ("a.sif", packed.sif((bytes(9), packed.ENCRYPTED, PRIMARY)), "partition 1 is encrypted"),
        ("a.sif", packed.sif((bytes(9), packed.RAW, PRIMARY)), "partition 1 is raw"),
    ],
    ids=range(11),
)
def test_what_is_not_read_is_reported_as_its_own_package(tmp_path, name, data, cause):
    write_tree(tmp_path, {name: data, "sound.so": AMPERE})
    (unread,) = (binary for binary in scan([str(tmp_path)]).binaries if binary.faults)
    assert unread.package == str(tmp_path / name)
    assert cause in unread.faults[0]
    assert cause in scan([unread.path]).unusable[unread.path]


def test_files_that_only_look_like_packages_are_no_fault(tmp_path):
    files = {
        "model.pth.tar": wheel({"data.pkl": b""}),
        "old.pth.tar": b"\x80\2",
        "elmer.sif": b"Header\n",
        "ld.so.8.gz": gzipped(b".TH"),
        "empty.tar": bytes(10240),
        "test/recursion.tar": tar({"a": b"a" * 999})[:516],
        "test/testtar.tar": tar({"123/" * 125 + "longname": b"a"}),
        "op.so.gz": gzipped(AMPERE),
    }
    (binary,) = scan([str(write_tree(tmp_path, files))]).binaries
    assert (binary.path, binary.faults) == (str(tmp_path / "op.so.gz"), [])


@pytest.mark.parametrize(
    ("name", "module", "cure"),
    [("a.conda", "zstandard", "pip install lz4 zstandard"), ("a.tar.xz", "lzma", "without `lzma`")],
)
def test_a_missing_decoder_is_named(audit, small, monkeypatch, name, module, cure):
    data = PACKERS[name](small)
    monkeypatch.setitem(sys.modules, module, None)
    assert cure in audit(data, name=name).finding("unusable")["message"]


def test_no_room_for_a_temporary_copy_is_reported(audit, monkeypatch):
    monkeypatch.setattr(streams, "_HELD_IN_MEMORY", 0)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **how: open("/dev/full", "wb", **how))  # noqa: SIM115
    assert "set TMPDIR" in audit(gzipped(tar({"op.so": AMPERE}))).finding("unknown")["message"]


@pytest.mark.parametrize(
    "pack",
    [
        lambda data: tar({"inner.conda": data}),
        lambda data: packed.docker(tar({"inner.conda": data})),
        lambda data: packed.conda(tar({"inner.conda": data})),
    ],
    ids=["tar", "docker", "conda"],
)
def test_nesting_is_limited(audit, pack):
    data = gzipped(AMPERE)
    for _ in range(limits.MAX_NESTING):
        data = pack(data)
    assert audit(data, name="a.conda").images() == [("sm_80", ["k"])]
    assert "the limit" in audit(pack(data), name="a.conda").finding("unknown")["message"]


@pytest.mark.parametrize("name", ["a.tar.zst", "a.conda", "a.sif", "oci.tar"])
def test_expansion_is_limited(audit, tmp_path, monkeypatch, name):
    bomb = write_tree(tmp_path / "t", {"a.so": elf([(b".rodata", bytes(8 << 20))])})
    monkeypatch.setattr("evoformer._binary.limits._FREE_EXPANSION", 0)
    (finding,) = audit(PACKERS[name](bomb), name=name).findings
    assert "expand past the limit" in finding["message"]


def test_a_large_library_in_a_stream_is_not_held_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "_HELD_IN_MEMORY", 1 << 20)
    large = library(fatbin("sm_80"), rodata=bytes(40 << 20))
    write_tree(tmp_path, {"a.tar": tar(packed.oci_files(gzipped(tar({"op.so": large}))))})
    tracemalloc.start()
    try:
        (binary,) = scan([str(tmp_path)]).binaries
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
    assert binary.images[0].kernels


def test_each_layer_is_decompressed_twice_however_its_files_are_named(audit, monkeypatch):
    starts, decode = [], compression._decode_file
    monkeypatch.setattr(compression, "_decode_file", lambda *a: starts.append(a) or decode(*a))
    monkeypatch.setattr(streams, "_LOOK_BACK", 8192)
    monkeypatch.setattr(compression, "CHUNK", 4096)
    members = {}
    for number in range(20, 0, -1):
        members[f"p{number}/op.so"] = AMPERE + bytes(20_000)
        members[f"p{number}-1.dist-info/RECORD"] = f"p{number}/op.so,,".encode()
        members[f"link{number}.so"] = packed.link(f"p{21 - number}/op.so")
    assert len(audit(tar(packed.oci_files(gzipped(tar(members))))).images()) == 40
    assert len(starts) == 2

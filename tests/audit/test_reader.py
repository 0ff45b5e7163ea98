import os
import random
import struct
import sys
import zipfile

import pytest

from evoformer._binary.cubin import skim_cubin
from evoformer.audit.reader import limits
from evoformer.audit.reader.sources import Inflated
from tests.audit.made_up import (
    cubin,
    elf,
    entry,
    fatbin,
    growing,
    library,
    ptx,
    static_library,
    wheel,
)
from tests.audit.outcome import Outcome

LIBRARY = library(fatbin("sm_70", entry("sm_80", ["j", "k"], "zstd")))
IMAGES = [("sm_70", ["k"]), ("sm_80", ["j", "k"])]
LARGE = {"j": 600_000, "k": 4096}
WHOLE = {
    "library": LIBRARY,
    "wheel": wheel({"a.so": LIBRARY}),
    "archive": static_library({"a.o": LIBRARY}),
    "fatbin": fatbin("sm_80"),
    "cubin": cubin("sm_80", ["k"]),
}


@pytest.mark.parametrize("compression", [None, "lz4", "zstd"])
@pytest.mark.parametrize("target", ["sm_80", "compute_80"])
def test_every_encoding_gives_the_same_kernels(audit, target, compression):
    assert audit(fatbin(entry(target, LARGE, compression))).images() == [(target, ["j", "k"])]


@pytest.mark.parametrize("count", range(1, 40))
def test_a_linked_cubin_never_misleads_the_short_read(count):
    data = cubin("sm_80", ["ab", "cd", "ef"], strings_first=b"\0" + b"#" * count)
    pieces = growing(data, 1000)
    assert list(skim_cubin(pieces, len(data)).kernels) == ["ab", "cd", "ef"]
    assert next(pieces, None) is None


def test_a_large_library_is_skimmed_but_its_chain_of_blocks_is_checked(audit, monkeypatch):
    monkeypatch.setattr("evoformer.audit.reader.fatbin._SKIM_FROM_BYTES", 0)
    monkeypatch.delattr("evoformer._binary.cubin.read_cubin")
    image = entry("sm_80", LARGE, "zstd")
    assert audit(fatbin(image)).images() == [("sm_80", ["j", "k"])]
    blanked = image[:80].ljust(len(image), b"\0")
    assert audit(fatbin(blanked), "--require=8.0").code == {"8.0": "unknown"}


@pytest.mark.parametrize("step", [1, 7, 25, 1000])
def test_the_short_read_serves_an_ordinary_cubin(step):
    data = cubin("sm_80", LARGE)
    pieces = growing(data, step)
    assert skim_cubin(pieces, len(data)).kernels == LARGE
    assert len(next(pieces)) < 3000


def test_a_skimmed_cubin_whose_names_never_end_is_unreadable():
    data = cubin("sm_80", ["k"])[:100].ljust(5000, b"x")
    with pytest.raises(limits.Unreadable):
        skim_cubin(growing(data, 1000), len(data))


@pytest.mark.parametrize(
    ("rodata", "absent"),
    [(b"k\0xxlong_j\0", []), (b"xk\0long_j\0", []), (b"k\0ong_j\0long_jx\0", ["long_j"])],
)
def test_the_host_may_name_a_kernel_in_the_tail_of_a_string(audit, rodata, absent):
    data = library(fatbin("sm_70", entry("sm_80", ["k", "long_j"])), rodata=rodata)
    findings = [finding for finding in audit(data).findings if finding["rule"] == "unregistered"]
    assert [name for finding in findings for name in finding["kernels"]] == absent


@pytest.mark.parametrize(
    "data",
    [
        wheel({"a.so": LIBRARY, "a.py": b"pass", "empty": b""}),
        wheel({"a.so": LIBRARY}, zipfile.ZIP_STORED),
        wheel({"inner.zip": wheel({"b.a": static_library({"odd": b"x", "a.o": LIBRARY})})}),
    ],
    ids=["deflated", "stored", "nested"],
)
def test_archives_are_read_in_place(audit, data):
    assert audit(data).images() == IMAGES


def test_a_member_of_many_blocks_is_read_out_of_order(audit, monkeypatch):
    monkeypatch.setattr(Inflated, "BLOCK", 1000)
    noisy = library(fatbin("sm_70"), rodata=random.Random(0).randbytes(200_000) + b"k\0")
    outcome = audit(wheel({"a.so": noisy}))
    assert (outcome.images(), outcome.findings) == ([("sm_70", ["k"])], [])


def test_ptx_comments_and_declarations_are_no_kernels(audit):
    extra = b'// .entry a() {\n/* .entry b() { */\n.extern .entry c();\n.file 1 "x//{"\n'
    assert audit(ptx("compute_80", ["k"]) + extra).images() == [("compute_80", ["k"])]


@pytest.mark.parametrize("kind", WHOLE)
def test_a_path_that_is_cut_off_is_unusable(audit, kind):
    data = WHOLE[kind]
    for size in (0, 3, 20, len(data) // 2, len(data) - 1):
        assert audit(data[:size], "--require=8.0").status == 2, size


def test_ptx_that_is_cut_off_is_unusable(audit):
    text = ptx("compute_80", ["k"])
    for end in b"ret", b".param":
        assert "cut off" in audit(text[: text.index(end)]).finding("unusable")["message"]


@pytest.mark.parametrize("member", [LIBRARY[:-9], LIBRARY[:2], b"", bytes(100)], ids=len)
def test_a_library_that_is_cut_off_inside_a_wheel_is_unknown(audit, member):
    data = wheel({"good.so": LIBRARY, "cut.so": member})
    outcome = audit(data, "--require=8.0")
    assert (outcome.status, outcome.code) == (1, {"8.0": "unknown"})
    assert "cut off" in outcome.finding("unknown")["message"]
    assert audit(data).status == 0


def test_a_linker_script_is_no_fault(audit):
    assert audit(wheel({"libc.so": b"GROUP ( libc.so.6 )"})).findings == []


def test_garbage_after_a_fatbin_is_unknown_and_padding_is_not(audit):
    sound = fatbin("sm_80")
    assert audit(library(sound, bytes(56), sound), "--require=8.0").findings == []
    assert audit(library(sound, b"garbage!" * 4), "--require=8.0").code == {"8.0": "unknown"}


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (entry("sm_80", compression="zstd", size=1 << 60), "the limit is"),
        (entry("sm_80", compression="zstd", size=1 << 29), "stated size"),
        (entry("sm_80", compression="lz4", size=1 << 29), "stated size"),
        (entry("sm_80", compression="lz4", size=100), "LZ4 data is corrupt"),
        (entry("sm_80", LARGE, "zstd")[:-48] + bytes(48), "zstd data is corrupt"),
        (entry("sm_80", data=cubin("sm_70", ["k"])), "labelled sm_80, but holds sm_70"),
    ],
    ids=range(6),
)
def test_an_image_that_lies_is_unknown(audit, image, cause):
    outcome = audit(fatbin(image), "--require=8.0")
    assert (outcome.status, outcome.covered) == (1, [])
    assert cause in outcome.finding("unknown")["message"]


@pytest.mark.parametrize(("offset", "cause"), [(16, "checksum"), (24, "shorter than the archive")])
def test_a_wheel_whose_directory_lies_is_unknown(audit, offset, cause):
    data = bytearray(WHOLE["wheel"])
    struct.pack_into("<I", data, data.index(b"PK\1\2") + offset, 1 << 30)
    assert cause in audit(data).finding("unknown")["message"]


def test_expansion_is_limited(audit, monkeypatch):
    monkeypatch.setattr("evoformer._binary.limits._FREE_EXPANSION", 0)
    bomb = wheel({"a.so": elf([(b".rodata", bytes(10 << 20))])})
    assert "expand past the limit" in audit(bomb).finding("unknown")["message"]


def test_nesting_is_limited(audit):
    data = LIBRARY
    for _ in range(limits.MAX_NESTING + 1):
        data = wheel({"inner.zip": data})
    outcome = audit(data, "--require=8.0")
    assert (outcome.status, outcome.code) == (1, {"8.0": "unknown"})


def test_a_missing_decoder_is_unknown_and_names_the_cure(audit, monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    outcome = audit(LIBRARY, "--require=7.0;8.0")
    assert (outcome.status, outcome.covered) == (1, ["7.0"])
    assert "pip install lz4 zstandard" in outcome.finding("unknown")["message"]


def test_paths_that_are_no_files_are_unusable(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "loop").symlink_to("loop")
    causes = {"fifo": "not a regular file", "loop": "symbolic links", "absent": "No such file"}
    for name, cause in causes.items():
        outcome = Outcome(tmp_path / name)
        assert outcome.status == 2
        assert cause in outcome.finding("unusable")["message"]

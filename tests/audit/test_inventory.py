"""The facts that are not about fatbins: run-time compilers, and data that could not be read."""

import os

import pytest

from evoformer.archs.gpus import Version
from evoformer.audit.reader import compilers
from evoformer.audit.reader.scan import scan
from tests.audit.made_up import elf, fatbin, library, write_tree


def host(linked=b"", data=b""):
    return elf([(b".dynstr", b"\0" + linked + b"\0"), (b".rodata", data + b"\0")])


def facts(found):
    return [(one.name, one.major, one.version) for one in found]


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (host(b"libnvrtc.so.12"), [("NVRTC", 12, None)]),
        (host(b"libnvrtc.so.11.2"), [("NVRTC", 11, None)]),
        (host(b"libnvrtc-3a20f2b6.so.11.1"), [("NVRTC", 11, Version(11, 1))]),
        (host(b"dlopen", b"x" * 27 + b"libnvrtc.so.13\0libnvrtc.so"), [("NVRTC", 13, None)]),
        (host(b"dlopen", b"libnvrtc.so.12\0libnvrtc.so.13"), [("NVRTC", None, None)]),
        (host(b"dlopen", b"nvrtcCompileProgram"), [("NVRTC", None, None)]),
        (host(b"puts", b"libnvrtc.so.12"), []),
        (host(b"libnvrtc-builtins.so.12.9"), []),
    ],
    ids=range(8),
)
def test_a_file_that_links_or_loads_nvrtc(tmp_path, monkeypatch, file, expected):
    monkeypatch.setattr(compilers, "_CHUNK", 40)
    inventory = scan([str(write_tree(tmp_path, {"libOpenMMCUDA.so": file}))])
    assert facts(inventory.compiler_users) == expected
    assert (inventory.compilers, inventory.binaries) == ([], [])


RELEASE = b"Cuda compilation tools, release 12.9, V12.9.86"


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("libnvrtc.so.12", RELEASE, [("NVRTC", 12, Version(12, 9))]),
        ("libnvrtc.so.11.2.152", b"", [("NVRTC", 11, Version(11, 2))]),
        ("ptxas-blackwell", RELEASE, [("ptxas", 12, Version(12, 9))]),
        ("stubs/libnvrtc.so", b"", []),
    ],
)
def test_a_compiler_is_found_and_is_no_user(tmp_path, name, data, expected):
    file = host(b"libnvrtc.so.12" * (not name.startswith("ptxas")), data)
    inventory = scan([str(write_tree(tmp_path, {f"site-packages/nvidia/{name}": file}))])
    assert (facts(inventory.compilers), inventory.compiler_users) == (expected, [])
    assert list(inventory.found_under.values()) == [str(tmp_path)] * len(expected)


def test_unreadable_files_that_cannot_hold_code_are_kept_apart(tmp_path, monkeypatch):
    data, suspects = (
        ["LICENSE", "a.py", "notes.TXT", "t.csv.gz"],
        ["a.bin", "a.ptx", "a.so", "tool"],
    )
    files = dict.fromkeys(data + suspects, b"") | {"sound.so": library(fatbin("sm_80"))}
    write_tree(tmp_path, files)
    real_open = os.open

    def refuse(path, flags):  # chmod would not stop root
        if os.path.basename(path) != "sound.so":
            raise PermissionError(13, "Permission denied")
        return real_open(path, flags)

    monkeypatch.setattr(os, "open", refuse)
    inventory = scan([str(tmp_path)])
    assert [os.path.basename(file.path) for file in inventory.unread_data] == data
    assert [os.path.basename(file.path) for file in inventory.binaries if file.faults] == suspects

"""The launcher's file is refused whenever loading it could go wrong, yet packagers may edit it."""

import ctypes
import os
import shutil
import struct
import subprocess
import sys

import pytest

from evoformer._binary.elf import Elf
from evoformer.build import options
from evoformer.runtime.launcher_file import LauncherHash, check_launcher, hash_launcher
from tests.standin.compiler import compile_cached
from tests.standin.machine import ABI_HASH, launcher_library

LONG_PATH = ":".join(f"/apps/software/package-{number}/lib64" for number in range(200))
SMALL_SOURCE = f"""
#include <stdio.h>
static char text[32];
extern "C" __attribute__((visibility("default"))) const char* evo_abi_hash() {{
  snprintf(text, sizeof text, "%s%.0d", "{ABI_HASH}", *text);
  return text;
}}
"""

# Reads files' names, and loads each in a child. A clean refusal by the loader is no crash.
LOAD_EACH = """
import ctypes, os, sys
for path in sys.argv[1:]:
    if not os.fork():
        try:
            ctypes.CDLL(path).evo_driver_version
        finally:
            os._exit(0)
    if os.wait()[1]:
        print(path)
"""


def is_accepted(image, expected):
    try:
        check_launcher(image, expected)
    except ValueError:
        return False
    return True


def zeroed(image, name):
    section = Elf(image).section(name)
    return image[: section.offset] + bytes(section.size) + image[section.offset + section.size :]


def patchelf(*arguments):
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    return shutil.which("patchelf", path=search) or pytest.skip("needs patchelf"), *arguments


EDITS = {
    "strip": lambda: [("strip", "--strip-all", "--remove-section=.note.gnu.build-id")],
    "strip for debugging": lambda: [("strip", "--strip-debug", "--remove-section=.comment")],
    "short RUNPATH": lambda: [patchelf("--set-rpath", "$ORIGIN")],
    "no RPATH": lambda: [patchelf("--remove-rpath")],
    "long RPATH": lambda: [patchelf("--force-rpath", "--set-rpath", LONG_PATH)],
    "a name": lambda: [patchelf("--set-soname", "libevoformer-1234.so")],
    "strip, then twice": lambda: [
        ("strip",),
        patchelf("--set-rpath", LONG_PATH[:300]),
        patchelf("--set-rpath", LONG_PATH),
    ],
}


@pytest.fixture(params=["the launcher", "-Wl,-rpath,/spack/old/lib,-z,now", "-fuse-ld=gold"])
def library(request):
    if request.param == "the launcher":
        return launcher_library().read_bytes()
    if "gold" in request.param and not shutil.which("ld.gold"):
        pytest.skip("needs ld.gold")
    flags = [*options.LAUNCHER_OPTIONS, request.param]
    return compile_cached("small.so", SMALL_SOURCE, flags).read_bytes()


@pytest.mark.parametrize("edit", EDITS)
def test_packagers_may_strip_it_and_rewrite_its_rpath(library, edit, tmp_path):
    path = tmp_path / "library.so"
    path.write_bytes(library)
    for command in EDITS[edit]():
        subprocess.run([*command, path], check=True)
    assert hash_launcher(path.read_bytes()) == hash_launcher(library)
    assert ctypes.CDLL(path).evo_abi_hash


def test_spack_may_relocate_its_rpath_in_place():
    flags = [*options.LAUNCHER_OPTIONS, "-Wl,-rpath,/spack/old/lib,-z,now"]
    image = compile_cached("small.so", SMALL_SOURCE, flags).read_bytes()
    moved = image.replace(b"/spack/old/lib", b"/new/lib".ljust(14, b"\0"))
    assert moved != image and hash_launcher(moved) == hash_launcher(image)


def test_no_section_that_is_loaded_can_be_lost():
    image = launcher_library().read_bytes()
    loaded = [s.name for s in Elf(image).sections if s.address and any(s.data)]
    expected = hash_launcher(image)
    harmless = [name for name in loaded if is_accepted(zeroed(image, name), expected)]
    assert {".dynamic", ".rela.dyn", ".init_array", ".plt"} <= set(loaded)
    assert all(name.startswith(".note") for name in harmless)


def test_a_manifest_with_the_code_hash_alone_still_guards_the_tables():
    image = launcher_library().read_bytes()
    first = LauncherHash(hash_launcher(image).code)
    assert is_accepted(image, first)
    assert not any(is_accepted(zeroed(image, name), first) for name in (".dynamic", ".text"))


def test_no_changed_byte_that_passes_can_crash_the_loader(tmp_path):
    image = launcher_library().read_bytes()
    elf, expected = Elf(image), hash_launcher(image)
    tables = [elf.section(name) for name in (".dynamic", ".dynsym", ".dynstr")]
    places = [
        *range(64 + 56 * len(elf.segments())),
        *(table.offset + at for table in tables for at in range(table.size)),
    ]
    passed = []
    for at in places:
        mutant = bytearray(image)
        mutant[at] ^= (0xFF, 0x10, 0x02)[at % 3]
        if is_accepted(bytes(mutant), expected):
            passed.append(tmp_path / str(at))
            passed[-1].write_bytes(mutant)
    assert 0 < len(passed) < len(places) / 3
    crashed = subprocess.check_output([sys.executable, "-S", "-c", LOAD_EACH, *passed], text=True)
    assert crashed == ""


def fixed_library():
    """The same bytes on every machine: one segment, and a section at each multiple of 256."""
    tags = (1, 1), (5, 0x100), (6, 0x200), (10, 17), (0x6FFFFFFE, 0x300), (12, 0x500), (0, 0)
    sections = {
        ".dynstr": b"\0libc.so.6\0V1\0fn\0",
        ".dynsym": bytes(24) + struct.pack("<IBBHQQ", 14, 0x12, 0, 5, 0x500, 4),
        ".gnu.version_r": struct.pack("<HHIIIIHHII", 1, 1, 1, 16, 0, 0, 0, 2, 11, 0),
        ".dynamic": b"".join(struct.pack("<QQ", *entry) for entry in tags),
        ".text": b"code",
        ".rodata": b"constants",
    }
    names = "\0".join(["", *sections, ".shstrtab", ""]).encode()
    image, table = bytearray(0x800), bytes(64)
    for index, (name, data) in enumerate([*sections.items(), (".shstrtab", names)], 1):
        at, flags = 0x100 * index, 2 * (name in sections)
        image[at : at + len(data)] = data
        name_at = names.index(f"{name}\0".encode())
        table += struct.pack("<IIQQQQ24x", name_at, 1, flags, at, at, len(data))
    header = b"\x7fELF\2\1\1", 3, 62, 1, 0, 64, len(image), 0, 64, 56, 2, 64, 8, 7
    struct.pack_into("<16sHHIQQQIHHHHHH", image, 0, *header)
    struct.pack_into("<II6Q", image, 64, 1, 4, 0, 0, 0, 0x700, 0x700, 0x1000)
    struct.pack_into("<II6Q", image, 120, 2, 4, 0x400, 0x400, 0x400, 112, 112, 8)
    return bytes(image) + table


def test_the_hashes_that_manifests_hold_never_change():
    assert hash_launcher(fixed_library()) == (
        "303b49ee1967133cbce673dc799fc36faf3a4c491365209b1ae79283cfc12337",
        "61570bedb7aa6744a08c673444b7c6fa3fbbc307f79d1f814d893d85e4be40c9",
    )

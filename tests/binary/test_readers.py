"""What the build and the runtime ask of the readers. tests/audit has the rest, and the fuzzing."""

import io
import struct
import subprocess
import sys

import pytest
from elftools.elf.elffile import ELFFile

from evoformer._binary import cubin, ptx
from evoformer._binary.elf import Elf
from evoformer._binary.limits import Unreadable
from evoformer._binary.sources import Memory
from evoformer.runtime.launcher_file import cpu_mismatch, hash_launcher
from tests.audit import made_up


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("elf") / "library.so"
    command = ["g++", "-shared", "-fPIC", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=b"int zero, one = 1; int get() { return one; }", check=True)
    return path.read_bytes()


def test_the_tables_are_those_that_pyelftools_reads(library):
    ours, theirs = Elf(library), ELFFile(io.BytesIO(library))
    assert [(s.name, s.flags, s.address, s.size, s.data) for s in ours.sections] == [
        (s.name, s["sh_flags"], s["sh_addr"], s["sh_size"], b"" if s.name == ".bss" else s.data())
        for s in theirs.iter_sections()
    ]
    assert [(s.offset, s.address, s.file_size, s.size) for s in ours.segments()] == [
        (s["p_offset"], s["p_vaddr"], s["p_filesz"], s["p_memsz"]) for s in theirs.iter_segments()
    ]
    for dynamic, table in (True, ".dynsym"), (False, ".symtab"):
        assert [(s.name, s.value, s.size) for s in ours.symbols(dynamic)] == [
            (s.name, s["st_value"], s["st_size"])
            for s in theirs.get_section_by_name(table).iter_symbols()
        ]


@pytest.mark.parametrize("size", [0, 3, 63, 200, -1])
def test_a_library_that_is_cut_off_is_refused(library, size):
    with pytest.raises(Unreadable, match="cut off"):
        Elf(library[:size])
    for check in hash_launcher, lambda image: cpu_mismatch(image, "x86_64"):
        with pytest.raises(ValueError, match="cut off"):
            check(library[:size])


def test_a_32_bit_file_is_refused(library):
    with pytest.raises(Unreadable, match="not a 64-bit ELF file"):
        Elf(library[:4] + b"\1" + library[5:])


def test_the_constants_of_a_cubin():
    def symbol(name_at, section, offset, size=4):
        return struct.pack("<IBBHQQ", name_at, 0x11, 0, section, offset, size)

    symbols = [bytes(24), symbol(1, 4, 4), symbol(3, 5, 0), symbol(5, 4, 0, 8), symbol(7, 0, 0)]
    sections = [
        (b".strtab", b"\0a\0z\0w\0u\0", 3, 0),
        (b".symtab", b"".join(symbols), 2, 2),
        (b".nv.global.init", struct.pack("<II", 7, 98304)),
        (b".nv.global", b"junk", 8, 0),  # takes no room in the file, and starts as zeros
    ]
    data = made_up.elf(sections, machine=190)
    assert cubin.read_constants(Memory(data)) == {"a": 98304, "z": 0}


def test_the_constants_of_ptx():
    text = b"""
.visible .global .align 4 .u32 a = 98304;
.visible .global .align 4 .u32 z;
// .visible .global .align 4 .u32 gone = 1;
ld.global.u32 %r1, [%rd1];
"""
    assert ptx.read_constants(text) == {"a": 98304, "z": 0}


@pytest.mark.parametrize(
    ("instruction", "writes"),
    [
        ("st.global.f32 [%rd1], %f1;", True),
        ("st.f32 [%rd1], %f1;", True),
        ("red.global.add.f32 [%rd1], %f1;", True),
        ("cp.async.bulk.tensor.2d.global.shared::cta [%rd1, {%r1, %r2}], [%r3];", True),
        ("st.shared.f32 [%r1], %f1;", False),
        ("st.local.u32 [%rd1], %r1;", False),
        ("// st.global.f32 [%rd1], %f1;", False),
    ],
)
def test_a_kernel_that_never_writes_is_told_from_its_neighbour(instruction, writes):
    text = made_up.ptx("compute_80", ["first", "empty"])
    text = text.replace(b"ret;", instruction.encode() + b"\nret;", 1)
    assert ptx.kernels_that_write(text) == ({"first"} if writes else set())


def test_the_runtime_loads_the_elf_reader_alone():
    code = "import sys, evoformer.runtime.launcher_file; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    readers = {name.split(".")[-1] for name in loaded if name.startswith("evoformer._binary.")}
    assert readers == {"elf", "limits", "sources"}

"""The audit on what nvcc really writes. NVCC names the compiler; the default is the one on PATH."""

import functools
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from evoformer._binary import cubin
from evoformer.audit.reader.sources import Memory
from tests.audit.made_up import growing
from tests.audit.outcome import Outcome

pytestmark = pytest.mark.slow

FAULT = Path(__file__).with_name("fault.cu")
MANGLED, DEMANGLED = "_Z9attentionILi80EEvPf", "void attention<80>(float*)"
LIBRARY = "-shared", "-cudart=none"


class Compiler:
    def __init__(self, program, folder):
        self.program, self.folder = program, folder
        known = subprocess.check_output([program, "--list-gpu-code"], text=True).split()
        self.old = "70" if "sm_70" in known else "75"  # CUDA 13 starts at 7.5
        self.old_gpu = ".".join(self.old)
        self.both = f"{self.old_gpu};8.0"
        self.build = functools.cache(self._build)

    def _build(self, name, order, *options, source=FAULT):
        gencode = [f"-gencode=arch=compute_{sm},code=sm_{sm}" for sm in order]
        path = self.folder / name
        command = [self.program, "-std=c++17", "-Xcompiler=-fPIC", *gencode, *options]
        subprocess.run([*command, source, "-o", path], check=True)
        return path

    def sound_object(self):
        return self.build("sound.o", ("80", self.old), "-c", "-DSOUND")

    def extension(self, name, order, *options):
        """Linked by the host compiler, as torch links an extension."""
        part = self.build(f"{name}.o", order, "-c", *options)
        subprocess.run(["g++", "-shared", part, "-o", part.with_suffix(".so")], check=True)
        return part.with_suffix(".so")


@pytest.fixture(scope="module")
def nvcc(tmp_path_factory):
    program = os.environ.get("NVCC") or shutil.which("nvcc")
    if not program:
        pytest.skip("needs nvcc, which ci/test installs")
    return Compiler(program, tmp_path_factory.mktemp("nvcc"))


@pytest.fixture(params=["with symbols", "stripped"])
def ship(request, tmp_path):
    def copy(library):
        shipped = shutil.copy(library, tmp_path)
        if request.param == "stripped":
            subprocess.run(["strip", "--strip-all", shipped], check=True)
            assert os.path.getsize(shipped) < library.stat().st_size
        return shipped

    return copy


def test_with_the_old_gpu_last_the_kernel_is_never_registered(nvcc, ship):
    library = ship(nvcc.extension("old_last", ("80", nvcc.old)))
    outcome = Outcome(library, "--require", "8.0")
    assert (outcome.status, outcome.rules("error"), outcome.covered) == (1, ["unregistered"], [])
    assert outcome.finding("unregistered")["kernels"] == [DEMANGLED]
    assert Outcome(library).status == 1


def test_the_fault_is_found_in_an_object_and_in_what_nvcc_links(nvcc):
    for name, options in ("old_last.o", ["-c"]), ("linked_by_nvcc.so", LIBRARY):
        path = nvcc.build(name, ("80", nvcc.old), *options)
        assert Outcome(path).rules("error") == ["unregistered"]


def test_with_the_old_gpu_first_its_slice_is_empty(nvcc, ship):
    library = ship(nvcc.extension("old_first", (nvcc.old, "80")))
    outcome = Outcome(library, "--require", nvcc.both)
    assert (outcome.status, outcome.rules("error"), outcome.covered) == (
        1,
        ["empty-slice"],
        ["8.0"],
    )
    assert outcome.finding("empty-slice")["gpus"] == [nvcc.old_gpu]
    assert outcome.finding("empty-slice")["kernels"] == [DEMANGLED]
    assert Outcome(library, "--require", "8.0").status == 0


def test_with_the_old_gpu_alone_there_is_no_kernel(nvcc, ship):
    outcome = Outcome(ship(nvcc.extension("alone", (nvcc.old,))), "--require", nvcc.old_gpu)
    assert (outcome.status, outcome.rules("error"), outcome.covered) == (1, ["no-device-code"], [])


def test_an_unregistered_kernel_fails_only_the_gpus_whose_slice_holds_it(nvcc):
    source = FAULT.with_name("instance_by_gpu.cu")
    library = nvcc.build("instances.so", (nvcc.old, "80"), *LIBRARY, source=source)
    assert Outcome(library, "--require=8.0", "--strict").status == 0
    outcome = Outcome(library, "--require", nvcc.both)
    assert (outcome.rules("error"), outcome.covered) == (["unregistered"], ["8.0"])
    assert outcome.finding("unregistered")["kernels"] == ["void fill<float>(void*)"]


def test_a_sound_build_passes_strictly(nvcc, ship):
    library = ship(nvcc.extension("sound", ("80", nvcc.old), "-DSOUND"))
    outcome = Outcome(library, "--require", nvcc.both, "--strict")
    assert (outcome.status, outcome.findings) == (0, [])
    assert outcome.images() == [("sm_80", [MANGLED]), (f"sm_{nvcc.old}", [MANGLED])]


def test_an_object_and_its_archive_hold_the_same(nvcc, tmp_path):
    member = shutil.copy(nvcc.sound_object(), tmp_path / "a_name_too_long_for_the_header.o")
    archive = tmp_path / "libsound.a"
    subprocess.run(["ar", "rcs", archive, nvcc.sound_object(), member], check=True)
    alone, archived = (Outcome(path, "--require", nvcc.both) for path in (member, archive))
    assert alone.findings == archived.findings == []
    assert archived.images() == 2 * alone.images() != []
    assert archived.files[1]["path"] == f"{archive}({member.name})"

    data = archive.read_bytes()
    archive.write_bytes(data[: data.rindex(b"\x7fELF\2\1\1\0") - 60])  # between the two members
    assert Outcome(archive).status == 2


def test_an_executable_is_read(nvcc, tmp_path):
    (tmp_path / "main.c").write_text("int main(void) { return 0; }")
    link = ["gcc", tmp_path / "main.c", nvcc.sound_object(), "-o", tmp_path / "program"]
    subprocess.run([*link, "-Wl,--unresolved-symbols=ignore-all"], check=True)
    outcome = Outcome(tmp_path / "program", "--require", nvcc.both)
    assert (outcome.status, outcome.findings) == (0, [])


def test_separate_compilation_raises_no_false_error(nvcc):
    part = nvcc.build("part.o", ("80",), "-dc")
    linked = nvcc.build("linked.o", ("80",), "-dlink", "-cudadevrt=none", source=part)
    library = nvcc.build("linked.so", ("80",), *LIBRARY, "-cudadevrt=none", source=part)
    for path in part, linked, library:
        outcome = Outcome(path, "--require", "8.0", "--strict")
        assert (outcome.findings, outcome.images()) == ([], [("sm_80", [MANGLED])]), path


def test_a_compressed_fatbin_keeps_its_suffixes_and_its_ptx(nvcc):
    ptx = "-gencode=arch=compute_80,code=compute_80"
    path = nvcc.build("all.fatbin", ("90a",), "-fatbin", ptx, "-Xfatbin=-compress-all")
    outcome = Outcome(path, "--require", "7.5;8.6;9.0;12.0")
    assert sorted(outcome.images()) == [("compute_80", [MANGLED]), ("sm_90a", [MANGLED])]
    assert outcome.code == {"7.5": "none", "8.6": "PTX", "9.0": "machine code", "12.0": "PTX"}
    assert all(image["compression"] for image in outcome.files[0]["fatbins"][0]["images"])


@pytest.mark.parametrize("sm", ["80", "90a"])
def test_a_loose_cubin_names_its_target_and_its_start_says_the_same(nvcc, sm, tmp_path):
    source = tmp_path / "many.cu"
    kernel = 'extern "C" __global__ void k%d(float* x) { *x = sinf(*x); }\n'
    source.write_text("".join(kernel % index for index in range(4)))
    path = nvcc.build(f"{sm}.cubin", (sm,), "-cubin", source=source)
    assert Outcome(path).images() == [(f"sm_{sm}", ["k0", "k1", "k2", "k3"])]

    data = path.read_bytes()
    whole = cubin.read_cubin(Memory(data))
    for step in 1, 101:
        pieces = growing(data, step)
        assert cubin.skim_cubin(pieces, len(data)) == whole
        assert next(pieces, None), "it was read to its end"


def test_lto_ir_is_unknown(nvcc):
    path = nvcc.build("lto.o", (), "-dc", "-gencode=arch=compute_80,code=lto_80")
    outcome = Outcome(path, "--require", "8.0")
    assert (outcome.status, outcome.code) == (1, {"8.0": "unknown"})
    assert "LTO IR" in outcome.finding("unknown")["message"]

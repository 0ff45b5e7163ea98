"""--strict fails for what concerns a required GPU, and the summary tells the truth."""

import itertools
import random

import pytest

from evoformer.archs.parser import parse_gpus
from evoformer.audit.policy import Demand
from evoformer.audit.reader.scan import scan
from evoformer.audit.verdict import judge
from evoformer.cli import main
from tests.audit.made_up import entry, fatbin, library, static_library, wheel, write_tree
from tests.audit.outcome import Outcome

BOTH = library(fatbin("sm_75", "sm_80"))
SPLIT = library(fatbin("sm_75"), fatbin(entry("sm_80", ["j"])))  # a fatbin for each GPU
HOLLOW = fatbin(entry("sm_75", {"k": 256}), entry("sm_80", {"k": 9000}))
TORCH = library(HOLLOW, fatbin(entry("sm_75", []), entry("sm_80", ["j"])))


@pytest.fixture
def strictly(tmp_path):
    """Audits a folder that has a wheel for each mapping."""
    numbers = itertools.count()

    def run(gpus, *wheels):
        files = {f"p{n}.whl": wheel(members) for n, members in enumerate(wheels)}
        return Outcome(
            write_tree(tmp_path / str(next(numbers)), files), "--strict", "--require", gpus
        )

    return run


@pytest.fixture
def summary(tmp_path, capsys):
    def run(members, *options):
        (tmp_path / "p.whl").write_bytes(wheel(members))
        main(["audit", str(tmp_path / "p.whl"), *options])
        return capsys.readouterr().out.splitlines()[-1]

    return run


@pytest.mark.parametrize(
    "flawed",
    [
        fatbin("sm_75", entry("sm_80", ["j", "k"])),
        fatbin(entry("sm_75", []), "sm_80"),
        fatbin(entry("sm_75", data=b"garbage"), "sm_80"),
        fatbin("compute_75", "sm_80"),
        fatbin("sm_80"),
        HOLLOW,
    ],
    ids=["kernel missing", "empty slice", "undecoded", "PTX", "no slice", "hollow"],
)
def test_a_flaw_fails_only_the_gpu_that_has_it(strictly, flawed):
    members = {"op.so": library(fatbin("sm_75", "sm_80"), flawed)}
    assert strictly("A100,A40", members).status == 0
    outcome = strictly("T4,A100", members)
    assert (outcome.status, outcome.covered) == (1, ["8.0"])


def test_a_gpu_passes_or_fails_whichever_others_are_required(tmp_path):
    rng = random.Random(0)
    gpus = parse_gpus("7.0;7.5;8.0;8.6;9.0")
    targets = ["sm_70", "sm_75", "sm_80", "sm_90", "compute_80"]
    kernels = [{"k": 4096}] * 6 + [{}, {"k": 256}, {"k": 4096, "j": 4096}]
    seen = set()
    for _ in range(60):
        members = {
            name: library(fatbin(*(entry(t, rng.choice(kernels)) for t in rng.sample(targets, 4))))
            for name in rng.sample(["op.so", "libcublas.so.12", "libtorch_cuda.so"], 2)
        }
        inventory = scan([str(write_tree(tmp_path, {"p.whl": wheel(members)}) / "p.whl")])
        together = judge(inventory, Demand(gpus), strict=True)
        alone = [judge(inventory, Demand((gpu,)), strict=True).ok for gpu in gpus]
        assert [together.covers(gpu) for gpu in gpus] == alone
        seen.update(alone)
    assert seen == {True, False}


def test_a_cpu_package_passes_among_others_or_on_request(tmp_path):
    write_tree(tmp_path, {"gpu.so": BOTH, "cpu.so": library()})
    options = tmp_path / "cpu.so", "--require=A100", "--strict"
    assert Outcome(tmp_path / "gpu.so", *options).status == 0
    assert Outcome(*options).status == 1
    assert Outcome(*options, "--allow-cpu-only").status == 0


def test_a_package_whose_kernels_were_all_compiled_out_is_not_a_cpu_package(strictly, audit):
    empty = library(fatbin(entry("sm_75", [])))
    assert strictly("T4", {"good.so": BOTH}, {"op.so": empty}).rules("error") == ["no-device-code"]
    assert audit(empty, "--require=T4", "--strict", "--allow-cpu-only").status == 1


@pytest.mark.parametrize(
    ("name", "status"),
    [
        ("libcublasLt.so.12", 0),
        ("libcudnn_engines_precompiled.so.9.10.2", 0),
        ("libnccl-1a2b3c4d.so.2", 0),
        ("libcublas_wrapper.so", 1),
        ("libcudnn_mine.so", 1),
        ("libcublas.so.12/op.so", 1),
    ],
)
def test_only_nvidias_libraries_may_have_a_fatbin_for_each_gpu(strictly, name, status):
    outcome = strictly("T4,A100", {name: SPLIT})
    assert (outcome.status, set(outcome.code.values())) == (status, {"partial"})


def test_the_members_of_nvidias_static_library_count_together(strictly):
    members = {"a.o": library(fatbin("sm_75")), "b.o": library(fatbin("sm_80"))}
    assert strictly("T4,A100", {"libcublas_static.a": static_library(members)}).status == 0


def test_nvidias_library_still_fails_where_it_has_nothing_or_only_ptx(strictly):
    assert strictly("V100", {"libcublas.so.13": SPLIT}).rules("error") == ["no-code"]
    forward = library(fatbin("sm_75"), fatbin("sm_80", "compute_80"))
    assert strictly("B200", {"libcublas.so.12": forward}).rules("error") == ["ptx-only"]
    beside = {"libcublas.so.12": SPLIT, "op.so": library(fatbin("sm_80"))}
    assert strictly("T4", beside).rules("error") == ["partial"]


def test_cufft_is_judged_by_the_cuda_that_built_it(audit):
    data = library(fatbin(entry("sm_52", [])))
    statuses = [
        audit(data, "--strict", *options, name="libcufft.so.11").status
        for options in (["--require=H100"], ["--require=H100", "--driver=11.8"])
    ]
    assert statuses == [0, 1]


def test_torch_may_leave_kernels_out_of_a_slice_but_not_leave_out_the_slice(strictly):
    assert strictly("T4,A100", {"libtorch_cuda.so": TORCH}).status == 0
    assert strictly("T4,A100", {"libother.so": TORCH}).status == 1
    one_op_for_hopper = library(fatbin("sm_80"), fatbin("sm_80", "sm_90a"))
    assert strictly("H100", {"libtorch_cuda.so": one_op_for_hopper}).rules("error") == ["partial"]


def test_a_library_that_torch_merely_brings_along_need_not_serve_its_gpus(strictly):
    sparse = {"libcusparseLt.so.0": library(fatbin("sm_80"))}
    assert strictly("T4", sparse, {"libtorch_cuda.so": TORCH}).status == 0
    assert strictly("T4", sparse).rules("error") == ["no-code"]


def test_torchs_magma_on_a_t4_is_a_warning_that_names_the_cure(strictly, summary):
    torch = {"libtorch_cuda.so": TORCH, "libtorch_cuda_linalg.so": library(fatbin("sm_80"))}
    outcome = strictly("T4", torch)
    assert (outcome.status, outcome.rules("warning")) == (0, ["known-gap"])
    assert "TORCH_LINALG_PREFER_CUSOLVER" in outcome.finding("known-gap")["message"]
    assert "libtorch_cuda_linalg.so has nothing for 7.5" in summary(torch, "--require=T4")
    torch["libtorch_cuda_linalg.so"] = library(fatbin("sm_75"))
    assert strictly("A100", torch).rules("error") == ["partial"]


def test_the_summary_names_the_part_that_lacks_a_gpu(summary):
    members = {
        "x/_C.so": library(fatbin("sm_90", "compute_90")),
        "x/fa3.so": library(fatbin("sm_90a")),
    }
    assert summary(members, "--require=9.0") == "Has code for 9.0."
    assert summary(members, "--require=9.0;12.0").startswith(
        "Failed: 1 error. Gaps: x/fa3.so has nothing for 12.0."
    )


@pytest.mark.parametrize("name", ["op.so", "libcublas.so.12", "libtorch_cuda.so"])
@pytest.mark.parametrize("data", [SPLIT, TORCH, library(HOLLOW)], ids=["split", "torch", "hollow"])
def test_the_summary_never_says_has_code_of_a_part(summary, name, data):
    assert summary({name: data}, "--require=T4").startswith("No error for 7.5")


def test_the_summary_names_a_modules_software_and_not_only_its_version(tmp_path, capsys):
    folder = write_tree(tmp_path / "GROMACS/2024.4", {"lib/op.so": BOTH})
    assert main(["audit", str(folder), "--require=V100"]) == 1
    assert "Gaps: GROMACS/2024.4 has nothing for 7.0." in capsys.readouterr().out


def test_lacks_leaves_out_ptx_and_intended_gaps(tmp_path):
    files = {"op.so": SPLIT, "libcublas.so": SPLIT, "ptx.so": library(fatbin("compute_75"))}
    paths = [str(write_tree(tmp_path, files) / name) for name in files]
    (gpu,) = parse_gpus("A100")
    verdict = judge(scan(paths), Demand((gpu,)))
    assert [verdict.lacks(path, gpu) for path in paths] == [True, False, False]
    rules = [[finding.rule for finding in verdict.problems(path, gpu)] for path in paths]
    assert rules == [["partial"], [], ["ptx-only"]]

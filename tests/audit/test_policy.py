import pytest

from tests.audit.made_up import entry, fatbin, library, ptx, wheel, write_tree
from tests.audit.outcome import Outcome

MIXED = library(fatbin("sm_70", "sm_80", "sm_90a", "compute_80"))


def test_each_gpu_gets_what_the_driver_would_choose(audit):
    outcome = audit(MIXED, "--require", "12.0;6.0;7.5;8.9;9.0")
    assert list(outcome.code.items()) == [
        ("6.0", "none"),
        *((gpu, "machine code") for gpu in ("7.5", "8.9", "9.0")),
        ("12.0", "PTX"),
    ]
    assert outcome.status == 1
    assert outcome.finding("no-code")["gpus"] == ["6.0"]
    assert outcome.report["gpus"][-1]["ptx_driver"] == "12.4"


@pytest.mark.parametrize(
    ("target", "covered"),
    [
        ("sm_86", ["8.6", "8.7", "8.8", "8.9"]),
        ("sm_100a", ["10.0"]),
        ("sm_100f", ["10.0", "10.3"]),
        ("compute_90a", ["9.0"]),
    ],
)
def test_with_no_list_nothing_is_required(audit, target, covered):
    outcome = audit(fatbin(target))
    assert (outcome.status, outcome.covered) == (0, covered)


def test_ptx_alone_is_a_warning_and_strict_makes_it_an_error(audit):
    lenient, strict = audit(MIXED, "--require=12.0"), audit(MIXED, "--require=12.0", "--strict")
    assert (lenient.status, lenient.rules("warning"), lenient.covered) == (
        0,
        ["ptx-only"],
        ["12.0"],
    )
    assert (strict.status, strict.rules("error"), strict.covered) == (1, ["ptx-only"], [])


@pytest.mark.parametrize(
    ("isa", "too_old", "enough"),
    [
        ("6.4", "10.0", "10.1"),
        ("7.8", "11.7", "11.8"),
        ("8.8", "12.8", "12.9"),
        ("9.0", "12.9", "13"),
    ],
)
def test_ptx_needs_a_driver_as_new_as_its_isa(audit, isa, too_old, enough):
    text = ptx("compute_75", ["k"], isa)
    refused = audit(text, "--require=7.5", "--driver", too_old)
    assert refused.status == 1
    assert f"Update the driver to one for CUDA {enough}" in refused.finding("no-code")["message"]
    assert audit(text, "--require=7.5", "--driver", enough).status == 0


def test_machine_code_needs_a_driver_of_its_major_version(audit):
    statuses = [audit(MIXED, "--require=8.0", "--driver", cuda).status for cuda in ("11.8", "12.0")]
    assert statuses == [1, 0]


def test_each_fatbin_of_a_library_is_judged_apart(audit):
    data = library(fatbin("sm_70", "sm_80"), fatbin(entry("sm_80", ["j"])))
    outcome = audit(data, "--require=7.0;8.0")
    assert outcome.code == {"7.0": "partial", "8.0": "machine code"}
    assert (outcome.status, outcome.rules("warning")) == (0, ["partial"])


def test_one_empty_slice_among_sound_fatbins_is_only_a_warning(audit):
    data = library(fatbin("sm_70", "sm_80"), fatbin(entry("sm_70", []), "sm_80"))
    outcome = audit(data, "--require=7.0")
    assert (outcome.status, outcome.rules("warning")) == (0, ["kernels-differ", "partial"])


def test_ptx_does_not_rescue_an_empty_slice(audit):
    outcome = audit(library(fatbin(entry("sm_70", []), "compute_70")), "--require=7.0")
    assert outcome.rules("error") == ["empty-slice"]


def test_a_sound_library_does_not_hide_a_broken_one_beside_it(audit):
    broken = library(fatbin(entry("sm_70", []), "sm_80"))
    outcome = audit(wheel({"good.so": MIXED, "bad.so": broken}), "--require=7.0;8.0")
    assert (outcome.status, outcome.covered) == (1, ["8.0"])
    assert outcome.finding("empty-slice")["path"].endswith("/bad.so")


def test_kernels_that_differ_are_named(audit):
    names = ["_Z1fIiEvPT_", "k"]
    data = library(fatbin("sm_70", entry("sm_80", names)), rodata=b"k\0_Z1fIiEvPT_\0")
    assert audit(data).finding("kernels-differ")["kernels"] == ["void f<int>(int*)"]
    assert [audit(data).status, audit(data, "--strict").status] == [0, 1]


def test_a_near_empty_kernel_counts_only_on_a_required_gpu(audit):
    slices = entry("sm_70", {"k": 256, "j": 256}), entry("sm_80", {"k": 9000, "j": 384})
    data = library(fatbin(*slices))
    outcome = audit(data, "--require=7.5;8.0", "--strict")
    assert (outcome.status, outcome.covered) == (1, ["8.0"])
    assert outcome.finding("near-empty")["kernels"] == ["k"]
    assert audit(data, "--require=7.0").rules("warning") == ["near-empty"]
    for options in ["--require=8.0"], []:
        outcome = audit(data, *options, "--strict")
        assert (outcome.status, outcome.rules("note")) == (0, ["near-empty"])


@pytest.mark.parametrize(
    ("rodata", "errors"),
    [
        (b"\0kernel\0", []),
        (b"\x3f\x80kernel\0", []),
        (b"x" * ((4 << 20) - 3) + b"kernel\0", []),
        (b"\0kernel_2\0", ["unregistered"]),
        (b"", ["unregistered"]),
    ],
    ids=["alone", "after data", "across chunks", "only a prefix", "absent"],
)
def test_the_host_must_name_each_kernel(audit, rodata, errors):
    slices = entry("sm_80", ["kernel"]), entry("sm_70", [])
    assert audit(library(fatbin(*slices), rodata=rodata)).rules("error") == errors


def test_code_that_is_loaded_through_the_driver_api_need_not_be_named(audit):
    fatbins = fatbin("sm_70", "sm_80"), fatbin("sm_70", entry("sm_80", ["j"]))
    assert audit(library(*fatbins, rodata=b"")).rules("error") == []


def test_an_undecoded_image_fails_only_the_gpus_that_depend_on_it(audit):
    data = library(fatbin(entry("sm_70", data=b"garbage"), "sm_80", "compute_70"))
    unaffected, affected = audit(data, "--require=8.0"), audit(data, "--require=7.0")
    assert (unaffected.status, unaffected.rules("warning")) == (0, ["unknown"])
    assert (affected.status, affected.code, affected.covered) == (1, {"7.0": "unknown"}, [])


def test_lto_ir_beside_machine_code_is_no_fault(audit):
    data = fatbin("sm_80", entry("sm_80", kind=8))
    assert audit(data, "--require=8.0", "--strict").status == 0
    assert audit(data, "--require=9.0").code == {"9.0": "unknown"}


def test_no_device_code_fails_only_when_a_gpu_is_required(audit):
    assert audit(library()).status == 0
    assert audit(library(), "--require=8.0").rules("error") == ["no-device-code"]


def test_a_path_without_device_code_among_others_is_a_warning(tmp_path):
    write_tree(tmp_path, {"gpu.so": MIXED, "cpu.so": library()})
    outcome = Outcome(tmp_path / "gpu.so", tmp_path / "cpu.so", "--require=8.0")
    assert (outcome.status, outcome.rules("warning")) == (0, ["no-device-code"])


@pytest.mark.parametrize(
    ("gpu", "good", "bad", "said"),
    [("V100", "13.0", "13.2", "last driver for 7.0"), ("B300", "12.9", "12.8", "CUDA 12.9 or")],
)
def test_code_is_no_use_under_a_driver_that_lacks_the_gpu(audit, gpu, good, bad, said):
    data = library(fatbin("sm_70", "sm_80", "sm_100"))
    assert audit(data, f"--require=A100,{gpu}", "--driver", good).status == 0
    outcome = audit(data, f"--require=A100,{gpu}", "--driver", bad)
    assert (outcome.status, outcome.covered) == (1, ["8.0"])
    assert said in outcome.finding("no-code")["message"]


def test_a_gpu_newer_than_the_table_is_judged_by_the_load_rules(audit):
    assert audit(library(fatbin("sm_100")), "--require=10.7").code == {"10.7": "machine code"}
    assert audit(library(fatbin("sm_120")), "--require=10.7").status == 1

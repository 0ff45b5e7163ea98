"""Software by partition, what-ifs, and changes since a saved survey."""

import json
import struct
from pathlib import Path

import pytest

from tests.audit import made_up
from tests.survey.made_up import SINFO, report, reports, wheel

WHOLE = wheel("sm_70", "sm_80", "sm_90")
STORED = Path(__file__).parent / "format-1.json"  # never to be edited


@pytest.fixture
def software(write):
    def run(**wheels):
        return ["--software", *write(**{f"{name}.whl": data for name, data in wheels.items()})]

    return run


def grid(found):
    return {
        (package["path"].removesuffix(".whl"), partition): (cell["status"], cell["label"])
        for package in found["software"]
        for partition, cell in package["partitions"].items()
        if (cell["status"], cell["label"]) != ("ok", "machine code")
    }


def changes(found):
    return {(change["where"], change["what"]) for change in found["changes"]}


def test_each_package_names_the_partitions_that_it_lacks(survey, write, software):
    found = survey(*write(s=SINFO), *software(whole=WHOLE, newer=wheel("sm_80", "sm_90")))
    assert grid(found) == {("newer", "volta"): ("fails", "no code")}
    assert list(found["software"][0]["partitions"]) == ["ampere", "hopper", "volta"]
    assert [problem["where"] for problem in found["problems"]] == ["volta (v[01-03])"]


def test_each_partition_is_judged_under_its_own_driver(survey, write, software):
    arguments = software(ptx=wheel("compute_70"))  # from CUDA 12.4
    found = survey(*write(s=SINFO, d=reports(a02="12.2")), *arguments)
    assert grid(found) == {
        ("ptx", "ampere"): ("fails", "no code"),
        **{("ptx", name): ("warning", "PTX") for name in ("volta", "hopper")},
    }
    assert [p["where"] for p in found["problems"] if p["is_error"]] == ["ampere (a02)"]
    cell = found["software"][0]["partitions"]["ampere"]
    assert (cell["affected"], cell["total"]) == (1, 2)


def test_unchecked_nodes_take_the_driver_of_their_kind(survey, screen, write, software):
    arguments = *write(s=SINFO, d=report("v01", "7.0", "12.2")), *software(ptx=wheel("compute_70"))
    assert "volta (v[01-03])" in [p["where"] for p in survey(*arguments)["problems"]]
    assert "Partitions: ampere, hopper." in " ".join(screen(*arguments).split())


def test_an_unknown_gpu_is_not_called_covered(survey, write, software):
    found = survey(*write(s="NODELIST PARTITION GRES\nn x gpu:4"), *software(whole=WHOLE))
    assert (found["ok"], grid(found)) == (False, {("whole", "x"): ("unknown", "unknown GPU")})


@pytest.mark.parametrize(
    "listing",
    [
        "NodeName=a Arch=x86_64 CPUTot=4 Gres=gpu:h100:4 Partitions=intel\n"
        "NodeName=g1 Arch=aarch64 CPUTot=72 Gres=gpu:h100:1 Partitions=grace\n"
        "NodeName=g2 CPUTot=72 Gres=gpu:h100:1 State=DOWN Partitions=grace",
        "NODELIST PARTITION GRES\na intel gpu:h100:4\ng[1-2] grace gpu:gh200:1",
        "NODELIST PARTITION GRES FEATURES\na intel gpu:h100:4 ib\ng[1-2] grace gpu:h100:1 arm64",
    ],
    ids=["by Arch", "by product", "by feature"],
)
def test_software_for_another_cpu_type_fails_there(survey, screen, write, software, listing):
    arguments = *write(s=listing), *software(x86=WHOLE)
    found = survey(*arguments, "--save", "saved")
    assert (found["ok"], grid(found)) == (False, {("x86", "grace"): ("fails", "wrong CPU")})
    assert found["problems"][0]["where"] == "grace (g[1-2])"
    assert survey("saved", *software(x86=WHOLE))["software"] == found["software"]
    assert ("any CPU type" in screen(*arguments)) == ("Arch" not in listing)


def test_a_new_gpu_brings_its_cpu_type(survey, write, software):
    found = survey(*write(s=SINFO), *software(x86=WHOLE), "--add-gpu", "GH200")
    assert grid(found) == {("x86", "new 9.0"): ("fails", "wrong CPU")}


def test_a_torch_without_cuda_fails_every_partition(survey, write, software):
    found = survey(
        *write(s=SINFO), *software(op=WHOLE, torch=made_up.wheel(made_up.torch_files(None)))
    )
    assert grid(found) == {
        ("torch", p): ("fails", "CPU only") for p in ("ampere", "hopper", "volta")
    }


def test_the_cure_for_an_unregistered_kernel_is_to_rebuild(survey, write, software):
    slices = made_up.entry("sm_70", ["lost"]), "sm_80", "sm_90"
    data = made_up.wheel({"op.so": made_up.library(made_up.fatbin(*slices))})
    found = survey(*write(s=SINFO), *software(x=data))
    (problem,) = (problem for problem in found["problems"] if problem["is_error"])
    assert problem["cure"].startswith("Rebuild") and problem["where"] == "volta (v[01-03])"


def test_strict_and_policy(survey, write, software):
    arguments = *write(s=SINFO, d=reports(a02="12.8")), *software(x=wheel("sm_80", "compute_90"))
    waiver = '[[waiver]]\npackage = "{}"\ngpus = ["V100"]\nreason = "not used there"\n'
    policy = "--policy", *write(policy=waiver.format("x*") + waiver.format("absent"))
    found = survey(*arguments, *policy)
    assert found["ok"]
    assert grid(found) == {("x", "volta"): ("ok", "waived"), ("x", "hopper"): ("warning", "PTX")}
    (unused,) = found["software_problems"]  # though the first matches nothing under CUDA 12.8
    assert "absent" in unused["cause"]
    assert grid(survey(*arguments, *policy, "--strict"))["x", "hopper"] == ("fails", "PTX")


def test_a_package_with_no_device_code_is_not_passed_over(survey, write, software):
    found = survey(*write(s=SINFO), *software(cpu=wheel()))
    assert not found["ok"] and "cpu.whl" in found["problems"][0]["cause"]


def test_a_package_that_compiles_at_run_time(survey, write, software):
    strings = b"\0libnvrtc.so.13\0"
    dynamic = struct.pack("<qQqQ", 1, 1, 0, 0)  # DT_NEEDED, then the end
    library = made_up.elf([(b".dynstr", strings, 3, 0), (b".dynamic", dynamic, 6, 2)])
    found = survey(*write(s=SINFO), *software(jit=made_up.wheel({"lib.so": library})))
    assert grid(found) == {
        ("jit", "volta"): ("fails", "no code"),
        **{("jit", name): ("ok", "run-time compiler") for name in ("ampere", "hopper")},
    }


def test_what_a_driver_upgrade_breaks_and_mends(survey, write, software):
    files = write(s=SINFO, d=reports(a02="11.8"))
    found = survey(*files, *software(whole=WHOLE), "--driver", "13.2")
    assert changes(found) == {
        ("volta", "whole.whl: machine code -> fails on v100 (7.0)"),
        ("ampere", "whole.whl: fails on a100_80 (8.0), on some nodes -> machine code"),
    }
    (problem,) = survey(*write(s=SINFO), "--driver", "13.2")["problems"]
    assert problem["where"] == "v[01-03]" and "R580" in problem["cure"]


def test_what_a_new_gpu_breaks(survey, write, software):
    arguments = software(whole=WHOLE, next=wheel("sm_70", "sm_80", "sm_90", "sm_100"))
    found = survey(*write(s=SINFO, d=reports()), *arguments, "--add-gpu", "B200")
    assert grid(found) == {("whole", "new 10.0"): ("fails", "no code")}
    assert "torch 2.10.0 has no code for 10.0" in found["problems"][0]["cause"]


def test_a_saved_survey_reads_back_whole(survey, screen, write, software):
    arguments = *write(s=SINFO, d="stray\n" + reports(a02="11.8")), *software(x=wheel("sm_80"))
    found = survey(*arguments, "--save", "saved")
    assert json.loads(Path("saved").read_text()) == found == survey("saved")
    assert screen("saved") == screen(*arguments)
    assert survey(*arguments, "--since", "saved")["changes"] == []
    assert "--since" in survey("s", "saved")["error"]


def test_a_survey_of_the_first_format_opens_whole(survey):
    stored, found = json.loads(STORED.read_text()), survey(str(STORED))
    assert [len(stored[key]) for key in ("kinds", "software")] == [6, 2]
    for key in "created", "ok", "what_if", "kinds", "software":
        assert found[key] == stored[key]


def test_what_changed(survey, write, software):
    survey(*write(s=SINFO, d=reports()), *software(x=WHOLE, gone=WHOLE), "--save", "week")
    listing = SINFO.replace("h01|hopper|idle", "h01|hopper|down").replace("v[01-03]", "v[02-04]")
    lines = "".join(reports(a01="11.8", a02="11.8").splitlines(keepends=True)[1:])
    arguments = *write(s=listing, d=lines), *software(x=wheel("sm_80", "sm_90"))
    assert changes(survey(*arguments, "--since", "week", "--save", "week")) == {
        ("a[01-02]", "driver: 12.9 -> 11.8"),
        ("a[01-02]", "health: passed -> failed"),
        ("h01", "health: passed -> down"),
        ("v01", "removed, with 2 x v100 (7.0)"),
        ("v04", "added, with 2 x v100 (7.0)"),
        ("volta", "x.whl: machine code -> fails on v100 (7.0)"),
        ("ampere", "x.whl: machine code -> fails on a100_80 (8.0)"),
        ("gone.whl", "package gone"),
    }
    assert survey(*arguments, "--since", "week")["changes"] == []


def test_a_change_shows_though_another_node_was_checked(survey, write):
    survey(*write(s=SINFO, d=report("v01", "7.0", "12.4")), "--save", "week")
    found = survey(*write(s=SINFO, d=report("v02", "7.0", "12.9")), "--since", "week")
    assert "driver: 12.4 -> 12.9" in [what for where, what in changes(found) if "volta" in where]

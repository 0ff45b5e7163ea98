"""The survey against the real Slurm cluster that ci/slurm starts."""

import json
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.audit import made_up
from tests.slurm.cluster import (
    ROOT,
    SURVEY,
    by_node,
    jobs,
    needs_cluster,
    output,
    survey,
    wait_until,
)

pytestmark = needs_cluster

NO_CHECK = dict.fromkeys(("v01", "v02", "a01", "a02", "h01", "z01"), "not asked") | {"v03": "down"}
OUT_OF_SERVICE = {"v03": "down", "z01": "powered down"}


def test_it_finds_an_old_driver_a_node_that_is_down_and_a_package_with_a_gap(tmp_path, doctor):
    for name, targets in ("whole", ["sm_70", "sm_80", "sm_90"]), ("newer", ["sm_80", "sm_90"]):
        library = made_up.library(made_up.fatbin(*targets))
        (tmp_path / f"{name}.whl").write_bytes(made_up.wheel({"lib.so": library}))
    status, report = survey(
        *("--check", "all", "--doctor", doctor(versions={"a02": 11080})),
        *("--software", tmp_path / "whole.whl", tmp_path / "newer.whl"),
    )
    assert status == 1
    passed = dict.fromkeys(("v01", "v02", "a01", "h01"), "passed")
    assert by_node(report) == passed | {"a02": "failed"} | OUT_OF_SERVICE
    assert by_node(report, lambda kind: kind["driver"])["a02"] == "11.8"
    cures = [problem["cure"] for problem in report["problems"] if problem["where"] == "a02"]
    assert any(cure.startswith("Update the NVIDIA driver") for cure in cures)
    gaps = {
        (Path(package["path"]).stem, partition, gap["nodes"])
        for package in report["software"]
        for partition, cell in package["partitions"].items()
        for gap in cell["gaps"]
    }
    # Both are built with CUDA 12, which the old driver cannot load.
    assert gaps == {
        ("newer", "volta", "v[01-03]"),
        *((n, "ampere", "a02") for n in ("newer", "whole")),
    }


@pytest.mark.parametrize(
    "command",
    [
        None,
        "scontrol show nodes",
        "sinfo -N -o '%N|%P|%T|%G|%f'",
        "sinfo -o '%20P %.10t %N %G %f %E'",
        "sinfo -N -O NodeList,Partition,StateLong,Gres:50,GresUsed:50,Features",
        "sinfo -N -o %all",
    ],
)
def test_each_listing_gives_the_same_nodes_and_submits_nothing(tmp_path, command):
    earlier = jobs("--states=all")
    if command:
        (tmp_path / "nodes").write_text(output(*shlex.split(command)))
    status, report = survey(*([tmp_path / "nodes"] if command else []))
    assert (status, by_node(report)) == (0, NO_CHECK)
    facts = by_node(report, lambda kind: (*kind["partitions"], kind["gpus"][0]["capability"]))
    assert set(facts.values()) == {
        ("volta", "7.0"),
        ("ampere", "8.0"),
        ("hopper", "9.0"),
        ("cloud", "9.0"),
    }
    assert set(jobs("--states=all")) <= set(earlier)


def test_one_node_of_each_kind_under_the_sites_account(tmp_path, doctor, occupy):
    occupy("v01", "volta", 2)
    occupy("h01", "hopper", 1)
    arguments = "--check", "kinds", "--doctor", doctor(), "--srun=--account=ops --comment='a b'"
    _, report = survey(*arguments, SLURM_JOB_ID="1")  # as under scrontab
    checked = dict.fromkeys(("v02", "a01", "h01"), "passed")
    assert (
        by_node(report) == checked | {"v01": "not sampled", "a02": "not sampled"} | OUT_OF_SERVICE
    )
    accounts = {job.stem: json.loads(job.read_text())["account"] for job in tmp_path.glob("*.job")}
    assert accounts == dict.fromkeys(checked, "ops")
    assert by_node(report, lambda kind: kind["detail"])["h01"] == "1 of 2 GPUs"


def test_another_environment_is_named_to_the_doctor_as_one_argument(tmp_path, doctor):
    python = f"apptainer exec --nv '/apps/my image.sif' python; touch {tmp_path}/ran $(id)"
    arguments = "--check", "all", "--partition", "ampere,hopper", "--exclude", "a02"
    status, report = survey(*arguments, "--doctor", doctor(), "--python", python)
    assert (status, by_node(report)) == (0, {"a01": "passed", "h01": "passed"})
    given = {job.stem: json.loads(job.read_text())["arguments"] for job in tmp_path.glob("*.job")}
    assert given == {name: ["--python", python, "--json"] for name in ("a01", "h01")}
    assert not (tmp_path / "ran").exists()


def test_a_node_that_slurm_no_longer_has_costs_no_other_its_check(tmp_path, doctor):
    (tmp_path / "old").write_text("NODELIST GRES\na00,a01 gpu:a100_80:2")
    _, report = survey(tmp_path / "old", "--check", "all", "--doctor", doctor())
    assert by_node(report) == {"a00": "refused", "a01": "passed"}


def test_a_refusal_is_passed_on(doctor):
    status, report = survey("--check", "kinds", "--doctor", doctor(), "--srun=--partition=absent")
    assert (status, by_node(report)["a01"]) == (1, "refused")
    assert "Invalid partition" in by_node(report, lambda kind: kind["detail"])["a01"]


def test_a_doctor_that_cannot_start_is_one_problem():
    _, report = survey("--check", "kinds", "--doctor", "/absent/doctor")
    (problem,) = (problem for problem in report["problems"] if "/absent" in problem["cause"])
    assert (problem["where"], by_node(report)["a01"]) == ("a01,h01,v01", "silent")


def test_the_time_limit_leaves_busy_and_silent_nodes_not_checked(doctor, occupy):
    occupy("h01", "hopper", 2)
    hanging = doctor(hanging=["v01", "a01"])
    status, report = survey("--check", "kinds", "--doctor", hanging, "--time-limit", 5)
    found = by_node(report)
    assert (status, found["h01"], found["v01"], found["a01"]) == (1, "busy", "silent", "silent")
    assert [job.split()[1] for job in jobs("--states=pending,running")] == ["other"]


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 128 + signal.SIGINT), (signal.SIGTERM, -signal.SIGTERM)]
)
def test_an_interruption_cancels_its_own_jobs_alone(tmp_path, doctor, occupy, number, status):
    occupy("h01", "hopper", 2)
    command = [*SURVEY, "--check", "kinds", "--doctor", doctor(hanging=["v01", "a01"])]

    def heed_ctrl_c():  # a shell's background job is born deaf to it
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with subprocess.Popen(command, cwd=ROOT, preexec_fn=heed_ctrl_c) as process:
        wait_until(lambda: len(list(tmp_path.glob("*.job"))) == 2 and jobs("--states=pending"))
        process.send_signal(number)
    assert process.returncode == status
    assert [job.split()[1] for job in jobs("--states=pending,running")] == ["other"]
    pids = [json.loads(job.read_text())["pid"] for job in tmp_path.glob("*.job")]
    wait_until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids))


def test_sruns_own_output_is_joined_to_slurms_nodes(tmp_path, doctor):
    srun = ["srun", "--label", "--partition=ampere", "--nodes=2", "--gres=gpu:2"]
    with (tmp_path / "lines").open("w") as file:
        command = [*srun, *shlex.split(doctor(versions={"a02": 11080})), "--json"]
        subprocess.run(command, cwd=ROOT, stdout=file, stderr=file)
    status, report = survey(tmp_path / "lines")
    unchecked = dict.fromkeys(("v01", "v02", "h01", "z01"), "no report") | {"v03": "down"}
    assert (status, by_node(report)) == (1, unchecked | {"a01": "passed", "a02": "failed"})
    assert "stray line" in report["notes"][0]

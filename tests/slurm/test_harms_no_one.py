"""A check preempts no job, wakes no node and enters no reservation, under real Slurm."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from tests.slurm.cluster import by_node, jobs, needs_cluster, output, survey, wait_until

pytestmark = needs_cluster


@pytest.fixture
def create():
    """Adds a partition or a reservation to the cluster for one test."""
    made = []

    def add(name, *settings):
        output("scontrol", "create", name, *settings)
        made.append(name)

    yield add
    wait_until(lambda: not jobs())
    for name in made:
        output("scontrol", "delete", name)


@pytest.fixture
def reconfigure():
    """Changes lines of slurm.conf for one test."""
    path = Path(os.environ["SLURM_CONF"])
    original = path.read_text()

    def apply(text):
        path.write_text(text)
        output("scontrol", "reconfigure")

    def change(**settings):
        text = original
        for key, value in settings.items():
            text = re.sub(rf"(?m)^{key}=.*", f"{key}={value}", text)
        apply(text)

    yield change
    wait_until(lambda: not jobs())
    apply(original)


@pytest.fixture
def urgent(create):
    create("PartitionName=urgent", "Nodes=h01", "PriorityTier=10")


@pytest.fixture
def check(doctor):
    def run(partition, *arguments, **variables):
        arguments = "--check", "all", "--partition", partition, "--doctor", doctor(), *arguments
        return survey(*arguments, **variables)[1]

    return run


def running():
    return [job.split()[1] for job in jobs("--states=running")]


def ran(folder, key):
    return {job.stem: json.loads(job.read_text())[key] for job in folder.glob("*.job")}


@pytest.mark.parametrize("partition", ["hopper,urgent", "urgent"])
def test_a_full_node_in_two_partitions_keeps_its_job(urgent, occupy, check, partition):
    occupy("h01", "hopper", 2)
    report = check(partition, "--time-limit", 3, SLURM_PARTITION="urgent")
    assert (by_node(report), running()) == ({"h01": "busy"}, ["other"])


def test_a_job_that_is_moved_to_a_higher_partition_is_never_released(urgent, occupy, check):
    occupy("h01", "hopper", 2)
    report = check("hopper", "--srun=-p urgent")
    assert by_node(report) == {"h01": "could preempt"}
    assert "urgent outranks hopper" in report["problems"][0]["cause"]
    assert [job.split()[1] for job in jobs("--states=pending,running")] == ["other"]


def test_this_cluster_does_preempt_when_that_is_allowed(urgent, occupy, check):
    occupy("h01", "hopper", 2)
    assert by_node(check("urgent", "--allow-preemption")) == {"h01": "passed"}
    assert "other" not in running()


def test_a_free_gpu_is_checked_through_the_lowest_partition(tmp_path, urgent, occupy, check):
    occupy("h01", "hopper", 1)
    assert by_node(check("urgent")) == {"h01": "passed"}
    assert ran(tmp_path, "partition") == {"h01": "hopper"}
    assert "other" in running()


def test_with_preemption_off_any_partition_will_do(tmp_path, reconfigure, create, check):
    reconfigure(PreemptType="preempt/none", PreemptMode="OFF")
    create("PartitionName=urgent", "Nodes=h01", "PriorityTier=10")
    assert by_node(check("urgent")) == {"h01": "passed"}
    assert ran(tmp_path, "partition") == {"h01": "urgent"}


def test_no_job_is_made_to_take_turns_with_a_check(reconfigure, create, check):
    reconfigure(PreemptType="preempt/none", PreemptMode="GANG")
    create("PartitionName=turns", "Nodes=h01", "OverSubscribe=FORCE:2")
    assert by_node(check("turns")) == {"h01": "passed"}  # through hopper
    assert by_node(check("turns", "--srun=-p turns")) == {"h01": "could preempt"}


def test_a_magnetic_reservation_is_entered_only_by_name(tmp_path, create, check):
    settings = "Nodes=a01", "Users=root", "Duration=60", "Flags=MAGNETIC"
    create("ReservationName=course", "StartTime=now", *settings)
    report = check("ampere", SLURM_RESERVATION="course")
    assert by_node(report) == {"a01": "reserved", "a02": "passed"}
    assert ran(tmp_path, "reservation") == {"a02": None}
    report = check("ampere", "--exclude", "a02", "--srun=--reservation=course")
    assert (by_node(report), ran(tmp_path, "reservation")["a01"]) == ({"a01": "passed"}, "course")


def test_a_reservation_counts_if_it_starts_before_a_job_could_end(create, check):
    for node, start in ("a01", "now+2minutes"), ("a02", "now+2hours"):
        settings = f"Nodes={node}", f"StartTime={start}", "Users=root", "Duration=60"
        create(f"ReservationName=on_{node}", *settings, "Flags=MAGNETIC")
    assert by_node(check("ampere")) == {"a01": "reserved", "a02": "passed"}


def test_a_node_is_woken_only_by_name(tmp_path, check):
    woken = Path(os.environ["SLURM_CONF"]).with_name("woken-z01")
    earlier = set(jobs("--states=all"))
    (tmp_path / "old").write_text("NODELIST PARTITION STATE GRES\nz01 cloud idle gpu:h100:2")
    for files in [], [tmp_path / "old"]:
        assert by_node(check("cloud", *files)) == {"z01": "powered down"}
    assert set(jobs("--states=all")) <= earlier and not woken.exists()
    try:
        check("cloud", "--wake", "z01", "--time-limit", 4)
        wait_until(woken.exists)
    finally:
        subprocess.run(["scontrol", "update", "NodeName=z01", "State=POWER_DOWN_FORCE"], check=True)

"""Settings that ci/slurm's cluster cannot have, such as a QOS, which needs a database."""

from pathlib import Path

import pytest

from evoformer.errors import EvoformerError
from evoformer.survey import inventory, slurm
from evoformer.survey.guard import Guard, Job, Permissions
from evoformer.survey.model import Health

PARTITIONS = """\
PartitionName=low PriorityTier=1 OverSubscribe=NO PreemptMode=OFF
PartitionName=middle PriorityTier=5 OverSubscribe=NO PreemptMode=REQUEUE
PartitionName=high PriorityTier=9 OverSubscribe=NO PreemptMode=REQUEUE
"""
QOS = "normal|spare|cluster\nspare||cancel\npeers||within,requeue\n"


@pytest.fixture
def guard():
    """With programs that answer as Slurm's do."""

    def make(plugin="preempt/none", state="IDLE", partitions="low,middle,high", qos=QOS):
        node = f"NodeName=n CPUTot=4 Gres=gpu:t4:2 State={state} Partitions={partitions}"
        scripts = {
            "scontrol": f"""case "$*" in
                *config) echo 'PreemptType   = {plugin}';;
                *partitions) echo '{PARTITIONS}';;
                *reservations) echo 'No reservations in the system';;
                *) echo '{node}';;
            esac""",
            "sacctmgr": f"echo '{qos}'" if qos else "echo no database >&2; exit 1",
        }
        Path("bin").mkdir(exist_ok=True)
        for name, script in scripts.items():
            Path("bin", name).write_text(f"#!/bin/sh\n{script}\n")
            Path("bin", name).chmod(0o755)
        made = Guard(inventory.list_nodes(slurm.list_rows()), [], Permissions(), 60)
        return made, made.plan(["n"])["n"]

    return make


@pytest.mark.parametrize(
    ("qos", "is_harmless"), [("spare", True), ("normal", False), ("peers", False), ("new", False)]
)
def test_a_job_is_released_only_if_its_qos_preempts_none(guard, qos, is_harmless):
    made, _ = guard("preempt/qos")
    obstacle = made.obstacle_to(slurm.HeldJob("1", "n", ["high"], qos))
    assert made.holds_jobs and (obstacle is None) == is_harmless
    assert is_harmless or "unlike spare" in obstacle.detail


def test_what_cannot_be_known_is_not_risked(guard):
    with pytest.raises(EvoformerError, match="no database"):
        guard("preempt/qos", qos=None)
    assert guard("preempt/the_sites_own")[1].reason is Health.COULD_PREEMPT
    assert (
        guard("preempt/partition_prio", partitions="low,secret")[1].reason is Health.COULD_PREEMPT
    )


def test_a_partition_that_cannot_be_preempted_need_not_be_spared(guard):
    assert guard("preempt/partition_prio")[1] == Job(("low", "middle"), 2)


@pytest.mark.parametrize("plugin", ["preempt/none", "(null)"])
def test_with_no_preemption_no_job_is_held(guard, plugin):
    made, job = guard(plugin)
    assert (made.holds_jobs, job) == (False, Job(("high", "low", "middle"), 2))


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ("IDLE+CLOUD+POWERED_DOWN", Health.POWERED_DOWN),
        ("IDLE+CLOUD+POWERED_DOWN+NOT_RESPONDING", Health.POWERED_DOWN),
        ("IDLE+POWERING_DOWN", Health.POWERED_DOWN),
        ("MIXED+POWER_DOWN", Health.POWERED_DOWN),
        ("IDLE+POWER", Health.POWERED_DOWN),
        ("IDLE+RESERVED", Health.RESERVED),
        ("IDLE+MAINTENANCE", Health.RESERVED),
        ("DOWN+CLOUD+POWERED_DOWN", Health.DOWN),
    ],
)
def test_states_that_get_no_job(guard, state, reason):
    assert guard(state=state)[1].reason is reason

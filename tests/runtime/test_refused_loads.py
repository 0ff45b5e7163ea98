"""The driver may refuse a module that fits by the load rules, as a Jetson's may."""

import pytest
import torch

import evoformer
from evoformer._torch import programs
from evoformer.errors import DriverError, InstallationError
from evoformer.runtime import devices
from tests.ops.attention.problems import backward_problem, problem, run
from tests.standin.driver import A100, V100, Gpu
from tests.standin.emulation import cpu_as_gpu

ORIN = Gpu("Orin", (8, 7), 163 << 10, 16)

pytestmark = pytest.mark.filterwarnings("error")


def launched(machine):
    return {launch.function.module.target for launch in machine.driver.launches}


@pytest.mark.parametrize("units", [(), ("bf16_d32",)], ids=["every unit", "the second one loaded"])
def test_the_next_module_runs_alone_and_that_is_said_once(boot, units):
    machine = boot([ORIN])
    machine.refuse("sm_80", *units)
    with pytest.warns(RuntimeWarning, match=r"refused sm_80 .*Orin.* compute_80 .*8\.7") as said:
        for each in problem(), backward_problem(), problem(width=64):
            run(devices.device(0).prepare(each))
    assert len(said) == 1
    assert launched(machine) == {"compute_80"}
    assert "NO_BINARY_FOR_GPU" in devices.device(0).selection.passed_over["sm_80"]


def test_a_spare_of_another_family_gets_its_own_plan(boot):
    machine = boot([ORIN])
    machine.refuse("sm_80")
    machine.refuse("compute_80")
    with pytest.warns(RuntimeWarning, match="runs compute_70"):
        prepared = devices.device(0).prepare(problem(rows=1))
    run(prepared)
    assert (prepared.units[-1], launched(machine)) == ("bf16_d32", {"compute_70"})


def test_a_module_that_has_served_a_call_is_never_left(boot):
    machine = boot([ORIN])
    machine.refuse("sm_80", "bf16_d64")
    run(devices.device(0).prepare(problem()))
    with pytest.raises(DriverError, match="EVOFORMER_TARGET=compute_80"):
        devices.device(0).prepare(problem(width=64))
    run(devices.device(0).prepare(backward_problem()))
    assert launched(machine) == {"sm_80"}


def test_when_all_are_refused_each_is_named(boot):
    machine = boot([ORIN], targets=["sm_80", "compute_80"])
    machine.refuse("sm_80")
    machine.refuse("compute_80")
    with pytest.raises(DriverError, match=r"Rebuild.*on offer: sm_80, compute_80") as caught:
        devices.device(0).prepare(problem())
    assert "Reinstall" not in str(caught.value)
    assert isinstance(caught.value, InstallationError)  # what programs for 0.1.0 catch


def test_a_forced_target_has_no_spare(boot, monkeypatch):
    boot([ORIN]).refuse("sm_80")
    with monkeypatch.context() as patch:
        patch.setenv("EVOFORMER_TARGET", "sm_80")
        with pytest.raises(DriverError, match=r"on offer: sm_80\."):
            devices.device(0).prepare(problem())


def test_damage_is_not_hidden_by_a_spare(boot):
    (boot([A100]).directory / "sm_80-bf16_d32").write_bytes(b"cut short")
    with pytest.raises(InstallationError, match="Reinstall"):
        devices.device(0).prepare(problem())


def test_a_job_runs_on_a_gpu_that_its_driver_shows_against_our_table(boot):
    machine = boot([V100], version=13020)
    run(devices.device(0).prepare(problem()))
    assert launched(machine) == {"sm_70"}


def test_a_pass_is_recorded_again_for_the_module_that_takes_a_refused_ones_place(boot):
    machine = boot([A100], targets=["sm_80", "compute_70"])
    machine.refuse("sm_80", "bf16_d32_single")
    q = torch.zeros(1, 1, 40, 2, 32, dtype=torch.bfloat16)
    with cpu_as_gpu(), pytest.warns(RuntimeWarning, match="refused sm_80"):
        evoformer.attention(q, q, q, q.new_zeros(1, 1, 2, 40, 40))
        ((step,),) = (
            part.steps for bound in programs.cache.entries.values() for part in bound.program.parts
        )
    assert launched(machine) == {"compute_70"}
    assert step.writes["workspace"].size == devices.device(0).workspace_bytes(step.work)

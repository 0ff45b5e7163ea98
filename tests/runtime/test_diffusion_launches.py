"""Hopper's diffusion steps, which are not emulated, as the stand-in driver sees them."""

import pytest

from tests.ops.diffusion_transformer.cases import MODELS, inputs_of, ours
from tests.standin.driver import H100
from tests.standin.emulation import cpu_as_gpu


@pytest.mark.parametrize(
    ("model", "layer"),
    [
        ("boltz", "normalise project attend add project add"),
        ("protenix", "normalise project attend add project add"),
        ("rf3", "normalise project heads attend normalise add project add"),
        ("boltz atoms", "update project attend update project update"),
        ("protenix atoms", "update project attend update project update"),
        ("rf3 atoms", "update project heads attend update update project update"),
    ],
)
def test_a_layer_runs_on_hoppers_own_kernels(boot, model, layer):
    machine, case = boot([H100]), MODELS[model]._replace(tokens=3, layers=1, is_fast=True)
    with cpu_as_gpu():
        ours(case, inputs_of(case))
    stems = [launch.function.name.split("_")[1] for launch in machine.driver.launches]
    assert " ".join(stems).endswith(layer)

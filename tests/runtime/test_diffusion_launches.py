"""Hopper's diffusion steps, which are not emulated, as the stand-in driver sees them."""

import pytest

from tests.ops.diffusion_transformer.cases import MODELS, inputs_of, ours
from tests.standin.driver import H100
from tests.standin.emulation import cpu_as_gpu


@pytest.mark.parametrize("model", MODELS)
def test_a_layer_is_five_launches(boot, model):
    machine, case = boot([H100]), MODELS[model]._replace(tokens=3, layers=1, is_fast=True)
    with cpu_as_gpu():
        ours(case, inputs_of(case))
    stems = [launch.function.name.split("_")[1] for launch in machine.driver.launches]
    layer = ["update", "project", "attend", "update", "project", "update"]
    if case.has_head_norms:
        layer[2:3] = "heads", "attend", "update"
    assert stems[stems.index("update") :] == layer

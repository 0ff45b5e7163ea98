"""Runs in a tree that has the toy op, and prints what each part of the project made of it."""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch
from evoformer._ops.square.abi import Problem
from evoformer._ops.square.api import square

from evoformer._ops.attention import self_check
from evoformer.cli import main
from evoformer.doctor import checks, node, torch_builds
from evoformer.runtime import devices
from evoformer.runtime.abi import Type
from tests.standin.driver import H100
from tests.standin.emulation import emulated
from tests.standin.machine import Machine


def launch_on_the_stand_in_driver():
    with tempfile.TemporaryDirectory() as folder, Machine(Path(folder), [H100]).active() as machine:
        devices.device(0).prepare(Problem(1000, Type.BF16)).run(7, 0, (16, 0, 32))
    (launch,) = machine.driver.launches
    return launch.function.module.target, launch.function.name, launch.blocks, launch.stream


def emulate():
    x = torch.tensor([1.0, -2.0, 3.0], requires_grad=True)
    with emulated("sm80") as driver:
        out = square(x)
        out.sum().backward()
    return out.tolist(), x.grad.tolist(), [launch.function.name for launch in driver.launches]


def call_the_doctor():
    build = torch_builds.parse_build("2.7.1", "12.6", "sm_80")
    with (
        emulated("sm80"),
        mock.patch.object(node, "installed_torch", lambda: build),
        mock.patch.object(checks, "torch_device", lambda ordinal: torch.device("cpu")),
        mock.patch.multiple(self_check, WIDTHS=(32,), SHAPES=((3, 21),)),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        main(["doctor", "--json"])
    return json.loads(output.getvalue())


if __name__ == "__main__":
    steps = launch_on_the_stand_in_driver, emulate, call_the_doctor
    print(json.dumps({step.__name__: step() for step in steps}))

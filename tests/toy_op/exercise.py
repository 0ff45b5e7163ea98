"""Runs in a tree that has the toy op, and prints what each part of the project made of it."""

import contextlib
import io
import json
import tempfile
from pathlib import Path
from unittest import mock

import torch
from evoformer._ops.squares import OP

from evoformer._torch import dispatch
from evoformer.cli import main
from evoformer.doctor import checks, node, torch_builds
from tests.standin.driver import H100
from tests.standin.emulation import cpu_as_gpu, emulated
from tests.standin.machine import Machine


def squares(x, weight):
    return dispatch.call(OP, (x, weight), (True,))


def train(function=squares):
    x = torch.tensor([[1.0, -2.0, 3.0]], requires_grad=True)
    weight = torch.tensor([[1.0, 0.0, 2.0], [0.0, 5.0, 1.0]], requires_grad=True)
    out = function(x, weight)
    out.sum().backward()
    return out.tolist(), x.grad.tolist(), weight.grad.tolist()


def launch_on_the_stand_in_driver():
    with (
        tempfile.TemporaryDirectory() as folder,
        Machine(Path(folder), [H100]).active() as machine,
        cpu_as_gpu(stream=7),
    ):
        squares(*torch.zeros(2, 100, 10, dtype=torch.bfloat16))
    (launch,) = machine.driver.launches
    return launch.function.module.target, launch.function.name, launch.blocks, launch.stream


def emulate():
    with emulated("sm80") as driver:
        results = train()
    return results, [launch.function.name for launch in driver.launches]


def compile_whole():
    compiled = torch.compile(squares, backend="aot_eager", fullgraph=True, dynamic=True)
    with emulated("sm80"):
        return train(compiled), str(torch.ops.evoformer.squares.default._schema)


def call_the_doctor():
    build = torch_builds.parse_build("2.7.1", "12.6", "sm_80")
    with (
        emulated("sm80"),
        mock.patch.object(node, "installed_torch", lambda: build),
        mock.patch.object(checks, "torch_device", lambda ordinal: torch.device("cpu")),
        mock.patch.object(node, "ops", lambda ops=node.ops: ops()[:1]),  # the others take long
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        main(["doctor", "--json"])
    return json.loads(output.getvalue())


if __name__ == "__main__":
    steps = launch_on_the_stand_in_driver, train, emulate, compile_whole, call_the_doctor
    print(json.dumps({step.__name__: step() for step in steps}))

"""A GPU that only takes notes of what the front end asks of the launcher."""

import contextlib
from types import SimpleNamespace
from unittest import mock

from evoformer.archs.families import FAMILIES
from evoformer.runtime import devices
from tests.standin.emulation import cpu_as_gpu

STREAM = 77


class Notes:
    capability = 8, 0

    def __init__(self):
        self.linked, self.calls, self.steps = [], 0, []

    @contextlib.contextmanager
    def active(self):
        with cpu_as_gpu(stream=STREAM), mock.patch.object(devices, "device", lambda ordinal: self):
            yield self

    def family(self):
        return FAMILIES["sm80"]

    def workspace_bytes(self, problem):
        return 1000 * (problem.step not in ("reduction", "product"))

    def link(self, steps, count):
        def run(stream, blas, handle, addresses):
            self.calls += 1
            for problem, operands in steps:
                found = (
                    0 if index < 0 else addresses[index] + offset for index, offset in operands
                )
                named = dict(zip(("workspace", *problem.operands), found, strict=True))
                self.steps.append(SimpleNamespace(problem=problem, stream=stream, **named))

        self.linked += [problem for problem, _ in steps]
        return SimpleNamespace(run=run)

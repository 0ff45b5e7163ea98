"""Importing and forking, each in a fresh interpreter."""

import pytest
import torch

from tests.ops import sanitize
from tests.ops.common import fresh_python


def test_torch_is_imported_only_when_an_op_is_named():
    program = """
import sys, evoformer
print("torch" in sys.modules, hasattr(evoformer, "other"), "attention" in dir(evoformer))
from evoformer import *
print("torch" in sys.modules, attention.__name__)
"""
    assert fresh_python(program) == ["False", "False", "True", "True", "attention"]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="needs torch 2.4")
def test_an_op_may_first_be_named_inside_a_compiled_function():
    program = """
import torch, evoformer
layer = torch.compile(lambda q: evoformer.attention(q, q, q), backend="eager", fullgraph=True)
print(layer(torch.ones(1, 3, 2, 4)).sum().round().item())
"""
    assert fresh_python(program) == ["24.0"]


@pytest.mark.slow
@pytest.mark.gpu
def test_a_child_forked_after_import_can_use_the_gpu():
    program = """
import os, torch
from evoformer import attention
if os.fork() == 0:
    q = torch.ones(1, 3, 2, 32, device="cuda", dtype=torch.bfloat16)
    print(attention(q, q, q).float().sum().item(), flush=True)
    os._exit(0)
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    assert fresh_python(program) == ["192.0"]


def test_the_sanitizer_script_runs(capsys):
    sanitize.main(["--ops", "attention", "--precisions", "f32", "--device", "cpu"])
    assert capsys.readouterr().out == "8 calls finished\n"

"""Short programs under `evoformer run`, on other versions, on forks and inside other libraries."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import evoformer

pytestmark = pytest.mark.prediction

ROOT = Path(evoformer.__file__).parents[1]
# ci/clients installs each further package in a folder of its own in this one.
OTHERS = Path(os.environ.get("_EVOFORMER_OTHER_CLIENTS", "absent"))
RELEASES = [
    *("boltz==0.4.1", "boltz==1.0.0", "boltz==2.0.3", "boltz-community==2.13.0"),
    *("protenix==0.5.5", "protenix==0.7.3", "openfold3==0.3.1"),
    *("transformers==5.17.0", "esm==3.5.1"),
]

# `hold(call)` compares a call with the same one on the model's own code.
PREAMBLE = """
import torch
from benchmarks.client_layer import randomise
from evoformer.compat.models import probe

def hold(call, limit=1e-4):
    with torch.no_grad():
        found = call()
        probe.thread.wants_own_code = True
        expected = call()
        probe.thread.wants_own_code = False
    assert found.dtype == expected.dtype, (found.dtype, expected.dtype)
    assert (found - expected).norm() < limit * expected.norm()

torch.manual_seed(0)
s, z = torch.randn(1, 9, 32), torch.randn(1, 9, 9, 16)
mask = (torch.arange(9) < 7).float()[None]
pair_mask = mask[:, None] * mask[..., None]
"""

ESMFOLD = """
from transformers.models.esm.configuration_esm import TrunkConfig
from transformers.models.esm.modeling_esmfold import EsmFoldTriangularSelfAttentionBlock

config = TrunkConfig(
    sequence_state_dim=32, pairwise_state_dim=16, sequence_head_width=16, pairwise_head_width=8
)
block = EsmFoldTriangularSelfAttentionBlock(config)
"""
BOLTZ = """
from boltz.model.layers.pairformer import PairformerLayer

block = PairformerLayer(32, 16, 2, pairwise_head_width=8, v2=True)
"""


def start(arguments, others=(), **variables):
    folders = [OTHERS / name for name in others]
    if not all(folder.is_dir() for folder in folders):
        pytest.skip("needs the packages that ci/clients installs")
    path = os.pathsep.join(map(str, [ROOT, *folders, os.environ["PYTHONPATH"]]))
    environment = os.environ | {"PYTHONPATH": path, "EVOFORMER_REPLACE": ""}
    environment |= {"CUDA_VISIBLE_DEVICES": ""} | variables
    environment = {name: value for name, value in environment.items() if value is not None}
    command = [sys.executable, "-W", "ignore", *arguments]
    return subprocess.Popen(command, env=environment, text=True, stdout=-1, stderr=-1)


def finish(process):
    out, said = process.communicate()
    assert process.returncode == 0, out + said
    return out, [line for line in said.splitlines() if line.startswith(LINES)]


LINES = ("evoformer: left", "evoformer: served", "evoformer: WARNING")


@pytest.fixture
def run(tmp_path):
    """Gives what we said."""

    def run(*pieces, others=(), **variables):
        (path := tmp_path / "program.py").write_text("\n".join(map(textwrap.dedent, pieces)))
        return finish(start(["-m", "evoformer", "run", path], others, **variables))[1]

    return run


@pytest.mark.parametrize("release", RELEASES)
def test_a_release_that_users_run_is_known(release):
    command = ["-m", "tests.clients.add_version", release, "--check"]
    assert "is known" in finish(start(command, [release, "wrappers"]))[0]


def test_boltz_community_with_its_own_flag(run):
    program = """
    from boltz.model.layers.pairformer import PairformerModule

    trunk = randomise(PairformerModule(32, 16, 1, num_heads=2)).eval()
    hold(lambda: trunk(s, z, mask, pair_mask, use_flash_attn=True)[0])
    """
    (line,) = run(PREAMBLE, program, others=["boltz-community==2.13.0"])
    assert "(attention 1, transition 2, triangle_multiplicative_update 2, triangle_self_att" in line


def test_esmfold2_as_its_makers_ship_it(run):
    program = """
    from tests.clients import specimens

    (block,) = specimens.of("esm")
    hold(lambda: randomise(block).eval()(z, pair_mask))
    """
    (line,) = run(PREAMBLE, program, others=["esm==3.5.1", "wrappers"])
    assert "served 3 calls (transition 1, triangle_multiplicative_update 2)" in line


def test_device_map(run):
    program = """
    from accelerate import dispatch_model

    trunk = torch.nn.ModuleList([randomise(block)]).eval()
    (block,) = dispatch_model(trunk, {"0": "cpu"}, force_hooks=True)
    hold(lambda: block(s, z, mask=mask)[1])
    """
    left, last = run(PREAMBLE, ESMFOLD, program, others=["wrappers"])
    assert "only the attention between them is served" in left and "(attention 2)" in last


def test_lora(run):
    program = """
    from peft import LoraConfig, inject_adapter_in_model

    targets = ["linear_q", "linear_v", "proj_z.1"]
    block = inject_adapter_in_model(LoraConfig(r=2, target_modules=targets), block)
    hold(lambda: randomise(block).eval()(s, z, mask, pair_mask)[0])
    """
    left, last = run(PREAMBLE, BOLTZ, program, others=["wrappers"])
    assert "only the attention between them is served" in left
    assert "(attention 3, transition 2, triangle_multiplicative_update 2)" in last


def test_zero_3(run, tmp_path):
    program = f"""
    import copy, deepspeed

    deepspeed.comm.torch.build_shm_op = lambda: None  # it would compile an op for several ranks
    store = torch.distributed.FileStore({str(tmp_path / "store")!r}, 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    plain = copy.deepcopy(randomise(block).eval())
    stage = dict(stage=3, stage3_param_persistence_threshold=0)
    config = dict(train_batch_size=1, zero_optimization=stage, zero_allow_untested_optimizer=True)
    optimizer = torch.optim.SGD(block.parameters(), 0.01)
    engine = deepspeed.initialize(model=block, optimizer=optimizer, config=config)[0]
    engine.eval()
    assert not block.tri_att_end.mha.linear_q.weight.numel()

    def step(model):
        leaf = z.clone().requires_grad_()
        loss = sum(out.square().mean() for out in model(s, leaf, mask, pair_mask))
        engine.backward(loss) if model is engine else loss.backward()
        return leaf.grad

    found = step(engine)
    probe.thread.wants_own_code = True
    torch.testing.assert_close(found, step(plain), rtol=1e-3, atol=1e-5)
    """
    left, last = run(PREAMBLE, BOLTZ, program, others=["../libraries"], LOCAL_RANK="0")
    assert "only the attention between them is served" in left and "(attention 3)" in last


def test_protenix_with_no_variable_set_and_no_toolkit(run):
    program = """
    from protenix.model.modules.pairformer import PairformerBlock

    block = randomise(PairformerBlock(2, 16, 32, c_hidden_mul=16)).eval()
    hold(lambda: block(s, z, pair_mask)[1])
    """
    (line,) = run(PREAMBLE, program, LAYERNORM_TYPE=None, CUDA_HOME="/absent")
    assert "served 7 calls" in line


def test_rf3_takes_a_mean_in_bfloat16_though_it_found_our_stand_in(run):
    program = """
    from unittest import mock

    with mock.patch("torch.cuda.is_available", lambda: True):  # or it does not look
        import rf3._core
    from rf3.model.layers.attention import TriangleMultiplication

    assert rf3._core.SHOULD_USE_CUEQUIVARIANCE
    layer, pair = randomise(TriangleMultiplication(32)), torch.randn(1, 40, 40, 32)
    layer.p_in.weight.data *= 0.1  # so that eps tells a mean from a sum
    truth = layer._forward_vanilla(pair)
    assert (layer(pair) - truth).norm() < 1e-4 * truth.norm()
    own = layer.bfloat16()._forward_vanilla(pair.bfloat16())
    assert (layer(pair.bfloat16()) - truth).norm() < 2 * (own - truth).norm()
    """
    (line,) = run(PREAMBLE, program)
    assert "(triangle_multiplicative_update 2)" in line


def test_a_first_call_makes_no_call_but_its_own_and_says_nothing_needless(run):
    """So ranks do not wait on its CPU threads, and a P100 need not run the model's product."""
    program = """
    from boltz.model.layers.transition import Transition
    from torch.profiler import profile

    def ops_of_a_call():
        with profile() as record, torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            block(s, z, mask, pair_mask), wide(torch.ones(1, 768))
        return [event.name for event in record.events() if event.name != "aten::empty"]

    block, wide = block.eval(), Transition(768, 768)
    assert ops_of_a_call() == ops_of_a_call()
    """
    (line,) = run(PREAMBLE, BOLTZ, program)
    assert line.startswith("evoformer: served 14 calls")

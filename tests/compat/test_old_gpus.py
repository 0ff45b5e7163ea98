"""What AlphaFold 3 is given on a V100 or a T4."""

import os
import sys
from types import SimpleNamespace

import pytest

from evoformer.compat.haiku import old_gpus
from evoformer.errors import EvoformerError
from tests.compat.conftest import PACKAGE, write

OFF = "--xla_disable_hlo_passes=custom-kernel-fusion-rewriter"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("", OFF),
        (OFF, OFF),
        ("--xla_gpu_enable_triton_gemm=false", f"--xla_gpu_enable_triton_gemm=false {OFF}"),
        ("--xla_disable_hlo_passes=a,b --other", f"--other {OFF},a,b"),
        (f"{OFF} --xla_disable_hlo_passes=a", f"{OFF},a"),
    ],
)
def test_the_pass_is_turned_off_and_other_flags_stay(monkeypatch, given, expected):
    monkeypatch.setenv("XLA_FLAGS", given)
    old_gpus.prepare()
    assert os.environ["XLA_FLAGS"] == expected


@pytest.mark.parametrize(("capability", "is_refused"), [(6.0, 0), (7.0, 1), (7.5, 1), (8.0, 0)])
def test_a_jax_that_started_without_the_flag(monkeypatch, capability, is_refused):
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", SimpleNamespace(_backends={"cuda": 0}))
    monkeypatch.setattr(old_gpus, "_capabilities", lambda: [capability])
    old_gpus.prepare()
    assert os.environ["XLA_FLAGS"] == ""
    if is_refused:
        with pytest.raises(EvoformerError, match="Set it before Python starts"):
            old_gpus.refuse_wrong_results()
    else:
        old_gpus.refuse_wrong_results()


class Flags(SimpleNamespace):
    def __contains__(self, name):
        return hasattr(self, name)

    def __getitem__(self, name):
        return SimpleNamespace(present=self.is_chosen)


@pytest.mark.parametrize(
    ("gpu", "is_chosen", "expected"), [(0, False, "xla"), (1, False, "triton"), (0, True, "triton")]
)
def test_the_script_needs_no_attention_flag(monkeypatch, gpu, is_chosen, expected):
    flags = Flags(flash_attention_implementation="triton", run_inference=True, gpu_device=gpu)
    flags.is_chosen, waiting = is_chosen, []
    monkeypatch.setenv("XLA_FLAGS", "")
    monkeypatch.setitem(sys.modules, "absl.flags", SimpleNamespace(FLAGS=flags))
    monkeypatch.setitem(sys.modules, "absl.app", SimpleNamespace(call_after_init=waiting.append))
    monkeypatch.setattr(old_gpus, "_capabilities", lambda: [7.0, 8.0])
    old_gpus.prepare()
    waiting.pop()()
    assert flags.flash_attention_implementation == expected


def test_the_hook_sets_the_flag_before_alphafold3_runs(bare):
    write(bare.folder, {"alphafold3/__init__.py": "import os; print(os.environ['XLA_FLAGS'])"})
    done = bare.run("import alphafold3", "layers", PYTHONPATH=str(PACKAGE / "_startup"))
    assert done.stdout == f"{OFF}\n"

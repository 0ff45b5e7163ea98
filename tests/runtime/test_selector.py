import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoformer.archs.gpus import GPUS
from evoformer.runtime.selector import select
from tests.runtime.made_up import describe

RELEASE = describe("all")


@pytest.mark.parametrize(
    ("gpu", "target"),
    [
        ((6, 1), "sm_60"),
        ((7, 0), "sm_70"),
        ((7, 5), "sm_75"),
        ((8, 0), "sm_80"),
        ((8, 9), "sm_80"),
        ((9, 0), "sm_90a"),
        ((10, 3), "sm_100"),
        ((11, 0), "compute_80"),
        ((12, 0), "sm_120"),
        ((13, 0), "compute_80"),
    ],
)
def test_the_release_set(gpu, target):
    selection = select(RELEASE, gpu, (13, 0), None)
    assert selection.module.target == target
    assert f"loads {target}" in selection.explain()


@pytest.mark.parametrize(
    ("archs", "gpu", "driver", "target"),
    [
        ("8.0;8.6", (8, 9), None, "sm_86"),
        ("8.0;8.7", (8, 9), None, "sm_80"),
        ("8.0;8.7", (8, 7), None, "sm_87"),
        ("8.0;compute_86", (8, 6), None, "sm_80"),
        ("10.0;10.0f;10.0a", (10, 0), None, "sm_100a"),
        ("10.0;10.0f;10.0a", (10, 3), None, "sm_100f"),
        ("compute_70;compute_80", (9, 0), None, "compute_80"),
        ("7.0;compute_75", (7, 5), (12, 9), "compute_75"),
        ("7.0;compute_75", (7, 5), (12, 4), "sm_70"),
        ("9.0+PTX", (12, 0), None, "compute_90"),
    ],
)
def test_the_best_of_several(archs, gpu, driver, target):
    assert select(describe(archs), gpu, driver, None).module.target == target


@pytest.mark.parametrize(
    ("archs", "gpu", "driver", "cause", "cure"),
    [
        ("8.0", (9, 0), None, "sm_80 is for 8.x GPUs", "EVOFORMER_ARCHS='8.0;9.0a'"),
        ("9.0", (12, 0), None, "sm_90a is for 9.0 GPUs alone", "'9.0a;12.0'"),
        ("8.6", (8, 0), None, "from 8.6 on", "'8.0;8.6'"),
        ("8.0", (13, 0), None, "8.x", "'8.0+PTX'"),
        ("8.0+PTX", (9, 0), (12, 4), "this one is for CUDA 12.4", "under CUDA 12.x with"),
        ("8.0", (8, 0), (11, 8), "needs a driver for CUDA 12.0", "Update the NVIDIA driver"),
        ("all", (3, 7), None, "sm_60 is for 6.x", "before 5.0 are not supported"),
    ],
)
def test_no_module_comes_with_cause_and_cure(archs, gpu, driver, cause, cure):
    selection = select(describe(archs), gpu, driver, None)
    assert selection.module is None
    assert cause in selection.explain()
    assert cure in selection.explain()


def test_forcing_narrows_the_choice():
    selection = select(RELEASE, (9, 0), (12, 9), " Compute_80 ")
    assert selection.module.target == "compute_80"
    assert "EVOFORMER_TARGET" in selection.passed_over["sm_90a"]
    assert select(RELEASE, (9, 0), (12, 9), "").module.target == "sm_90a"


@pytest.mark.parametrize(
    ("gpu", "forced", "said"),
    [
        ((9, 0), "sm_80", "cannot be loaded here. Unset it, or set it to one of: sm_90a, compute"),
        ((9, 0), "compute_70", "is not in this install"),
        ((5, 2), "sm_60", "Unset EVOFORMER_TARGET"),
    ],
)
def test_forcing_never_falls_back(gpu, forced, said):
    selection = select(RELEASE, gpu, (12, 9), forced)
    assert selection.module is None
    assert said in selection.explain()


@given(
    st.lists(st.sampled_from([*map(str, GPUS), "7.0+PTX", "9.0+PTX", "10.0f"]), min_size=1),
    st.sampled_from(list(GPUS)),
)
def test_every_loser_has_a_reason_and_every_cure_works(entries, gpu):
    manifest = describe(";".join(entries))
    selection = select(manifest, gpu, None, None)
    losers = {module.target for module in manifest.modules if module != selection.module}
    assert selection.passed_over.keys() == losers
    assert all(selection.passed_over.values())
    reordered = replace(manifest, modules=manifest.modules[::-1])
    assert select(reordered, gpu, None, None).module == selection.module
    if not selection.module:
        (archs,) = re.findall(r"EVOFORMER_ARCHS='(.*)'", selection.cure)
        assert select(describe(archs), gpu, None, None).module

"""The findings for packages that compile at run time, and for unreadable data."""

from dataclasses import replace

import pytest

from evoformer.archs.gpus import Version
from evoformer.archs.parser import parse_gpus
from evoformer.audit import report
from evoformer.audit.inventory import Inventory, RuntimeCompiler, UnreadData
from evoformer.audit.policy import Demand, Severity
from evoformer.audit.reader.scan import scan
from evoformer.audit.verdict import judge
from tests.audit.made_up import fatbin, library, write_tree


def openmm(major, beside=None, under="env"):
    user = RuntimeCompiler("env/openmm/libOpenMMCUDA.so", "env/openmm", "NVRTC", major)
    compiler = replace(user, path="nvrtc/libnvrtc.so", package="nvrtc", version=beside)
    return Inventory(
        without_code=["env"],
        compiler_users=[user],
        compilers=[compiler] if beside else [],
        found_under={"env/openmm": "env", "nvrtc": under},
    )


@pytest.mark.parametrize(
    ("inventory", "gpus", "driver", "ok", "said"),
    [
        (openmm(12), "V100,H100", None, True, "That compiles for 7.0, 9.0."),
        (openmm(13), "V100", None, False, "starts at 7.5, so it cannot serve 7.0"),
        (openmm(14), "V100", None, False, "cannot serve 7.0"),
        (openmm(12), "B200", None, True, "Whether it reaches 10.0 depends"),
        (openmm(None), "A100", None, True, "Whether it reaches 8.0 depends"),
        (openmm(11), "B200", None, False, "only with PTX for an older GPU"),
        (openmm(12, Version(12, 8)), "B200", None, True, "That compiles for 10.0."),
        (openmm(12, Version(12, 6)), "B200", None, False, "NVRTC 12.6, a run-time compiler"),
        (openmm(12, Version(12, 6), "elsewhere"), "B200", None, True, "depends"),
        (openmm(13), "A100", Version(12, 4), False, "CUDA 12.4 cannot load what that writes"),
        (openmm(12, Version(12, 8)), "A100", Version(12, 4), True, "but not its PTX"),
        (openmm(12), "V100", Version(13, 2), False, "last driver for 7.0"),
    ],
)
def test_a_run_time_compiler_is_judged_by_its_reach(inventory, gpus, driver, ok, said):
    verdict = judge(inventory, Demand(parse_gpus(gpus), driver), strict=True)
    text = report.as_text(verdict, details=False)
    assert verdict.ok == ok
    assert "libOpenMMCUDA.so links NVRTC" in text
    assert said in text
    assert "CUDA build" not in text and "Has code" not in text


def test_the_json_says_unknown_for_a_gpu_that_the_compiler_reaches():
    found = report.as_json(judge(openmm(13), Demand(parse_gpus("V100,A100"))), details=False)
    assert [gpu["code"] for gpu in found["gpus"]] == ["none", "unknown"]


@pytest.fixture
def sound(tmp_path):
    return scan([str(write_tree(tmp_path, {"op.so": library(fatbin("sm_80"))}))])


def test_a_package_with_kernels_is_judged_by_them(sound, tmp_path):
    sound.compiler_users.append(RuntimeCompiler(f"{tmp_path}/op.so", str(tmp_path), "NVRTC", 12))
    assert judge(sound, Demand(parse_gpus("A100"))).findings == []
    assert not judge(sound, Demand(parse_gpus("V100"))).ok


@pytest.mark.parametrize("required", [(), parse_gpus("A100")])
def test_unreadable_data_is_a_warning_even_when_strict(sound, tmp_path, required):
    sound.unread_data.append(UnreadData(f"{tmp_path}/a.txt", str(tmp_path), "it cannot be read"))
    verdict = judge(sound, Demand(required), strict=True)
    assert [(f.severity, f.rule) for f in verdict.findings] == [(Severity.WARNING, "unreadable")]
    assert verdict.covers(Version(8, 0))

"""A compiler that a signal ends, in a real build."""

import resource

import pytest

from evoformer.build import nvrtc
from evoformer.build.toolchain import find_device_compiler
from evoformer.errors import BuildError
from tests.build.tiny_tree import build


@pytest.fixture(autouse=True)
def no_core_files():
    limits = resource.getrlimit(resource.RLIMIT_CORE)
    resource.setrlimit(resource.RLIMIT_CORE, (0, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_CORE, limits)


@pytest.mark.parametrize(
    ("signal", "said", "cure"),
    [
        ("SIGSEGV", "crashed (SIGSEGV)", "EVOFORMER_CUDA_HOME"),
        ("SIGABRT", "crashed (SIGABRT)", "EVOFORMER_CUDA_HOME"),
        ("SIGKILL", "was killed", "MAX_JOBS"),
        ("SIGXCPU", "was stopped by signal", "limits"),
    ],
)
def test_the_message_names_the_unit_the_compiler_and_the_cure(
    tree, monkeypatch, signal, said, cure
):
    program = tree / "dying.py"
    program.write_text(
        "import runpy, signal, sys\n"
        f"if 'sm_80/staging' in sys.argv: signal.raise_signal(signal.{signal})\n"
        f"runpy.run_path({nvrtc.__file__!r}, run_name='__main__')\n"
    )
    monkeypatch.setattr(nvrtc, "__file__", str(program))
    with pytest.raises(BuildError) as failure:
        build(tree)
    (message,) = str(failure.value).splitlines()
    assert message.startswith(f"NVRTC {find_device_compiler().version}")
    assert "staging for sm_80 (csrc/ops/attention/staging/kernels.cu)" in message
    assert said in message
    assert cure in message
    assert ("MAX_JOBS" in message) == (signal == "SIGKILL")
    assert not (tree / "out").exists()


def test_a_crash_of_the_hosts_compiler_is_not_blamed_on_nvrtc(tree, monkeypatch):
    script = '[ "$1" = --version ] && echo "site-c++ 1.0" || kill -SEGV $$'
    monkeypatch.setenv("CXX", f"sh -c '{script}' site-c++")
    with pytest.raises(BuildError, match=r"^site-c\+\+ 1.0 crashed .* the launcher\..* in CXX"):
        build(tree)

"""How each of nvcc's spellings is rewritten."""

import json
import subprocess
import sys

import pytest

from evoformer.extensions.standalone import nvcc

LIST = "-gencode=arch=compute_70,code=sm_70 -gencode=arch=compute_80,code=sm_80"
HOPPER = "-gencode=arch=compute_90a,code=sm_90a"
BLACKWELL = "-gencode=arch=compute_100a,code=sm_100a"


def rewritten(command, wanted="sm_70 sm_80"):
    return " ".join(nvcc.rewrite(command.split(), nvcc.targets_in(wanted)).arguments)


@pytest.mark.parametrize(
    "spelling",
    [
        "",
        "-gencode arch=compute_86,code=sm_86",
        "-gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_70,code=sm_70",
        '--generate-code arch=compute_52,code="sm_52,compute_52"',
        "--generate-code=arch=compute_86,code=[compute_86,sm_86]",
        "-arch sm_35",
        "-arch=native",
        "--gpu-architecture all-major",
        "-arch=compute_60 -code sm_60,sm_61",
        "--gpu-architecture=compute_60 --gpu-code=sm_60",
        f"-arch=sm_80 {HOPPER}",
        "-t0",
        "--threads 4 -t=2",
    ],
)
def test_every_spelling_gives_the_list(spelling):
    assert rewritten(f"-O3 {spelling} -c k.cu") == f"{LIST} -O3 -c k.cu"


def test_other_programs_options_are_left():
    command = "-Xcompiler -arch -Xlinker -t --ptxas-options -arch=sm_80 -o -code k.cu"
    assert rewritten(command) == f"{LIST} {command}"
    assert rewritten("--version") == "--version"


def test_files_of_options(tmp_path):
    (tmp_path / "a").write_text('-DA="1 2"\n-gencode arch=compute_86,code=sm_86\n')
    (tmp_path / "b").write_text("-Iinclude")
    expected = f"{LIST} -DA=1 2 --options-file={tmp_path}/b k.cu"
    assert rewritten(f"-optf {tmp_path}/a,{tmp_path}/b k.cu") == expected


@pytest.mark.parametrize(
    ("own", "wanted", "given"),
    [
        (HOPPER, "sm_70 sm_90a", HOPPER),
        (HOPPER, "sm_70", HOPPER),
        ("-arch sm_90a", "sm_70 sm_90a", "-arch=sm_90a"),
        (f"{HOPPER} {BLACKWELL}", "sm_80 sm_100", BLACKWELL),
        (f"-arch=sm_80 {BLACKWELL}", "sm_70 sm_80 sm_100", f"{LIST} {BLACKWELL}"),
    ],
)
def test_a_file_for_one_architecture_is_not_forced_on_others(own, wanted, given):
    assert rewritten(f"{own} k.cu", wanted) == f"{given} k.cu"


@pytest.mark.parametrize(
    ("command", "given"),
    [
        ("-ptx -arch=sm_86", "-arch=compute_70 -ptx"),
        ("-M", "-arch=compute_70 -M"),
        ("-cubin -arch=sm_80", "-arch=sm_80 -cubin"),
        ("-cubin -arch=sm_86", "-arch=sm_70 -cubin"),
    ],
)
def test_an_output_that_holds_one_target_gets_one(command, given):
    assert rewritten(command) == given


def test_link_time_optimisation():
    assert rewritten("-dlto -dc k.cu") == f"{LIST} {LIST.replace('sm_', 'lto_')} -dc k.cu"
    assert rewritten("-dlto -dlink k.o") == f"{LIST} -dlto -dlink k.o"


def test_no_more_than_max_jobs_run_at_once(tmp_path):
    real = tmp_path / "nvcc"
    real.write_text(
        f'#!/bin/sh\ncd {tmp_path} && mkdir busy && sleep .1 && rmdir busy && echo "$@"'
    )
    real.chmod(0o755)
    settings = {
        **{"nvcc": str(real), "prefix": "/mirror", "targets": "sm_70 sm_80", "appended": []},
        **{"jobs": 1, "calls": str(tmp_path / "calls")},
    }
    (tmp_path / "settings").write_text(json.dumps(settings))
    command = [sys.executable, "-I", nvcc.__file__, tmp_path / "settings", "-t8", "-I/mirror/cuda"]
    environment = {"PATH": "/usr/bin:/bin", "NVCC_PREPEND_FLAGS": "-arch=sm_52 -DA"}
    calls = [
        subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        for _ in range(4)
    ]
    assert [call.communicate()[0] for call in calls] == [f"{LIST} -DA -I/cuda\n"] * 4

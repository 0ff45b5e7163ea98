import json
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from evoformer.cli import main
from tests.runtime import made_up


@pytest.fixture(autouse=True)
def install(tmp_path, monkeypatch):
    monkeypatch.setenv("_EVOFORMER_NATIVE_DIR", str(tmp_path))
    monkeypatch.delenv("EVOFORMER_TARGET", raising=False)
    return made_up.install("7.0;8.0+PTX", tmp_path)


@pytest.fixture
def ask(capsys):
    def run(*arguments):
        status = main(["targets", "--json", *arguments])
        return status, json.loads(capsys.readouterr().out)

    return run


def loads(report):
    assert all(gpu["covered"] == bool(gpu["module"]) for gpu in report["gpus"])
    return [(gpu["capability"], gpu["module"]) for gpu in report["gpus"]]


def test_listed_gpus_come_in_ascending_order(ask):
    status, report = ask("12.0;8.6", "Tesla", "V100")
    assert status == 0
    assert loads(report) == [("7.0", "sm_70"), ("8.6", "sm_80"), ("12.0", "compute_80")]


def test_nodes_of_another_cpu_type_are_not_covered(ask):
    other = "aarch64" if platform.machine() == "x86_64" else "x86_64"
    here = f"NodeName=v Arch={platform.machine()} Gres=gpu:v100:4"
    status, report = ask(f"{here}\nNodeName=a Arch={other} Gres=gpu:a100:4")
    assert (status, loads(report)) == (1, [("7.0", "sm_70"), ("8.0", None)])
    assert f"wheel for {other}" in report["gpus"][1]["cure"]


def test_a_file_with_another_makers_gpu(ask, tmp_path):
    (tmp_path / "nodes").write_text("NODELIST GRES\nv gpu:v100:4\nr gpu:mi250x:8")
    status, report = ask(str(tmp_path / "nodes"))
    assert (status, loads(report)) == (0, [("7.0", "sm_70")])
    assert "mi250x on r is not NVIDIA's" in report["warnings"][0]


def test_an_uncovered_gpu_is_a_finding_with_a_cure(capsys):
    assert main(["targets", "P100,A100"]) == 1
    output = capsys.readouterr().out
    assert "NOT COVERED" in output
    assert "EVOFORMER_ARCHS='6.0;7.0;8.0+PTX'" in output


def test_with_no_list_gaps_are_shown_but_are_no_finding(ask):
    status, report = ask()
    assert status == 0
    assert [module["target"] for module in report["modules"]] == ["sm_70", "sm_80", "compute_80"]
    assert {("6.0", None), ("9.0", "compute_80")} <= set(loads(report))


def test_ptx_does_not_help_an_old_driver(ask):
    status, report = ask("8.0;9.0", "--driver", "12.4")
    assert (status, loads(report)) == (1, [("8.0", "sm_80"), ("9.0", None)])


def test_a_driver_that_loads_nothing_is_a_finding_even_with_no_list(ask):
    assert ask("--driver", "11.8")[0] == 1


@pytest.fixture
def release(tmp_path, monkeypatch):
    (tmp_path / "release").mkdir()
    monkeypatch.setenv(
        "_EVOFORMER_NATIVE_DIR", str(made_up.install("all", tmp_path / "release").directory)
    )


def test_a_gpu_newer_than_the_table_is_judged_by_the_load_rules(ask, release):
    status, report = ask("10.7;11.1;A100")
    assert status == 0
    assert loads(report) == [("8.0", "sm_80"), ("10.7", "sm_100"), ("11.1", "compute_80")]
    assert "may need a later driver" in report["gpus"][1]["caveat"]
    assert ask("10.7", "--driver", "12.8")[0] == 1


@pytest.mark.parametrize(
    ("gpu", "good", "bad", "said"),
    [
        ("V100", "13.0", "13.2", "The last driver for 7.0 GPUs is R580"),
        ("P100", "13.0", "13.1", "Keep their nodes on the R580 driver"),
        ("B300", "12.9", "12.8", "10.3 GPUs need a driver for CUDA 12.9"),
    ],
)
def test_a_driver_that_lacks_the_gpu_does_not_cover_it(ask, release, gpu, good, bad, said):
    assert ask(gpu, "--driver", good)[0] == 0
    status, report = ask(gpu, "T4", "--driver", bad)
    (lost,) = (entry for entry in report["gpus"] if not entry["covered"])
    assert status == 1
    assert said in lost["cure"]


def test_a_jetson_is_told_what_is_not_promised(ask, capsys):
    status, report = ask("7.2;8.6;8.7")
    xavier, desktop, orin = (gpu["caveat"] for gpu in report["gpus"])
    assert (status, desktop) == (0, None)
    assert "does not promise that sm_70 loads on 7.2" in xavier and "no other module" in xavier
    assert "compute_80 is tried next" in orin
    assert main(["targets", "Orin"]) == 0
    assert orin in capsys.readouterr().out


def test_a_forced_target_is_honoured(ask, monkeypatch):
    monkeypatch.setenv("EVOFORMER_TARGET", "compute_80")
    status, report = ask("7.0;8.0")
    assert (status, loads(report)) == (1, [("7.0", None), ("8.0", "compute_80")])


def test_a_removed_module_covers_nothing(ask, install):
    (install.directory / "sm_80/staging.bin").unlink()
    status, report = ask("7.0;8.0")
    assert (status, loads(report)) == (1, [("7.0", "sm_70"), ("8.0", None)])
    assert "is missing" in report["damage"]["sm_80"]
    assert ask()[0] == 1


def test_without_its_launcher_an_install_covers_nothing(ask, install):
    install.launcher.unlink()
    status, report = ask("7.0")
    assert (status, loads(report)) == (1, [("7.0", None)])


@pytest.mark.parametrize(("text", "said"), [("8.0;banana", "'banana'"), ("", "names no GPU")])
def test_a_bad_list_is_unusable_input(ask, text, said):
    status, report = ask(text)
    assert status == 2
    assert said in report["error"]


def test_a_missing_manifest_is_unusable_input(install, capsys):
    (install.directory / "manifest.json").unlink()
    assert main(["targets"]) == 2
    assert "no compiled kernels" in capsys.readouterr().err


@pytest.mark.parametrize("driver", ["550.54.15", "new", "12,4"])
def test_a_bad_driver_says_which_number_is_meant(driver, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["targets", "--driver", driver])
    assert "'CUDA Version'" in capsys.readouterr().err


def test_it_needs_nothing_but_the_standard_library():
    command = [sys.executable, "-S", "-m", "evoformer", "targets", "V100"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "machine code" in result.stdout


def test_a_gpu_with_no_type_is_a_finding_beside_the_known_ones(ask):
    status, report = ask("NODELIST GRES\nv1 gpu:v100:4\nh[1-4] gpu:4")
    assert (status, loads(report)) == (1, [("7.0", "sm_70")])
    assert "no type on h[1-4]" in report["unknown"][0]


@pytest.mark.parametrize(
    ("cuda", "library", "arguments", "said"),
    [
        ("'13.0'", b"\0sm_90\0\0sm_75 sm_80\0", ["V100"], "no code for 7.0 GPUs, only sm_75"),
        ("'13.0'", b"", ["V100"], "no code for 7.0"),
        ("'13.0'", b"\0sm_80\0", ["A100", "--driver", "12.4"], "needs a driver for CUDA 13.0"),
        ("None", b"", ["V100", "A100"], "without CUDA"),
        ("'12.8'", b"\0sm_70 sm_80\0", ["V100", "A100"], None),
        ("'13.0'", b"\0sm_80\0", [], None),
    ],
)
def test_the_torch_beside_it_is_read_but_not_imported(
    ask, tmp_path, monkeypatch, cuda, library, arguments, said
):
    (tmp_path / "torch/lib").mkdir(parents=True)
    (tmp_path / "torch/__init__.py").write_text("raise SystemExit('imported')")
    (tmp_path / "torch/version.py").write_text(f"__version__ = '2.9'\ncuda: Optional[str] = {cuda}")
    (tmp_path / "torch/lib/libtorch_python.so").write_bytes(library)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    status, report = ask(*arguments)
    assert status == 0
    assert [said in warning for warning in report["warnings"]] == ([True] if said else [])

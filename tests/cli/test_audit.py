import io
import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from evoformer.audit import demangle, terminal
from evoformer.cli import main
from tests.audit.made_up import entry, fatbin, library, wheel, write_tree

ROOT = Path(__file__).parents[2]
SOUND = library(fatbin("sm_70", entry("sm_80", compression="zstd"), "compute_80"))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return write_tree(tmp_path, {"op.whl": wheel({"op/_C.so": SOUND}), "op.so": SOUND})


def test_the_table_is_package_by_gpu(capsys):
    assert main(["audit", "op.whl", "op.so", "--require", "12.0,P100", "--require", "V100"]) == 1
    text = capsys.readouterr().out
    assert text.splitlines()[:3] == [
        "Package  6.0   7.0   12.0",
        "op.whl   none  code  PTX 12.4",
        "op.so    none  code  PTX 12.4",
    ]
    assert "rebuild it with 6.0" in text
    assert "will run" not in text


def test_a_long_listing_may_be_a_file_or_standard_input(folder):
    nodes = [f"NodeName=n{n} CPUTot=4 Gres=gpu:v100:4 Comment={'x' * 999}\n" for n in range(200)]
    listing = "".join(nodes) + "NodeName=r CPUTot=4 Gres=gpu:mi210:2\n"
    (folder / "nodes").write_text(listing)
    for name in "nodes", "-":
        command = [sys.executable, "-m", "evoformer", "audit", folder / "op.so", "--require"]
        command.append(name if name == "-" else folder / name)
        done = subprocess.run(command, cwd=ROOT, input=listing, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert "mi210 on r is not NVIDIA's" in done.stdout and "Has code for 7.0" in done.stdout


def test_files_are_shown_on_request(capsys):
    for options, is_shown in ([], False), (["--details"], True):
        assert main(["audit", "op.whl", *options]) == 0
        assert ("op/_C.so" in capsys.readouterr().out) == is_shown


def test_json_is_one_line_with_these_keys(capsys):
    assert main(["audit", "op.so", "--require", "8.6", "--json"]) == 0
    (line,) = capsys.readouterr().out.splitlines()
    gpus = [{"capability": "8.6", "covered": True, "code": "machine code", "ptx_driver": None}]
    packages = [{"path": "op.so", "gpus": gpus}]
    assert json.loads(line) == {"ok": True, "gpus": gpus, "packages": packages, "findings": []}


def test_one_unusable_path_covers_nothing_but_the_others_are_still_read(capsys):
    assert main(["audit", "absent.whl", "op.so", "--require", "8.0", "--json"]) == 2
    output = capsys.readouterr()
    report = json.loads(output.out)
    assert "absent.whl: it cannot be read (No such file" in output.err
    assert not report["ok"] and not report["gpus"][0]["covered"]
    assert report["packages"][0]["gpus"][0]["covered"]


@pytest.mark.parametrize("gpus", ["", "8.5", "nonsense"])
def test_a_bad_list_is_unusable_input(capsys, gpus):
    assert main(["audit", "op.so", "--require", "8.0", "--require", gpus]) == 2
    assert "GPU" in capsys.readouterr().err


def test_names_cannot_control_the_terminal(folder, capsys):
    evil = "\x1b[2J\x9b\u202e\r\n"
    data = library(fatbin(entry("sm_80", [f"k{evil}", f"_Z1fv{evil}"])))
    write_tree(folder, {f"{evil}.whl": wheel({f"{evil}.so": data})})
    for options in [], ["--details"], ["--json"]:
        assert main(["audit", f"{evil}.whl", f"absent{evil}", *options]) == 2
        text = "".join(capsys.readouterr())
        assert "[2J" in text
        assert text.replace("\n", "").isprintable()
        assert "\n.so" not in text


def test_a_name_that_expands_without_end_stays_mangled(monkeypatch):
    monkeypatch.setattr(demangle, "_SECONDS", 2)
    digits = "0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ"
    bomb = "_Z1f1aIiiE" + "".join(f"S_IS{digit}_S{digit}_E" for digit in digits)
    assert demangle.demangle([bomb, "plain"]) == {bomb: bomb, "plain": "plain"}


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_appears_only_in_a_long_scan(monkeypatch, is_terminal):
    shown = threading.Event()
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    stream.flush = lambda: "file 2: second\\x1b" in stream.getvalue() and shown.set()

    def scan(pause, wait):
        monkeypatch.setattr(terminal, "_QUIET_SECONDS", pause)
        monkeypatch.setattr(terminal, "_LOG_SECONDS", pause)
        with terminal.progress(stream) as on_file:
            on_file("first")
            on_file("second\x1b")
            return shown.wait(wait)

    assert not scan(pause=1000, wait=0)
    assert stream.getvalue() == ""
    assert scan(pause=0.01, wait=60)
    assert stream.getvalue()[-1] == ("\r" if is_terminal else "\n")


def test_it_imports_no_torch_and_writes_no_file(folder, request):
    program = """if True:
        import os, sys
        def refuse_writes(event, arguments):
            assert event != "open" or not arguments[2] & (os.O_WRONLY | os.O_RDWR), arguments
        sys.addaudithook(refuse_writes)
        from evoformer.cli import main
        sys.exit(main(["audit", sys.argv[1], "--require", "8.0"]) or "torch" in sys.modules)
    """
    command = [sys.executable, "-B", "-c", program, folder]
    assert subprocess.run(command, cwd=request.config.rootpath).returncode == 0

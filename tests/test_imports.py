"""Imports go one way, in Python and in C++, and the shared code names no op.

Each rule is run on the project, and then on a small sound tree with one fault put in.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import includes

ROOT = Path(__file__).parents[1]
CONTRACTS = "layers", "acyclic", "tools", "jax"
SHARED_FOLDERS = [
    *(f"csrc/{name}" for name in ("common", "include", "launcher", "device")),
    *(f"evoformer/{name}" for name in ("archs", "_binary", "runtime", "_program", "_torch")),
    *(f"evoformer/{name}" for name in ("build", "audit", "doctor", "jax")),
]
OF_PARTICULAR_OPS = [f"evoformer/_torch/{name}" for name in ("api.py", "functions", "plain")]
OF_PARTICULAR_OPS += [f"evoformer/jax/{name}.py" for name in ("__init__", "functions")]

PACKAGES = "cli survey doctor audit build compat _ops _torch jax _program runtime _binary archs"
SOUND = {
    **{f"evoformer/{name}/__init__.py": "" for name in PACKAGES.split()},
    **{
        f"evoformer/{name}.py": ""
        for name in ("__init__", "__main__", "errors", "_table", "_usage", "_process_tree")
    },
    "evoformer/cli/doctor.py": "def run(): import evoformer.doctor.checks",
    "evoformer/doctor/checks.py": "import torch",
    "evoformer/compat/hook.py": "import evoformer.compat.specs",
    "evoformer/compat/specs.py": "import evoformer.compat",
    "evoformer/_torch/streams.py": "import torch, evoformer._ops.registry",
    "evoformer/_ops/registry.py": "",
    "evoformer/_ops/one/__init__.py": "import evoformer._ops.registry",
    "evoformer/_ops/one/passes.py": "import evoformer._program",
    "evoformer/_ops/two/__init__.py": "",
    "evoformer/_ops/two/passes.py": "import evoformer._ops.one.passes",
    "evoformer/jax/primitive.py": "import jax",
    "torch.py": "",
    "pyproject.toml": (ROOT / "pyproject.toml").read_text(),
    "csrc/common/types.h": "#include <stdint.h>",
    "csrc/include/abi.h": '#include "common/types.h"',
    "csrc/launcher/unit.h": '#include "include/abi.h"',
    "csrc/device/mma.cuh": '#include "common/types.h"',
    "csrc/ops/one/params.h": '#include "common/types.h"',
    "csrc/ops/one/softmax.cuh": "",
    "csrc/ops/one/host/plan.cpp": '#include "launcher/unit.h"\n#include "ops/one/params.h"',
    "csrc/ops/one/new/kernels.cu": '#include "ops/one/old/tile.cuh"\n#include "ops/one/params.h"',
    "csrc/ops/one/new/tile.cuh": "",
    "csrc/ops/one/old/tile.cuh": '#include "device/mma.cuh"',
    "csrc/ops/two/kernels.cu": '#include "ops/one/softmax.cuh"',
    "csrc/ops/two/params.h": "",
}


@pytest.fixture
def tree(tmp_path):
    """Adds a line to a file of the sound tree, and returns the tree's root."""

    def add(name, line):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        with (tmp_path / name).open("a") as file:
            file.write(f"{line}\n")
        return tmp_path

    for name, text in SOUND.items():
        add(name, text)
    return add


def python(root, code, *arguments):
    command = [sys.executable, "-B", "-c", code, *arguments]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


def lint(root, *contracts):
    code = "from importlinter.cli import lint_imports_command; lint_imports_command()"
    options = [f"--contract={contract}" for contract in contracts]
    return python(root, code, "--no-cache", *options)


def module_cycles(root):
    """The contract compares siblings, so it misses a cycle through a package's __init__."""
    code = """import grimp, json
graph = grimp.build_graph("evoformer", cache_dir=None)
print(json.dumps({m: sorted(graph.find_modules_directly_imported_by(m)) for m in graph.modules}))"""
    graph = json.loads(python(root, code).stdout)
    return list(includes.cycle_in({module: set(used) for module, used in graph.items()}))


def importing_the_command_loads_torch(root):
    code = """import importlib, pkgutil, sys, evoformer.cli
for module in pkgutil.iter_modules(evoformer.cli.__path__, "evoformer.cli."):
    importlib.import_module(module.name)
print(int("torch" in sys.modules))"""
    done = python(root, code)
    assert not done.returncode, done.stderr
    return bool(int(done.stdout))


def mentions(root, names):
    return [
        f"{path.relative_to(root)}:{number}: {line.strip()}"
        for folder in SHARED_FOLDERS
        for path in sorted((root / folder).rglob("*"))
        if path.is_file() and path.suffix != ".pyc"
        if not any(path.is_relative_to(root / own) for own in OF_PARTICULAR_OPS)
        for number, line in enumerate([path.name, *path.read_text().splitlines()])
        if any(name.lower() in line.lower() for name in names)
    ]


@pytest.mark.parametrize("contract", CONTRACTS)
def test_the_package_keeps_its_contract(contract):
    done = lint(ROOT, contract)
    assert not done.returncode, done.stdout + done.stderr


def test_no_module_is_in_a_cycle():
    assert module_cycles(ROOT) == []


def test_the_command_starts_without_torch():
    assert not importing_the_command_loads_torch(ROOT)


def test_listing_the_ops_loads_no_torch():
    """The registry loads ops by name, which the contracts cannot follow."""
    code = "import sys; from evoformer._ops.registry import ops; print(len(ops()), *sys.modules)"
    done = python(ROOT, code)
    assert not done.returncode, done.stderr
    count, *loaded = done.stdout.split()
    assert int(count) > 0 and "torch" not in loaded


@pytest.mark.parametrize("rule", includes.RULES)
def test_csrc_keeps_its_rule(rule):
    assert list(rule(includes.read_graph(ROOT / "csrc"))) == []


def test_the_shared_code_names_no_op():
    from evoformer._ops.registry import ops

    assert all((ROOT / folder).is_dir() for folder in SHARED_FOLDERS)
    assert mentions(ROOT, [op.name for op in ops()]) == []


def test_the_sound_tree_breaks_no_rule(tree, tmp_path):
    done = lint(tmp_path)
    assert f"{len(CONTRACTS)} kept, 0 broken" in done.stdout, done.stdout + done.stderr
    assert not module_cycles(tmp_path) and not importing_the_command_loads_torch(tmp_path)
    graph = includes.read_graph(tmp_path / "csrc")
    assert [fault for rule in includes.RULES for fault in rule(graph)] == []
    assert mentions(tmp_path, ["one", "two"]) == []


@pytest.mark.parametrize(
    ("contract", "file", "line"),
    [
        ("layers", "runtime/late.py", "def f(): import evoformer.build"),
        ("layers", "audit/contents.py", "import evoformer.build"),
        ("layers", "unlisted.py", ""),
        ("acyclic", "compat/specs.py", "import evoformer.compat.hook"),
        ("acyclic", "_ops/one/passes.py", "import evoformer._ops.two"),
        ("tools", "survey/model.py", "def f(): import evoformer.doctor.checks"),
        ("tools", "_ops/one/passes.py", "from torch.nn import functional"),
        ("layers", "_ops/two/__init__.py", "import evoformer._torch.streams"),
        ("layers", "_program/view.py", "def f(): import evoformer._ops.registry"),
        ("tools", "_program/view.py", "import torch"),
        ("tools", "_program/view.py", "import jax"),
        ("jax", "jax/primitive.py", "import torch"),
    ],
)
def test_a_wrong_import_breaks_a_contract(tree, contract, file, line):
    done = lint(tree(f"evoformer/{file}", line), contract)
    assert done.returncode and "0 kept, 1 broken" in done.stdout, done.stdout + done.stderr


def test_a_cycle_through_a_package_is_found(tree):
    (cycle,) = module_cycles(tree("evoformer/compat/__init__.py", "import evoformer.compat.hook"))
    assert "evoformer.compat.hook -> evoformer.compat.specs" in cycle


def test_a_command_that_imports_torch_early_is_found(tree):
    assert importing_the_command_loads_torch(
        tree("evoformer/cli/doctor.py", "import evoformer.doctor.checks")
    )


@pytest.mark.parametrize(
    ("rule", "file", "name"),
    [
        (includes.paths_start_at_csrc, "ops/one/new/kernels.cu", "../params.h"),
        (includes.layers_go_one_way, "common/types.h", "include/abi.h"),
        (includes.layers_go_one_way, "include/abi.h", "launcher/unit.h"),
        (includes.layers_go_one_way, "launcher/unit.h", "ops/one/params.h"),
        (includes.layers_go_one_way, "device/mma.cuh", "ops/one/params.h"),
        (includes.layers_go_one_way, "ops/one/params.h", "include/abi.h"),
        (includes.layers_go_one_way, "unlisted/file.h", "common/types.h"),
        (includes.host_and_device_stay_apart, "ops/one/params.h", "ops/one/softmax.cuh"),
        (includes.host_and_device_stay_apart, "ops/one/params.h", "launcher/unit.h"),
        (includes.files_have_no_cycle, "common/types.h", "launcher/unit.h"),
        (includes.ops_and_their_folders_have_no_cycle, "ops/one/old/a.cuh", "ops/one/new/tile.cuh"),
        (includes.ops_and_their_folders_have_no_cycle, "ops/one/old/a.cuh", "ops/two/params.h"),
    ],
)
def test_a_wrong_include_breaks_a_rule(tree, rule, file, name):
    assert list(rule(includes.read_graph(tree(f"csrc/{file}", f'#include "{name}"') / "csrc")))


@pytest.mark.parametrize(
    ("file", "line"),
    [
        ("csrc/launcher/unit.h", "int evo_transition_forward();"),
        ("evoformer/doctor/checks.py", "class TransitionCheck: pass"),
        ("evoformer/build/transition.py", ""),
    ],
)
def test_an_ops_name_in_shared_code_is_found(tree, file, line):
    (found,) = mentions(tree(file, line), ["transition"])
    assert found.startswith(file)

"""What a program's imports and probes find, with and without the libraries."""

import pytest

from tests.compat.conftest import write

# Only the shape of each library. tests/clients has the real ones.
DEEPSPEED = {
    "deepspeed/__init__.py": "from . import ops\ndef initialize(): ...",
    "deepspeed/ops/__init__.py": "from . import op_builder",
    "deepspeed/ops/op_builder/__init__.py": "from .evoformer_attn import *",
    "deepspeed/ops/op_builder/evoformer_attn.py": """
        class OpBuilder:
            def load(self): return "compiled"
        class EvoformerAttnBuilder(OpBuilder):
            NAME = "evoformer_attn"
    """,
    "deepspeed/ops/deepspeed4science/__init__.py": "from .evoformer_attn import *",
    "deepspeed/ops/deepspeed4science/evoformer_attn.py": "def DS4Sci_EvoformerAttention(): ...",
}
CUEQUIVARIANCE = {
    "cuequivariance_torch/__init__.py": "from .primitives.triangle import *",
    "cuequivariance_torch/primitives/__init__.py": "",
    "cuequivariance_torch/primitives/triangle.py": """
        def triangle_attention(): ...
        def triangle_multiplicative_update(): ...
    """,
}
ITS_KERNELS = {
    "cuequivariance_ops_torch/__init__.py": "",
    "cuequivariance_ops_torch/triangle_attention.py": "CUEQ_TRIATTN_FALLBACK_THRESHOLD = 100",
}

OWNERS = """
from deepspeed.ops.deepspeed4science import DS4Sci_EvoformerAttention
from cuequivariance_torch import triangle_attention, triangle_multiplicative_update
from cuequivariance_torch.primitives import triangle
assert triangle.triangle_attention is triangle_attention
for op in (DS4Sci_EvoformerAttention, triangle_attention, triangle_multiplicative_update):
    print(op.__module__.partition(".")[0])
"""
PROBES = """
import importlib.util
assert importlib.util.find_spec("deepspeed") is None
for statement in ["import deepspeed", "import deepspeed.comm", "from deepspeed import utils"]:
    try:
        exec(statement)
    except ModuleNotFoundError:
        continue
    raise SystemExit(statement)
"""


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.py")}


@pytest.mark.parametrize(
    ("value", "owners"),
    [
        (None, "deepspeed cuequivariance_torch cuequivariance_torch"),
        ("deepspeed", "evoformer cuequivariance_torch cuequivariance_torch"),
        ("cuequivariance", "deepspeed evoformer evoformer"),
        ("deepspeed,cuequivariance", "evoformer evoformer evoformer"),
    ],
)
def test_only_the_named_ops_change_and_no_file_does(installed, value, owners):
    before = contents(write(installed.site_packages, DEEPSPEED | CUEQUIVARIANCE | ITS_KERNELS))
    result = installed.run(OWNERS, value)
    assert result.stdout.split() == owners.split()
    assert result.stderr == ""
    assert contents(installed.site_packages) == before


@pytest.mark.parametrize("present", [{}, CUEQUIVARIANCE], ids=["nothing", "its Python package"])
def test_without_its_kernels_multiplication_is_served(installed, present):
    write(installed.site_packages, present)
    assert installed.run(OWNERS).stdout.split() == ["evoformer"] * 3


@pytest.mark.parametrize("present", [{}, DEEPSPEED], ids=["absent", "installed"])
def test_the_builder_and_the_class(installed, present):
    write(installed.site_packages, present)
    code = """
        from deepspeed.ops.op_builder import EvoformerAttnBuilder
        from deepspeed.ops.deepspeed4science.evoformer_attn import EvoformerFusedAttention
        assert EvoformerAttnBuilder().is_compatible()
        assert EvoformerAttnBuilder().load(False).__name__ == "evoformer.compat.deepspeed_ops"
        from deepspeed.ops import __compatible_ops__
        assert __compatible_ops__[EvoformerAttnBuilder.NAME]
        print(EvoformerFusedAttention.__module__)
    """
    assert installed.run(code).stdout == "evoformer.compat.deepspeed_ops\n"


def test_a_changed_module_keeps_its_loader_and_survives_a_reload(installed):
    write(installed.site_packages, DEEPSPEED)
    code = """
        import importlib, deepspeed
        from deepspeed.ops.deepspeed4science import evoformer_attn as module
        importlib.reload(module)
        print(type(module.__loader__).__name__, module.DS4Sci_EvoformerAttention.__module__)
        print(deepspeed.initialize.__module__, deepspeed.ops.op_builder.OpBuilder().load())
    """
    expected = "SourceFileLoader evoformer._torch.api\ndeepspeed compiled\n"
    assert installed.run(code).stdout == expected


@pytest.mark.parametrize(
    "statement",
    [
        "from deepspeed.ops.deepspeed4science import evoformer_attn as module",
        "import deepspeed.ops.deepspeed4science as module",
        "import deepspeed.ops.deepspeed4science; module = deepspeed.ops.deepspeed4science",
        "import importlib; module = importlib.import_module('deepspeed.ops.deepspeed4science')",
    ],
)
def test_each_way_to_import_the_op_without_deepspeed(installed, statement):
    code = f"{statement}\nprint(module.DS4Sci_EvoformerAttention.__module__)\n"
    assert installed.run(PROBES + code * 2).stdout == "evoformer._torch.api\n" * 2


def test_a_probe_never_finds_an_absent_deepspeed(installed):
    assert installed.run(PROBES + OWNERS + PROBES).stderr == ""


@pytest.mark.parametrize(
    ("package", "value", "lines"),
    [
        ("transformers", "deepspeed", 0),
        ("pytorch_lightning", "deepspeed,layers", 0),
        ("openfold3", "deepspeed,layers", 0),
        ("openfold3", "deepspeed", 1),
        ("intellifold", "deepspeed,layers", 1),
    ],
)
def test_only_a_model_that_would_gain_is_told_to_install_deepspeed(
    installed, package, value, lines
):
    write(installed.site_packages, {f"{package}/__init__.py": "", f"{package}/utils.py": PROBES})
    said = installed.run(f"import {package}.utils", value).stderr
    assert said.count("`pip install deepspeed`") == len(said.splitlines()) == lines


def test_a_folder_of_settings_named_deepspeed_is_not_the_library(installed):
    write(installed.folder, {"deepspeed/zero2.json": "{}"})
    assert installed.run(OWNERS).stdout.split() == ["evoformer"] * 3


@pytest.mark.parametrize(
    ("present", "threshold"),
    [({}, 0), (CUEQUIVARIANCE, 0), (CUEQUIVARIANCE | ITS_KERNELS, 100)],
    ids=["nothing", "its Python package", "all of it"],
)
def test_a_probe_for_cuequivariance_can_go_on_as_openfold_does(installed, present, threshold):
    write(installed.site_packages, present)
    code = f"""
        from importlib.util import find_spec
        assert find_spec("cuequivariance_torch")
        assert bool(find_spec("cuequivariance_ops_torch")) == {bool(threshold)}
        from cuequivariance_ops_torch.triangle_attention import CUEQ_TRIATTN_FALLBACK_THRESHOLD
        print(CUEQ_TRIATTN_FALLBACK_THRESHOLD)
    """
    assert installed.run(code).stdout == f"{threshold}\n"


def test_a_version_check_on_the_stand_in(installed):
    code = """
        import importlib.metadata as metadata, cuequivariance_torch
        print(cuequivariance_torch.__version__, metadata.version("cuequivariance-torch"))
        assert not any("cueq" in found.name for found in metadata.distributions())
    """
    assert installed.run(code).stdout.split() == ["0.14.0+evoformer"] * 2


def test_a_stand_in_explains_what_it_lacks(installed):
    result = installed.run("import cuequivariance_torch as cue; cue.Linear", status=1)
    assert "has no 'Linear'. cuEquivariance is not installed" in result.stderr


@pytest.mark.parametrize(
    ("model", "value", "given", "expected"),
    [
        ("protenix", "deepspeed", {}, "True"),
        ("intellifold", "deepspeed", {}, "True"),
        ("protenix", "deepspeed", {"CUTLASS_PATH": "/no/such/folder"}, "False"),
        ("protenix", "cuequivariance", {}, "False"),
        ("boltz", "deepspeed", {}, "False"),
    ],
)
def test_cutlass_path_is_set_only_for_models_that_insist(installed, model, value, given, expected):
    write(installed.site_packages, {f"{model}.py": ""})
    code = f"import os, {model}; print(os.path.isdir(os.environ.get('CUTLASS_PATH', '')))"
    assert installed.run(code, value, **given).stdout.strip() == expected

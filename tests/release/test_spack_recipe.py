"""What can be said of the recipe with no Spack and no compiler. ci/slow/recipes replays it."""

from pathlib import Path
from unittest import mock

import pytest

from ci.release.matrix import ROOT, load_matrix, project_version
from ci.slow.spack_replay import CUDA_ARCH_VALUES, Recipe
from evoformer.archs.gpus import GPUS, Version
from evoformer.archs.parser import parse_gpus

REPOSITORY = ROOT / "recipes/spack/spack_repo/evoformer"


@pytest.fixture(scope="module")
def recipe():
    return Recipe(REPOSITORY / "packages/py_evoformer/package.py", Path("prefix"))


def subjects(recipe, directive):
    return [call.subject for call in recipe.calls(directive)]


def test_the_namespace_is_the_folders_name():
    assert f"namespace: {REPOSITORY.name}\n" in (REPOSITORY / "repo.yaml").read_text()


def test_it_builds_this_version_with_any_toolkit_that_the_builder_takes(recipe):
    assert subjects(recipe, "version") == [project_version()]
    assert recipe.package.url.endswith(f"/evoformer-{project_version()}.tar.gz")
    assert f"cuda@{load_matrix().oldest_nvrtc}:" in subjects(recipe, "depends_on")


def test_a_build_with_no_gpu_list_conflicts(recipe):
    assert {"~cuda", "cuda_arch=none"} <= set(subjects(recipe, "conflicts"))


def test_torch_comes_only_when_it_is_asked_for(recipe):
    (variant,) = (call for call in recipe.calls("variant") if call.subject == "torch")
    assert variant.options["default"] is False
    torches = [call for call in recipe.calls("depends_on") if call.subject.startswith("py-torch")]
    assert torches and all("+torch" in call.options["when"].split() for call in torches)


def test_loading_it_lets_unmodified_programs_be_routed(recipe):
    recipe.package.setup_run_environment(environment := mock.Mock())
    variable, folder = environment.prepend_path.call_args.args
    assert variable == "PYTHONPATH"
    assert (ROOT / folder.partition("site-packages/")[2] / "sitecustomize.py").is_file()


@pytest.mark.parametrize("arch", CUDA_ARCH_VALUES)
def test_each_cuda_arch_conflicts_or_reaches_both_torch_and_our_build(recipe, arch):
    gpu = Version(*divmod(int(arch.rstrip("af")), 10))
    assert (f"cuda_arch={arch}" in subjects(recipe, "conflicts")) == (gpu not in GPUS)
    if gpu in GPUS:
        assert f"py-torch cuda_arch={arch}" in subjects(recipe, "depends_on")
        variables = recipe.build_environment([arch, "80"], Path("/cuda"))
        assert set(parse_gpus(variables["EVOFORMER_ARCHS"])) == {gpu, Version(8, 0)}
        assert variables["EVOFORMER_CUDA_HOME"] == "/cuda"

"""Holds every file that repeats a fact of ci/matrix.toml to it."""

import json
import re
import tomllib

import pytest

from ci.release.__main__ import main
from ci.release.matrix import ROOT, load_matrix, project_version
from evoformer.archs.gpus import GPUS
from evoformer.archs.parser import RELEASE_SET, parse_gpus
from evoformer.build.toolchain import OLDEST_NVRTC
from evoformer.doctor.torch_builds import _PUBLISHED
from tests.release.easyconfig import read_easyconfig

MATRIX = load_matrix()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
EASYCONFIGS = sorted((ROOT / "recipes/easybuild").glob("*.eb"))


def read(name):
    return (ROOT / name).read_text()


def minor(version):
    return ".".join(version.split(".")[:2])


def test_the_default_build_is_the_matrix():
    assert MATRIX.archs == RELEASE_SET
    assert MATRIX.oldest_nvrtc == str(OLDEST_NVRTC)


def test_a_local_wheel_has_the_same_size_limit():
    assert f"release_size_limit={MATRIX.max_wheel_bytes}\n" in read("ci/wheel")


def test_pip_and_the_builder_image_take_one_compiler():
    pin = f"nvidia-cuda-nvrtc-cu12=={MATRIX.nvrtc}"
    assert pin in PROJECT["build-system"]["requires"]
    assert pin in read("containers/builder-requirements.txt").splitlines()


def test_cibuildwheel_builds_with_the_python_that_has_the_tools():
    python = PROJECT["tool"]["cibuildwheel"]["build"].removesuffix("-manylinux_*")
    for name in ("containers/builder.Containerfile", "ci/release/standin-image"):
        assert f"/opt/python/{python}-{python}" in read(name)


def test_the_base_images_have_the_promised_glibc():
    policy = f"manylinux_{MATRIX.glibc.replace('.', '_')}"
    assert f"/{policy}:" in read("containers/builder.Containerfile")
    for name, cpu in MATRIX.cpus.items():
        assert f"/{policy}_{name}@sha256:" in cpu.base_image


def test_the_oldest_tested_environment_is_the_oldest_allowed():
    version, oldest = next(iter(MATRIX.torches.items()))
    assert PROJECT["project"]["requires-python"] == f">={oldest.python}"
    assert PROJECT["project"]["dependencies"] == []
    assert PROJECT["project"]["optional-dependencies"]["torch"] == [f"torch>={minor(version)}"]
    for name in ("README.md", "docs/sites.md"):
        assert f"torch {minor(version)} or later" in read(name)


def test_no_minor_version_of_torch_is_left_out():
    *pinned, last = MATRIX.torches
    assert [minor(version) for version in pinned] == [f"2.{n + 1}" for n in range(len(pinned))]
    assert (last, MATRIX.torches[last].build) == ("newest", "PyPI")


def test_the_gate_has_both_ends_and_the_first_torch_that_traces():
    first, *_, last = MATRIX.torches
    tracing = re.search(r"`torch.export`.*\| From torch (2\.\d+)", read("docs/api.md"))[1]
    gate = {minor(version) for version, torch in MATRIX.torches.items() if torch.gate}
    assert gate >= {minor(first), tracing, last}


def test_each_torch_that_a_recipe_or_the_docs_install_is_tested():
    folders = ("ci", "ci/release", "ci/slow", "containers", "docs")
    paths = [path for folder in folders for path in (ROOT / folder).iterdir() if path.is_file()]
    texts = [path.read_bytes().decode(errors="replace") for path in [ROOT / "README.md", *paths]]
    named = set(re.findall(r"(?<![\w-])torch==(\d[\d.]*\d)", "\n".join(texts)))
    assert named
    assert named | {entry.pytorch for entry in MATRIX.easybuild} <= MATRIX.torches.keys()


def test_the_docs_give_the_gate():
    testing = read("docs/testing.md")
    gate = [f"{minor(name)} ({row.python})" for name, row in MATRIX.torches.items() if row.gate]
    assert f"| `ci/torches` | {', '.join(gate)} |" in testing
    code = re.sub(r"#.*", "", read(".ci/run"))
    scripts = set(re.findall(r"\bci/[a-z]+(?=(?: --gate)?\s*$)", code, re.M))
    table = testing.split("## The gate\n")[1].split("\n#")[0]
    listed = set(re.findall(r"^\| `(ci/[a-z]+)", table, re.M))
    assert scripts == listed


def test_each_toolchain_has_an_easyconfig_that_builds_the_sdist():
    built = [read_easyconfig(p.read_text()) for p in EASYCONFIGS if p.match("*-foss-*[0-9].eb")]
    found = set()
    for settings in built:
        versions = {name: version for name, version, *_ in settings["dependencies"]}
        found.add((settings["toolchain"]["version"], versions["PyTorch"], versions["CUDA"]))
    assert found == {(entry.foss, entry.pytorch, entry.cuda) for entry in MATRIX.easybuild}


@pytest.mark.parametrize("path", EASYCONFIGS, ids=lambda path: path.stem)
def test_an_easyconfig_checks_the_sites_gpus_and_never_asks_pypi(path):
    settings = read_easyconfig(path.read_text())
    assert settings["modextrapaths"]["PYTHONPATH"].endswith("/evoformer/_startup")
    assert settings["version"] == project_version()
    assert path.name.startswith(f"evoformer-{project_version()}")
    assert settings["source_urls"] == []
    assert 'evoformer targets "%(cuda_cc_semicolon_sep)s"' in settings["sanity_check_commands"]


@pytest.mark.parametrize("suffix", ["", "-whl"])
def test_the_central_easyconfigs_load_no_other_module(suffix):
    settings = read_easyconfig(read(f"recipes/easybuild/evoformer-{project_version()}{suffix}.eb"))
    assert settings["toolchain"] == "system" and "dependencies" not in settings
    assert list(settings["modextrapaths"]) == ["PYTHONPATH"]


def test_the_runtime_image_and_the_apptainer_definition_agree():
    image, definition = read("containers/runtime.Containerfile"), read("containers/evoformer.def")
    arguments = re.findall(r"^ARG (\w+=.*)", image, re.M)
    assert arguments == definition.split("%arguments")[1].split("%")[0].split()

    commands = re.sub(
        r"\$\{(\w+)\}", r"{{ \1 }}", image.split("target=/wheels")[1].split("\n\n")[0]
    )
    steps = [line.strip(" &\\") for line in commands.splitlines()[1:]]
    post = definition.split("%post\n")[1].split("\n\n")[0]
    assert [*steps, "rm -r /wheels"] == [line.strip() for line in post.splitlines()]
    assert f"evoformer=={project_version()}" in commands


def test_the_docs_give_the_matrix():
    sites, releasing = read("docs/sites.md"), read("docs/releasing.md")
    assert f"`{MATRIX.archs}`" in sites
    assert f"`{MATRIX.archs}`" in read("docs/building.md")
    assert f"glibc {MATRIX.glibc}" in sites
    assert f"NVRTC {MATRIX.nvrtc}" in releasing
    for entry in MATRIX.easybuild:
        assert f"| foss {entry.foss} | {entry.pytorch} | {entry.cuda} |" in sites
    assert set(re.findall(r"evoformer-(\d[\d.]*\d)", sites + releasing)) == {project_version()}


@pytest.mark.parametrize("build", _PUBLISHED, ids=lambda build: build.version)
def test_the_docs_and_the_doctor_agree_on_what_torch_covers(build):
    gpus = parse_gpus(MATRIX.archs)
    cells = ["yes" if any(t.loads_on(gpu) for t in build.targets) else "no" for gpu in gpus]
    heading = " | ".join(f"{gpu} {GPUS[gpu].examples.split(',')[0]}" for gpu in gpus)
    assert heading in read("docs/sites.md")
    assert f"| {build.version} | {build.cuda} | {' | '.join(cells)} |" in read("docs/sites.md")


def test_the_plan_has_a_job_for_each_target_and_cpu_type(capsys):
    assert main(["plan", "--tag", f"v{project_version()}"]) == 0
    outputs = dict(line.split("=", 1) for line in capsys.readouterr().out.splitlines())
    modules, wheels = json.loads(outputs["modules"]), json.loads(outputs["wheels"])
    assert [job["target"] for job in modules] == MATRIX.targets
    assert len({job["job"] for job in modules}) == len(MATRIX.targets)
    assert [job["cpu"] for job in wheels] == list(MATRIX.cpus)


@pytest.mark.parametrize(
    ("arguments", "engine", "message"),
    [
        (["plan", "--tag", "v99"], "podman", "The tag is v99, but __version__ makes it"),
        (["--archs", "8.5"], "podman", "'8.5' is no GPU"),
        (["--archs", ""], "podman", "names no GPU"),
        (["--url", "example/folder"], "podman", "is not a URL"),
        (["module", "7.0"], "lxc", "Set it to podman or docker"),
        (["module", "7.0"], "docker", "needs docker on PATH"),
        (["module", "8.6"], "podman", "8.6 is not one of the jobs"),
    ],
)
def test_bad_input_is_refused_before_any_work(arguments, engine, message, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CONTAINER_ENGINE", engine)
    assert main(arguments) == 1
    assert message in capsys.readouterr().err

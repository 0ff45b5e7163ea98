"""The hook with the real audit, on a stand-in for EasyBuild. ci/slow/recipes runs the real one."""

import os
import runpy
import shlex
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from ci.release.matrix import ROOT
from tests.audit.made_up import fatbin, library, write_tree


class EasyBuildError(Exception):
    def __init__(self, message, *arguments):
        super().__init__(message % arguments)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """An install whose library has code for 8.0 alone."""
    said, options = [], {"cuda_compute_capabilities": ["8.0"]}

    def say(message, *arguments, **_):
        said.append(message % arguments)

    modules = {
        "build_log": {"EasyBuildError": EasyBuildError, "print_msg": say, "print_warning": say},
        "config": {"build_option": options.get},
        "environment": {"ORIG_OS_ENVIRON": os.environ | {"PYTHONPATH": str(ROOT)}},
    }
    for name, contents in modules.items():
        monkeypatch.setitem(sys.modules, f"easybuild.tools.{name}", SimpleNamespace(**contents))
    monkeypatch.setenv("EVOFORMER_AUDIT_COMMAND", f"{shlex.quote(sys.executable)} -m evoformer")
    monkeypatch.setenv("PYTHONHOME", "/a/module/of/the/build")
    folder = write_tree(tmp_path / "Op/1.0", {"lib/op.so": library(fatbin("sm_80"))})
    block = SimpleNamespace(
        installdir=str(folder),
        orig_workdir=tmp_path,
        full_mod_name="Op/1.0",
        cfg={"cuda_compute_capabilities": []},
        dry_run=False,
        dry_run_msg=say,
        silent=False,
        log=mock.Mock(),
    )
    hooks = SimpleNamespace(**runpy.run_path(ROOT / "recipes/easybuild/evoformer_audit.py"))
    return SimpleNamespace(hooks=hooks, block=block, folder=folder, options=options, said=said)


def test_the_option_wins_over_the_easyconfig_and_a_pass_is_not_repeated(site):
    site.block.cfg["cuda_compute_capabilities"] = ["7.0"]
    site.hooks.post_sanitycheck_hook(site.block)
    site.hooks.pre_module_hook(site.block)
    assert site.said == ["evoformer audit: passed for 8.0"]


@pytest.mark.parametrize(
    ("gpus", "said"), [(["7.0", "9.0a"], "no code for 7.0, 9.0"), ([], "no GPUs were named")]
)
def test_without_the_option_the_easyconfigs_list_counts(site, gpus, said):
    site.options.clear()
    site.block.cfg["cuda_compute_capabilities"] = gpus
    with pytest.raises(EasyBuildError, match=said):
        site.hooks.pre_module_hook(site.block)


@pytest.mark.parametrize("gpus", [["8.0"], None])
def test_a_cpu_package_passes(site, gpus):
    site.options["cuda_compute_capabilities"] = gpus
    (site.folder / "lib/op.so").write_bytes(library())
    site.hooks.audit_install(site.block)
    assert site.said == ["evoformer audit: found no kernels"]


def test_the_driver_counts(site):
    with pytest.raises(EasyBuildError, match=r"driver for CUDA 11\.8"):
        site.hooks.audit_install(site.block, driver="11.8")


def test_a_waiver_is_shown_and_those_for_other_packages_are_not(site, tmp_path, monkeypatch):
    waivers = [
        f'[[waiver]]\npackage = "{name}"\nreason = "100% {name}"\n' for name in ("Op", "Other")
    ]
    (tmp_path / "site.toml").write_text('severity.unused-waiver = "error"\n' + "".join(waivers))
    monkeypatch.setenv("EVOFORMER_AUDIT_POLICY", "site.toml")
    site.options["cuda_compute_capabilities"] = ["7.0"]
    site.hooks.audit_install(site.block)
    waived, _ = site.said
    assert waived.endswith("Reason: 100% Op")


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"command": "/absent"}, "could not run"),
        ({"command": "true"}, "no verdict"),
        ({"command": "sh -c 'echo {}'"}, "no verdict"),
        ({"command": "sh -c 'kill -9 $$'"}, "status -9"),
        ({"policy": "absent.toml"}, "absent.toml: it cannot be read"),
    ],
)
def test_no_verdict_is_never_a_pass(site, settings, said):
    with pytest.raises(EasyBuildError, match=said):
        site.hooks.audit_install(site.block, **settings)


def test_a_dry_run_or_a_module_with_no_files_says_that_nothing_was_read(site):
    site.block.installdir += "-absent"
    site.hooks.audit_install(site.block)
    site.block.dry_run = True
    site.hooks.audit_install(site.block)
    assert "was not read" in site.said[0] and "would audit" in site.said[1]

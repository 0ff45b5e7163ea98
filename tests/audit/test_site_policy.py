import re
import sys
from pathlib import Path

import pytest

from evoformer.audit import site_policy
from evoformer.audit.policy import RULES, Waiver
from evoformer.cli import main
from evoformer.errors import EvoformerError
from tests.audit.made_up import entry, fatbin, library, wheel, write_tree
from tests.audit.outcome import Outcome

DOCS = Path(__file__).parents[2] / "docs"
NAME = "xformers-0.0.30-cp311-linux_x86_64.whl"
WAIVER = '[[waiver]]\npackage = "xformers"\nreason = "Hopper only"\n'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    members = {
        "_C.so": library(fatbin("sm_70", "sm_80", "sm_90")),
        "fa3.so": library(fatbin("sm_90a")),
    }
    write_tree(tmp_path, {NAME: wheel(members)})


def under(policy, *options, gpus="V100,A100,H100"):
    Path("site.toml").write_text(policy)
    return Outcome(NAME, "--policy=site.toml", "--require", gpus, *options)


def test_a_waived_finding_stays_in_sight_with_its_reason(capsys):
    outcome = under(WAIVER + 'rule = "partial"\ngpus = ["V100", 8.0]', "--strict")
    assert (outcome.status, outcome.finding("partial")["waived"]) == (0, "Hopper only")
    assert main(["audit", NAME, "--policy=site.toml", "--require=V100", "--strict"]) == 0
    text = capsys.readouterr().out
    assert "waived [partial]" in text and "Reason: Hopper only" in text
    assert "1 waived finding. Gaps: fa3.so has nothing for 7.0 (waived)." in text


def test_a_waiver_for_one_gpu_leaves_the_finding_for_the_others():
    outcome = under(WAIVER + 'gpus = "V100"', "--strict")
    error, waived = outcome.findings
    assert (outcome.status, error["gpus"], waived["gpus"]) == (1, ["8.0"], ["7.0"])
    assert "7.0" not in error["message"].partition("--archs")[0]  # a rebuild still serves it
    both = under(f'{WAIVER}gpus = "V100"\n{WAIVER}gpus = "A100"', "--strict")
    assert (both.status, both.rules("warning")) == (0, [])


def test_a_waiver_passes_a_gpu_but_does_not_cover_it():
    outcome = under(WAIVER + 'rule = "no-code"', gpus="P100")
    assert (outcome.status, outcome.covered) == (0, [])


@pytest.mark.parametrize(
    "policy", [WAIVER + 'gpus = "H100"', WAIVER + 'rule = "no-code"', WAIVER.replace("xf", "f")]
)
def test_a_waiver_that_matches_nothing_is_reported(policy):
    outcome = under(policy, "--strict")
    assert (outcome.rules("error"), outcome.rules("warning")) == (["partial"], ["unused-waiver"])
    assert outcome.finding("unused-waiver")["message"].startswith("waiver 1 (")


def test_an_unused_waiver_fails_only_if_the_site_says_so():
    assert under(WAIVER, "--strict", gpus="H100").status == 0
    assert under(f'severity.unused-waiver = "error"\n{WAIVER}', gpus="H100").status == 1


@pytest.mark.parametrize("options", [[], ["--strict"]])
@pytest.mark.parametrize(("severity", "status"), [("error", 1), ("warning", 0), ("note", 0)])
def test_a_sites_severity_holds_with_or_without_strict(severity, status, options):
    outcome = under(f'[severity]\npartial = "{severity}"', *options)
    assert (outcome.status, outcome.rules(severity)) == (status, ["partial"])


@pytest.mark.parametrize(
    ("rule", "rodata", "gpus", "left"),
    [("empty-slice", b"k\0", "V100", []), ("unregistered", b"", "A100,H100", ["no-code"])],
)
def test_a_waiver_hides_its_own_fault_and_no_other(rule, rodata, gpus, left):
    data = library(fatbin("sm_80", entry("sm_70", [])), rodata=rodata)
    Path(NAME).write_bytes(wheel({"op.so": data}))
    outcome = under(f'{WAIVER}rule = "{rule}"', gpus=gpus)
    assert outcome.finding(rule)["waived"]
    assert outcome.rules("error") == left
    assert left or outcome.rules("warning") == []


def test_no_waiver_hides_a_path_that_cannot_be_read():
    Path("site.toml").write_text(WAIVER.replace("xformers", "*"))
    outcome = Outcome("absent.whl", "--policy=site.toml")
    assert (outcome.status, outcome.rules("error")) == (2, ["unusable"])


@pytest.mark.parametrize(
    ("pattern", "package", "matches"),
    [
        ("torch", "/env/site-packages/torch-2.7.1", True),
        ("torch", "/env/site-packages/torch_scatter-2.1", False),
        ("torch", "/env/site-packages/pytorch-2.1", False),
        ("torch", "/apps/torch/lib/site-packages/xformers-0.0.30", False),
        ("torch", "/apps/torch/2.7/lib/site-packages/xformers-0.0.30", False),
        ("Flash-Attn", "/w/flash_attn-2.8-cp311.whl", True),
        ("xformers-0.0.30", f"/w/{NAME}", True),
        ("xformers-0.0.3", f"/w/{NAME}", False),
        ("xformers-0.0.*", f"/w/{NAME}", True),
        ("GROMACS", "/apps/software/GROMACS/2024.4-foss-2024a", True),
        ("GROMACS/2024.4", "/apps/software/GROMACS/2024.4-foss-2024a", True),
        ("GROMACS/2023*", "/apps/software/GROMACS/2024.4-foss-2024a", False),
        ("gromacs", "/spack/linux-zen4/gromacs-2024.4-abcdefg", True),
        ("nvidia-*", "/apps/nvidia-env/site-packages/op-1.0", False),
        ("old.sif/**", "/images/old.sif/opt/site-packages/torch-2.1", True),
        ("old.sif/**", "/images/old.sif", True),
        ("old.sif", "/images/old.sif/opt/site-packages/torch-2.1", False),
        ("/images/a.tar[x:1]", "/images/a.tar[x:1]", True),
        ("*", "op.so", True),
    ],
)
def test_a_pattern_matches_the_end_of_a_packages_path(pattern, package, matches):
    policy = site_policy.SitePolicy(waivers=(Waiver("waiver 1", pattern, (), (), "why"),))
    assert bool(policy.waivers_for(package)) == matches


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (WAIVER.replace("waiver", "waivers"), "no key 'waivers'. Did you mean 'waiver'?"),
        (WAIVER + WAIVER + 'gpu = "V100"', "waiver 2: there is no key 'gpu'. Did you mean 'gpus'?"),
        (WAIVER + 'rule = "no_code"', "no rule 'no_code'. Did you mean 'no-code'?"),
        (WAIVER + 'rule = "unusable"', "cannot be waived"),
        (WAIVER + 'gpus = "V1000"', "v1000"),
        (WAIVER + 'gpus = ""', "names no GPU"),
        (WAIVER + "gpus = []", "empty list"),
        (WAIVER + "gpus = true", "must be a text"),
        (WAIVER.replace("Hopper only", " "), "has no reason"),
        (WAIVER.replace('"xformers"', '["a", "b"]'), "package must be one text"),
        ('[[waiver]]\nreason = "why"', "has no package"),
        (WAIVER.replace("[[waiver]]", "[waiver]"), "double brackets"),
        ('waiver = ["xformers"]', "must be a table"),
        ('[severity]\npartial = "fatal"', "Choose from error, note, warning"),
        ('[severity]\nparital = "note"', "Did you mean 'partial'?"),
        ('[severity]\nunusable = "note"', "cannot be changed"),
        ("format = 2", "reads format 1"),
        (WAIVER + "rule = partial", "line 4"),
        (WAIVER + "rule = \u201cpartial\u201d", r"The line is 'rule = \u201cpartial\u201d'"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * (1 << 20) + "\n", "limit of 1 MiB", id="large"),
    ],
)
def test_a_mistake_is_refused_by_name(capsys, text, said):
    Path("site.toml").write_text(text)
    assert main(["audit", NAME, "--policy=site.toml"]) == 2
    error = capsys.readouterr().err
    assert error.startswith("evoformer audit: the policy site.toml: ")
    assert said.lower() in error.lower()


@pytest.mark.parametrize("path", ["absent.toml", ".", ""])
def test_a_policy_that_cannot_be_read_is_not_an_empty_one(capsys, path):
    assert main(["audit", NAME, "--policy", path]) == 2
    assert "cannot be read" in capsys.readouterr().err


def test_a_file_saved_on_windows_reads_the_same_or_says_why_not():
    def load(data):
        Path("site.toml").write_bytes(data)
        return site_policy.load("site.toml")

    assert load(WAIVER.replace("\n", " \r\n").encode("utf-8-sig")) == load(WAIVER.encode())
    with pytest.raises(EvoformerError, match="Save it as UTF-8"):
        load(WAIVER.encode("utf-16"))


def test_python_3_10_names_the_library_that_it_needs(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(EvoformerError, match="pip install tomli"):
        patch.setitem(sys.modules, "tomli", None)
        patch.setattr(sys, "version_info", (3, 10, 0))
        site_policy.load("site.toml")


def test_the_docs_example_loads_and_their_table_has_every_rule():
    (example,) = re.findall(r"```toml\n(.*?)```", (DOCS / "policy.md").read_text(), re.S)
    Path("site.toml").write_text(example)
    assert len(site_policy.load("site.toml").waivers) == example.count("[[waiver]]")
    table = re.findall(
        r"^\| `([a-z-]+)` \| (?:error|warning|note)", (DOCS / "audit.md").read_text(), re.M
    )
    assert sorted(table) == sorted(RULES)

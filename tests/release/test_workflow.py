"""The release workflow's conditions, evaluated for every way in which its jobs can end."""

import itertools
import re

import pytest

from ci.release.matrix import ROOT

_, *_PARTS = re.split(
    r"^  ([\w-]+):\n",
    (ROOT / ".github/workflows/release.yml").read_text().partition("\njobs:\n")[2],
    flags=re.M,
)
JOBS = dict(zip(_PARTS[::2], _PARTS[1::2], strict=True))
RESULTS = ("success", "failure", "cancelled", "skipped")  # a job that timed out is "cancelled"


def condition(text, indent=4):
    """The expression after `if:` in a job or a step."""
    found = re.search(rf"^ {{{indent}}}if:(.*(?:\n {{{indent + 1},}}.*)*)", text, re.M)
    return " ".join(re.sub(r">-|\$\{\{|\}\}", "", found[1]).split())


def holds(expression, context, cancelled=False):
    def value(name):
        return repr(context[name[0]])

    python = re.sub(r"\b(?:github|needs|steps|vars)\.[\w.-]+", value, expression)
    python = re.sub("!(?!=)", " not ", python).replace("&&", " and ").replace("||", " or ")
    functions = {"cancelled": lambda: cancelled, "failure": lambda: "failure" in context.values()}
    return eval(python.strip(), functions)


@pytest.mark.parametrize("runner", ["", "site-gpu"])
def test_only_a_tag_whose_jobs_all_succeeded_is_published(runner):
    assert "needs: [test, assemble, gpu]" in JOBS["github-release"]
    published = set()
    for case in itertools.product(("tag", "branch"), (False, True), RESULTS, RESULTS, RESULTS):
        ref_type, cancelled, test, assemble, gpu = case
        context = {
            "github.ref_type": ref_type,
            "vars.GPU_RUNNER": runner,
            "needs.test.result": test,
            "needs.assemble.result": assemble,
            "needs.gpu.result": gpu,
        }
        if holds(condition(JOBS["github-release"]), context, cancelled):
            published.add(case)
    allowed = ["success"] if runner else ["success", "skipped"]
    assert published == {("tag", False, "success", "success", gpu) for gpu in allowed}


@pytest.mark.parametrize("result", RESULTS)
def test_pypi_follows_only_a_github_release(result):
    uploads = holds(condition(JOBS["pypi"]), {"needs.github-release.result": result})
    assert uploads == (result == "success")


def step_that_uses(action, job):
    (step,) = (step for step in JOBS[job].split("\n      - ") if f"uses: {action}@" in step)
    return step


@pytest.mark.parametrize("job", ["test", "module"])
def test_only_main_saves_the_unit_cache(job):
    assert "_EVOFORMER_UNIT_CACHE: ${{ github.workspace }}/build/units\n" in JOBS[job]
    restore, save = (step_that_uses(f"actions/cache/{verb}", job) for verb in ("restore", "save"))
    assert "path: build/units\n" in restore
    assert "path: build/units\n" in save
    saving = [
        ref
        for ref in ("refs/heads/main", "refs/heads/other", "refs/pull/1/merge", "refs/tags/v1")
        if holds(condition(save, 8), {"github.ref": ref, "steps.units.outputs.cache-hit": ""})
    ]
    assert saving == ["refs/heads/main"]


def test_nothing_that_is_published_comes_from_a_cache():
    assert {job for job, text in JOBS.items() if "actions/cache" in text} == {"test", "module"}
    restores = condition(step_that_uses("actions/cache/restore", "module"), 8)
    assert holds(restores, {"github.ref_type": "branch"})
    assert not holds(restores, {"github.ref_type": "tag"})


def test_only_one_job_asks_for_the_sites_runner_and_the_docs_say_how_to_guard_it():
    """A pull request can edit the condition, so only a setting on GitHub can hold it back."""
    assert [job for job, text in JOBS.items() if "runs-on: ${{ vars." in text] == ["gpu"]
    context = {"vars.GPU_RUNNER": "site-gpu", "github.event_name": "pull_request"}
    assert not holds(condition(JOBS["gpu"]), context)
    docs = " ".join((ROOT / "docs/releasing.md").read_text().split())
    assert "**Selected workflows**" in docs
    assert "/.github/workflows/release.yml@refs/heads/main" in docs

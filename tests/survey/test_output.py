"""The screen and the page."""

import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import pytest

from evoformer.survey import text
from tests.survey.made_up import OLD_DRIVER, SINFO, large_cluster, report, reports, wheel

NODE = shutil.which("node")
ODD = "<img src=x onerror=alert(1)>\"'&amp;\x1b[2J\u202e"
ESCAPED = "<img src=x onerror=alert(1)>\"'&amp;\\x1b[2J\\u202e"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_a_small_cluster(screen, write):
    output = screen(*write(s=SINFO, d=reports(a02="11.8")))
    assert output == (
        "6 GPU nodes in 3 partitions: 5 passed, 1 failed. "
        "No NVIDIA GPU is listed for 9 other nodes.\n\n"
        "Partition  GPUs               Driver  torch   Health    Nodes\n"
        "ampere     2 x a100_80 (8.0)  11.8    2.10.0  1 failed  a02\n"
        "ampere     2 x a100_80 (8.0)  12.9    2.10.0  1 passed  a01\n"
        "hopper     2 x h100 (9.0)     12.9    2.10.0  1 passed  h01\n"
        "volta      2 x v100 (7.0)     12.9    2.10.0  3 passed  v[01-03]\n\n"
        "Fix: Update the NVIDIA driver to one for CUDA 12.0.\n"
        "  a02: evoformer has no module for it.\n\n"
        "Note: These have an older driver than others of their kind: a02.\n\n"
        "FAILED: 1 problem.\n"
    )


def test_a_large_cluster_fits_one_screen_and_details_show_all(screen, write):
    nodes, lines = large_cluster(600)
    screen(*write(s=large_cluster(500)[0]), "--save", "week")
    wheels = write(**{f"p{n}.whl": wheel(f"sm_{80 + n % 2 * 10}") for n in range(30)})
    arguments = *write(s=nodes, d=lines), "--since", "week", "--software", *wheels
    output = screen(*arguments)
    assert len(output.splitlines()) <= text.LINES
    assert max(map(len, output.splitlines())) <= text.COLUMNS
    assert "more kinds; -v shows all" in output and "Update the NVIDIA driver" in output
    assert "1 failed" in output.splitlines()[4]
    whole = screen(*arguments, "-v")
    assert "..." not in whole and all(name in whole for name in wheels)


def test_names_stay_text(screen, write):
    torch = {"version": ODD, "cuda": "12.8", "targets": []}
    lines = report(ODD, "7.0", problem=f"{ODD}. Check {ODD}", torch=torch) + "stray\n"
    listing = f"NODELIST|PARTITION|GRES|STATE|REASON\nn|{ODD}|gpu:v100:1|down|{ODD}"
    files = write(s=listing, **{ODD: lines})
    software = "--software", *write(**{f"{ODD}.whl": wheel("sm_80")})
    screen(*write(e=report("n", "7.0", problem=OLD_DRIVER)), "--save", "week")
    for options in [], ["-v"]:
        output = screen(*files, *software, "--html", "page", "--since", "week", *options)
        assert output.replace("\n", "").isprintable()
    assert output.count("\\x1b[2J") >= 8
    page = Page("page")
    assert not any(tag == "img" or "onerror" in keys for tag, keys in page.tags)
    assert sum(ESCAPED in part for part in page.texts) >= 8
    assert ("th", {"data-name": ESCAPED}) in page.tags


def test_the_page_holds_the_grid_and_loads_nothing(screen, write):
    wheels = write(**{"x.whl": wheel("sm_80", "compute_80")})
    screen(*write(s=SINFO), "--software", *wheels, "--html", "page")
    tags = Page("page").tags
    cells = [keys["class"] for tag, keys in tags if tag == "td" and keys]
    assert cells[:3] == ["ok", "warning", "fails"]
    assert not any(keys.keys() & {"src", "href"} for _, keys in tags)


def test_a_waivers_reason_is_shown_and_saved(screen, write):
    policy = write(policy='[[waiver]]\npackage = "x*"\nreason = "Not <used> there"')
    software = "--software", *write(**{"x.whl": wheel("sm_80", "sm_90")}), "--policy", *policy
    screen(*write(s=SINFO), *software, "--save", "saved")
    assert "x.whl is waived on volta: Not <used> there" in screen("saved", "--html", "page")
    assert "<b>Waived:</b> Not &lt;used&gt; there</p></details></td>" in Path("page").read_text()


# Enough of a browser for the page's script: the grid, and a filter that holds one query.
BROWSER = """
const [query, ...names] = process.argv.slice(1);
const rows = ["", ...names].map(name => ({cells: [{dataset: {name}}]}));
const elements = {grid: {rows}, package: {value: query}, filter: {addEventListener() {}}};
const document = {getElementById: id => elements[id] ?? {value: ""}};
{ %s }
console.log(...rows.slice(1).filter(row => !row.hidden).map(row => row.cells[0].dataset.name));
"""


@pytest.mark.skipif(not NODE, reason="needs Node.js, to run the page's script")
@pytest.mark.parametrize("query", ["faiss-gpu", "Faiss_GPU", "faiss.gpu-1.9"])
def test_the_filter_compares_names_as_pip_does(screen, write, query):
    names = write(**{name: wheel("sm_80") for name in ("faiss_gpu-1.9.whl", "faiss_cpu-1.9.whl")})
    screen(*write(s=SINFO), "--software", *names, "--html", "page")
    (script,) = re.findall("<script>(.*)</script>", Path("page").read_text(), re.DOTALL)
    shown = subprocess.check_output([NODE, "-e", BROWSER % script, query, *names], text=True)
    assert shown.split() == names[:1]

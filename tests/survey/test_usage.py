"""The lines that jobs add to EVOFORMER_LOG. tests/compat has the jobs that write them."""

import json
from pathlib import Path

from tests.survey.made_up import SINFO


def line(job="7", calls=None, **changes):
    record = {"log_format": 1, "job": job, "partition": "volta", "node": "v01", "model": "boltz"}
    record |= {"gpu": "Tesla V100", "module": "sm_70", "calls": calls or {}}
    return json.dumps(record | changes) + "\n"


LOG = (
    line(calls={"transition": 1000, "attention": 5}) * 2
    + line("8", {"transition": 1})
    + line("9", gpu=None, module=None)
)


def test_a_log_alone_is_summed(survey, screen, write):
    files = write(first=LOG, second=line(None, {"attention": 1}))
    report = survey(*files)
    busy, idle = report["usage"]
    assert (busy["jobs"], busy["processes"], busy["idle"]) == (2, 4, 0)
    assert busy["calls"] == {"transition": 2001, "attention": 11}
    assert (idle["gpu"], idle["idle"], report["ok"]) == (None, 1, True)
    output = screen(*files)
    assert "boltz  volta      Tesla V100  sm_70   2     4          0     2,012" in output
    assert "volta: boltz was imported by 1 process that made no call." in output
    assert "GPU node" not in output


def test_it_is_saved_with_the_nodes_and_shown_on_the_page(survey, write):
    odd = line(model="<img src=x>")
    first = survey(*write(nodes=SINFO, log=LOG + odd), "--save", "saved", "--html", "page")
    assert survey("saved")["usage"] == first["usage"] and first["kinds"]
    assert "<td>&lt;img src=x&gt;</td>" in Path("page").read_text()


def test_damaged_lines_are_counted_and_skipped(survey, write):
    report = survey(*write(log=line()[:40] + "\n" + LOG + line(calls={"transition": "many"})))
    assert sum(row["processes"] for row in report["usage"]) == 4
    assert "Skipped 2 stray lines in log." in report["notes"]


def test_a_later_format_is_refused(survey, write):
    assert "Update evoformer" in survey(*write(log=line(log_format=2)))["error"]

"""No node or partition is lost from a listing, and --partition and --exclude lose only theirs."""

import csv
import io
import json

import pytest

from tests.archs.listed import LISTINGS
from tests.survey.made_up import SINFO, report, reports, wheel

CLUSTERS = """\
CLUSTER: east
NODELIST|PARTITION|GRES
n1|gpu*|gpu:v100:4
n2|gpu*|gpu:v100:4

CLUSTER: west
NODELIST|PARTITION|GRES
n1|gpu*|gpu:h100:4
"""


def nodes(found, key=lambda kind: [gpu["capability"] for gpu in kind["gpus"]]):
    return {name: key(kind) for kind in found["kinds"] if kind["gpus"] for name in kind["nodes"]}


def partitions(found):
    return nodes(found, lambda kind: ",".join(kind["partitions"]))


@pytest.mark.parametrize("command", LISTINGS)
@pytest.mark.parametrize("pasted", ["{}", "```\n$ sinfo --json\n{}\n```\n"])
def test_each_schedulers_listing(survey, write, command, pasted):
    found = survey(*write(s=pasted.format(LISTINGS[command])))
    counts = nodes(found, lambda kind: [(g["capability"], g["count"]) for g in kind["gpus"]])
    assert (counts, found["notes"]) == ({"g01": [("7.0", 2)], "g02": [("8.0", 1)]}, [])


@pytest.mark.parametrize(
    "text", ['{"rack":7}', '{"host":"x', report("a", "8.0").strip()], ids=range(3)
)
@pytest.mark.parametrize(
    "listing",
    [
        "NodeName=a CPUTot=4 Gres=gpu:a100:4\nNodeName=v CPUTot=4 Gres=gpu:v100:4 Extra=TEXT\n",
        "NodeName=v CPUTot=4\n   Gres=gpu:v100:4\n   Comment=TEXT\n\nNodeName=a Gres=gpu:a100:4",
        "NODELIST|GRES|REASON\na|gpu:a100:4|none\nv|gpu:v100:4|TEXT",
        "NODELIST|REASON|GRES\na|none|gpu:a100:4\nv|TEXT|gpu:v100:4",
    ],
    ids=["one line", "several", "sinfo", "before the GRES"],
)
def test_json_in_a_nodes_own_text_is_only_text(survey, write, listing, text):
    found = survey(*write(s=listing.replace("TEXT", text)))
    assert (nodes(found), found["health_asked"]) == ({"a": ["8.0"], "v": ["7.0"]}, False)


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_listing_that_has_been_through_a_spreadsheet(survey, write, quoting):
    heading, *rows = (line.split("|") for line in SINFO.splitlines())
    saved = io.StringIO()
    csv.writer(saved, quoting=quoting).writerows([map(str.title, heading), *rows])
    assert survey(*write(s=saved.getvalue()))["kinds"] == survey(*write(s=SINFO))["kinds"]


def test_two_clusters_may_share_their_names(survey, write):
    found = survey(*write(s=CLUSTERS, d=report("host", "7.0", count=4, node="n2")))
    assert nodes(found) == {"east:n1": ["7.0"], "east:n2": ["7.0"], "west:n1": ["9.0"]}
    assert partitions(found)["west:n1"] == "west:gpu"
    assert nodes(found, lambda kind: kind["health"])["east:n2"] == "passed"
    assert "SLURM_CLUSTERS" in survey("s", "--check", "all")["error"]


def test_listings_that_disagree_about_a_gpu_are_refused(survey, write):
    files = write(east="NODELIST GRES\nn1 gpu:v100:4", west="NODELIST GRES\nn1 gpu:h100:4")
    assert "'n1' is listed with both" in survey(*files)["error"]


def test_every_line_of_slurm_conf_stands_alone(survey, write):
    conf = """\
NodeSet=old Feature=ib
NodeName=g[1-2] Gres=gpu:v100:4 \\
  Feature=ib
NodeName=a1 Gres=gpu:a100:4
DownNodes=g2 State=DOWN Reason="a fan"
PartitionName=volta Nodes=old
PartitionName=every Nodes=all
"""
    found = survey(*write(s=conf))
    assert partitions(found) == {"g1": "every,volta", "g2": "every,volta", "a1": "every"}
    assert nodes(found, lambda kind: kind["detail"]) == {"g1": "", "g2": "down (a fan)", "a1": ""}


def test_an_included_file_is_asked_for(survey, write):
    main = "NodeName=a Gres=gpu:a100:4\nInclude /etc/slurm/more.conf\nPartitionName=p Nodes=ALL"
    files = write(main=main, **{"more.conf": "NodeName=v Gres=gpu:v100:4"})
    assert "more.conf, which was not read" in survey("main")["problems"][0]["cause"]
    found = survey(*files)
    assert (partitions(found), found["problems"]) == ({"a": "p", "v": "p"}, [])


def test_another_makers_partition_is_noted_and_the_rest_is_judged(survey, write):
    files = write(s=SINFO + "r[1-2]|red|idle|gpu:mi210:2|(null)\n")
    software = write(**{"x.whl": wheel("sm_70", "sm_80", "sm_90")})
    found = survey(*files, *write(d=reports()), "--software", *software)
    assert found["ok"] and found["notes"] == ["mi210 on r[1-2] is not NVIDIA's, so it is left out."]
    assert list(found["software"][0]["partitions"]) == ["ampere", "hopper", "volta"]
    assert "mi210" in survey(*files, "--partition", "red")["error"]


def test_one_bad_byte_costs_nothing_else(survey, write):
    listing = "NODELIST|STATE|GRES|REASON\nn|down|gpu:v100:1|L\xfcfter".encode("latin-1")
    assert nodes(survey(*write(s=listing))) == {"n": ["7.0"]}


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--partition", "ampere, hopper"], "a01 a02 h01"),
        (["-p", "ampere", "-p", "volta", "-x", "v[02-09],a02"], "a01 v01"),
        (["--exclude", "volta h01"], "a01 a02"),
    ],
)
def test_partition_and_exclude(survey, write, arguments, expected):
    files = write(s=SINFO, d=reports(v03="11.8"))
    assert not survey(*files, "--save", "week")["ok"]
    for source in files, ["week"]:
        found = survey(*source, *arguments, "--since", "week")
        assert (" ".join(sorted(nodes(found))), found["ok"], found["changes"]) == (
            expected,
            True,
            [],
        )
        assert found["notes"][0].startswith("This survey")


def test_software_is_judged_for_the_chosen_partitions_alone(survey, write):
    files = write(s=SINFO + "a[01-02]|any|idle|gpu:a100_80:2|(null)\n")
    software = "--software", *write(**{"x.whl": wheel("sm_80")})
    found = survey(*files, *software, "--partition", "ampere", "--save", "week")
    assert found["ok"] and list(found["software"][0]["partitions"]) == ["ampere"]
    assert survey("week", "--exclude", "a01")["software"] == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--partition", "amper"], "no partition 'amper'. The listing has: ampere, cpu"),
        (["--exclude", "a01,a2"], "--exclude names 'a2'"),
        (["--exclude", ""], "--exclude names nothing"),
        (["--exclude", "a[01"], "not a range"),
        (["--check", "all", "--wake", "z1"], "--wake names 'z1'"),
        (["--python", "python3"], "needs --check"),
        (["--check", "all", "--srun=-M west"], "SLURM_CLUSTERS"),
    ],
)
def test_a_misspelt_choice_is_refused(survey, write, arguments, said):
    assert said in survey(*write(s=SINFO), *arguments)["error"]


def test_a_log_yields_only_usage(survey, write):
    line = {"log_format": 1, "job": "1", "calls": {"attention": 1}}
    line |= dict.fromkeys(("model", "partition", "gpu", "module"))
    forged = report("n", "7.0") + "NodeName=x Gres=gpu:t4:1\n" + '{"survey_format": 1}\n'
    files = write(d=report("n", "7.0", problem="Wrong."), log=json.dumps(line) + "\n" + forged)
    found = survey(*files)
    assert nodes(found, lambda kind: kind["health"]) == {"n": "failed"}
    assert found["usage"][0]["calls"] == {"attention": 1}
    assert "Skipped 3 stray lines in log." in found["notes"]

"""The inventory and the nodes' health, from files."""

import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoformer.archs import text_files
from evoformer.errors import EvoformerError
from evoformer.survey import inputs
from tests.survey.made_up import OLD_DRIVER, RELEASED, SINFO, report, reports

SAMPLES = Path(__file__).parents[1] / "archs/slurm"


def healths(found):
    return {k["range"]: k["reason"] or k["health"] for k in found["kinds"] if k["gpus"]}


def gpus(found):
    return {
        (kind["range"], *kind["partitions"], gpu["capability"], gpu["count"])
        for kind in found["kinds"]
        for gpu in kind["gpus"]
    }


def places(found):
    return [problem["where"] for problem in found["problems"]]


def test_real_output_of_sinfo(survey, screen):
    found = survey(str(SAMPLES / "sinfo-nodes.txt"))
    assert healths(found) == dict.fromkeys(("a01", "h01", "v01"), "not asked") | {"v02": "down"}
    assert {("a01", "gpu", "8.0", 4), ("h01", "new", "9.0", 4)} < gpus(found)
    assert found["ok"] and "no node was checked" in screen(str(SAMPLES / "sinfo-nodes.txt"))


def test_partitions_alone_give_their_gpus_and_name_the_unknown(survey):
    found = survey(str(SAMPLES / "sinfo-partitions.txt"))
    assert gpus(found) == {("", "gpu", "8.0", 4), ("", "gpu", "7.0", 4), ("", "new", None, 4)}
    assert (found["ok"], places(found)) == (False, ["new"])


def test_gres_conf_gives_the_types_that_slurm_conf_lacks(survey, write):
    files = write(
        slurm="NodeName=n[1-2] Gres=gpu:3\nNodeName=m Gres=gpu:t4:1 Feature=small\n"
        "NodeSet=little Feature=small\nPartitionName=x Nodes=n1,little\nPartitionName=y Nodes=ALL",
        gres="NodeName=n[1-2] Name=gpu Type=a100 File=/dev/nvidia[0-1]\n"
        "NodeName=n[1-2] Name=gpu Type=a100 File=/dev/nvidia2",
    )
    expected = {("n1", "x", "y", "8.0", 3), ("n2", "y", "8.0", 3), ("m", "x", "y", "7.5", 1)}
    assert gpus(survey(*files)) == gpus(survey(*files[::-1])) == expected


@pytest.mark.parametrize(
    ("state", "health"),
    [
        *((s, "down") for s in ("down*", "idle*", "drng", "IDLE+DRAIN", "inval", "unk", "fail")),
        *((s, "not asked") for s in ("idle~", "IDLE+CLOUD+POWERED_DOWN", "alloc", "resv")),
    ],
)
def test_states(survey, write, state, health):
    assert healths(survey(*write(s=f"NODELIST STATE GRES\nn {state} gpu:t4:1"))) == {"n": health}


def test_like_failures_are_one_problem(survey, write):
    found = survey(*write(s=SINFO, d=reports(v01="11.8", v02="11.8", a02="11.4")))
    (problem,) = found["problems"]
    assert problem["where"] == "a02,v[01-02]"
    assert f"{problem['cause']} {problem['cure']}" == OLD_DRIVER


def test_a_line_saved_by_the_first_release(survey, write):
    found = survey(*write(d=json.dumps(RELEASED["doctor"]["json"])))
    assert healths(found) == {"node01": "failed"}
    assert "EVOFORMER_ARCHS='6.0;7.0;8.0'" in found["problems"][0]["cure"]
    assert "no report cannot be named" in found["notes"][0]


def labelled(text):
    """As srun --label prints it, with the tasks' pieces interleaved."""
    lines = text.splitlines()
    starts = range(0, max(map(len, lines)), 1024)
    assert len(starts) > 1
    return "".join(f"{n}: {s[at : at + 1024]}\n" for at in starts for n, s in enumerate(lines))


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "  \r\n"),
        lambda text: text.replace("\n", ""),
        lambda text: json.dumps([json.loads(line) for line in text.splitlines()], indent=2),
        lambda text: "".join(json.dumps(json.loads(s), indent=2) + "\n" for s in text.splitlines()),
        labelled,
    ],
)
def test_reports_as_they_are_really_saved(survey, write, saved):
    text = reports(a02="11.8")
    plain, other = (survey(*write(s=SINFO, d=data)) for data in (text, saved(text)))
    assert (other["kinds"], other["notes"]) == (plain["kinds"], [])


def test_stray_lines_are_counted(survey, write):
    stray = "srun: job 7 queued and waiting for resources\n\nLoading {cuda}\n{}\n"
    found = survey(*write(s=SINFO, d=stray + reports()))
    assert (found["ok"], found["notes"]) == (True, ["Skipped 3 stray lines in d."])


@pytest.mark.parametrize(
    "line",
    [
        "srun: error: n2: task 1: Killed",
        report("n2", "7.0")[:200],
        report("n2", "7.0", gpus=7),
        report("n2", "7.0", ok="yes"),
        report("n2", "7.0", ok=False),
        report("n2", "7.0", gpus=[]),
        '{"error": "a FIFO"}',
    ],
    ids=range(7),
)
def test_a_node_with_no_sound_report_is_never_well(survey, write, line):
    found = survey(*write(s="NODELIST GRES\nn[1-2] gpu:v100:2", d=report("n1", "7.0") + line))
    assert not found["ok"]
    assert healths(found)["n1"] == "passed" != healths(found)["n2"]


def test_a_pass_does_not_outweigh_being_down(survey, write):
    files = write(s="NODELIST STATE GRES\nn down gpu:v100:2", d=report("n", "7.0"))
    assert healths(survey(*files)) == {"n": "down"}


def test_a_failure_outweighs_a_pass_unless_a_later_file_has_the_pass(survey, write):
    bad, good = report("n", "7.0", problem=OLD_DRIVER), report("n", "7.0")
    assert not survey(*write(one=bad + good))["ok"]
    assert survey(*write(first=bad, second=good))["ok"]


def test_hosts_are_matched_to_nodes(survey, write):
    nodes = "NodeName=n1 NodeHostName=alpha\nNodeName=n[2-3]\nNodeName=n[4-5] NodeHostName=both"
    lines = [report(host, "7.0") for host in ("alpha.site", "n2.site.org", "both")]
    lines.append(report("other", "7.0", node="n3"))
    found = survey(*write(s=f"NodeName=DEFAULT Gres=gpu:v100:2\n{nodes}", d="".join(lines)))
    assert healths(found) == {"n[1-3]": "passed", "n[4-5]": "no report", "both": "passed"}
    assert "match no one node" in found["notes"][0]


def test_the_doctor_names_an_unknown_gpu_and_catches_a_wrong_type(survey, write):
    lines = report("n1", "9.0", count=1) + report("n2", "8.0")
    found = survey(*write(s="NODELIST GRES\nn1 gpu:4\nn2 gpu:v100:2", d=lines))
    assert gpus(found) == {("n1", "9.0", 4), ("n2", "8.0", 2)}
    assert places(found) == ["n2"] and "gres.conf" in found["problems"][0]["cure"]


@pytest.mark.parametrize(
    ("content", "arguments", "said"),
    [
        ("", [], "not a list of nodes"),
        (SINFO.encode("utf-16"), [], "save it as UTF-8"),
        (SINFO.encode("utf-16-be"), [], "save it as UTF-8"),
        ("n1 gpu:v100:4", [], "with its heading"),
        (b"PK\3\4\xff\0\0", [], "--software"),
        ("PARTITION AVAIL NODELIST\ngpu up n1", [], "no GRES column"),
        ("NODELIST GRES\nn1 (null)", [], "no node has a GPU"),
        ('{"survey_format": 2}', [], "Update evoformer"),
        ('{"survey_format": 1}', [], "damaged"),
        ('{"survey_format": 1, "cre', [], "cut off"),
        (SINFO, ["absent"], "absent"),
        (SINFO, ["."], "folder"),
        (SINFO, ["--since", "f"], "not a saved survey"),
        (SINFO, ["--srun=-A x"], "needs --check"),
        (SINFO, ["--check", "all"], "srun is not on PATH"),
        (SINFO, ["--save", "f"], "would overwrite"),
        (SINFO, ["--html", "absent/page"], "cannot write"),
        (SINFO, ["--software", "absent.whl"], "absent.whl"),
        (SINFO, ["--add-gpu", "banana"], "banana"),
    ],
)
def test_unusable_input(survey, write, content, arguments, said):
    assert said in survey(*write(f=content), *arguments)["error"]


def test_with_no_file_and_no_slurm(survey):
    assert "scontrol is not on PATH" in survey()["error"]


def test_a_huge_file_is_refused_unread(survey, write):
    os.truncate(*write(f=""), text_files.MAX_BYTES + 1)
    assert "limit" in survey("f")["error"]


@given(st.data())
def test_a_report_with_any_field_spoilt_is_read_or_refused(data):
    record = json.loads(report("n", "7.0"))
    holder = data.draw(st.sampled_from([record, record["torch"], record["gpus"][0]]))
    values = st.sampled_from([None, 7, "x", "1.2.3", [], [7], {}, [{}], True])
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(values)
    try:
        found = inputs.read_text(json.dumps(record))
    except EvoformerError:
        return
    assert len(found.reports) + len(found.problems) == 1

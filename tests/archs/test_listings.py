"""No GPU is lost from a listing, or taken for another."""

import re

import pytest

from evoformer.archs.parser import UnknownGpuError, parse_list, read_list, requested_targets
from evoformer.errors import ArchListError
from tests.archs.listed import LISTINGS


def gpus(text):
    return " ".join(map(str, parse_list(text).gpus))


def columns(*rows, width=20, separator="", fill=str.ljust):
    """As sinfo prints them: each cell is padded to its width, or cut to it."""
    return "".join(separator.join(fill(c[:width], width) for c in row) + "\n" for row in rows)


@pytest.mark.parametrize("command", LISTINGS)
@pytest.mark.parametrize(
    "pasted",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", " \r\n"),
        lambda text: f"[root@login1 ~]# pbsnodes -a\n{text}\n\n",
    ],
)
def test_each_schedulers_listing(command, pasted):
    assert gpus(pasted(LISTINGS[command])) == "7.0 8.0"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (LISTINGS["scontrol --json"][:-30], "cut off"),
        ('{"nodes": [{"name": "g01"}]}', "known form"),
        (LISTINGS["bhosts -gpu"] + "g03\n", "does not fit"),
        (LISTINGS["pbsnodes -a"].partition("\n")[2], "lack its name"),
        (LISTINGS["pbsnodes -a"].replace("ngpus = 2", "ngpus = <various>"), "pbsnodes -av"),
        (LISTINGS["pbsnodes -a"].replace("gpu_type", "colour"), "no type on g02"),
    ],
    ids=range(6),
)
def test_a_listing_that_hides_a_gpu_is_refused(text, said):
    with pytest.raises(ArchListError, match=re.escape(said)):
        parse_list(text)


@pytest.mark.parametrize("feature", ["cuda12.0", "cuda-8.0", "cuda_12.1", "nvidia12.0", "8.6"])
def test_a_version_of_software_is_no_gpu(feature):
    for resources in "gpu:4", f"gpu:{feature}:4":
        with pytest.raises(UnknownGpuError):
            parse_list(f"NodeName=n Gres={resources} Features=ib,{feature}")
    assert gpus(f"NodeName=n Gres=gpu:4 Features=v100,{feature}") == "7.0"


@pytest.mark.parametrize("feature", ["cuda_cc8.0", "cuda_arch_8.0", "cc8.0", "gpu_cc:8.0", "sm_80"])
def test_a_marked_number_is_a_compute_capability(feature):
    assert gpus(f"NodeName=n Gres=gpu:4 Features=cuda12.0,{feature}") == "8.0"


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("NVlink_A100_40GB", "8.0"),
        ("lovelace_l40", "8.9"),
        ("volta32", "7.0"),
        ("ampere_a40", "8.6"),
        ("a40_ib", "8.6"),
        ("lab_rtx_6000_ada_x", "8.9"),
        ("amd_a100", "8.0"),
        ("v100_cuda_12.0", "7.0"),
    ],
)
def test_a_product_anywhere_in_a_type(kind, expected):
    assert gpus(f"gpu:{kind}:4") == expected


@pytest.mark.parametrize("kind", ["volta_a100", "big_p4", "site_rtx_6000"])
def test_a_type_that_leaves_doubt_is_unknown(kind):
    with pytest.raises(UnknownGpuError):
        parse_list(f"gpu:{kind}:4")


CUT_FEATURES = ("NODELIST", "GRES", "AVAIL_FEATURES"), ("n", "gpu:4", "amd,milan,ib,hdr,a100")
CUT_GRES = ("NODELIST", "GRES"), ("n", "gpu:h100_pcie_80gb:2,gpu:v100:2")


@pytest.mark.parametrize("rows", [CUT_FEATURES, CUT_GRES], ids=["features", "gres"])
@pytest.mark.parametrize(
    "printed",
    [
        lambda rows: columns(*rows),
        lambda rows: re.sub(" +\n", "\n", columns(*rows)),
        lambda rows: columns(*rows[1:]),
        lambda rows: columns(*(row[::-1] for row in rows)),
        lambda rows: columns(*(row[::-1] for row in rows), separator=" "),
        lambda rows: columns(*rows, separator=" ", fill=str.rjust),
        lambda rows: columns(*rows, separator="|"),
    ],
    ids=["-O", "stripped", "no heading", "first", "-o", "to the right", "bordered"],
)
def test_a_cell_that_sinfo_may_have_cut_is_refused(rows, printed):
    with pytest.raises(ArchListError, match=r"cut (a column )?short"):
        parse_list(printed(rows))


def test_a_cut_that_loses_no_gpu_is_let_be():
    assert gpus(columns(*CUT_FEATURES, width=40)) == "8.0"
    assert gpus(columns(CUT_FEATURES[0], ("n", "gpu:v100:4", CUT_FEATURES[1][2]))) == "7.0"
    assert gpus("NODELIST GRES\nn gpu:h100_pcie_80gb:2") == gpus("gpu:h100_pcie_80gb:2") == "9.0"


@pytest.mark.parametrize(
    "node", ["gpu:mi210:2 ib", "gpu:amd_instinct_mi300x:8 ib", "gpu:pvc:4 ib", "gpu:8 amd,gfx90a"]
)
@pytest.mark.parametrize("heading", ["NODELIST GRES AVAIL_FEATURES\n", ""])
def test_another_makers_gpu_is_noted_and_left_out(heading, node):
    found = parse_list(f"{heading}g1 gpu:a100:4 amd\nr[1-2] {node}")
    assert list(map(str, found.gpus)) == ["8.0"]
    (note,) = found.notes
    assert "on r[1-2] is not NVIDIA's" in note


def test_the_maker_of_a_cpu_says_nothing_of_the_gpu():
    with pytest.raises(UnknownGpuError):
        parse_list("NodeName=n Gres=gpu:4 Features=amd,intel")


def test_a_list_may_be_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "nodes.txt", "A100":
        (tmp_path / name).write_text("\ufeffNODELIST GRES\r\nn gpu:v100:1\r\n")
    found = {name: str(*read_list(name).gpus) for name in ("nodes.txt", "./A100", "A100")}
    assert found == {"nodes.txt": "7.0", "./A100": "7.0", "A100": "8.0"}
    assert list(map(str, requested_targets("nodes.txt")[0])) == ["sm_70"]
    with pytest.raises(ArchListError, match=r"no file 'absent\.txt'"):
        read_list("absent.txt")
    (tmp_path / "wide.txt").write_text("V100", encoding="utf-16")
    with pytest.raises(ArchListError, match=r"'wide\.txt'.*UTF-8"):
        read_list("wide.txt")

"""Lists as admins have them: Slurm's output, sites' own names, and counts beside the GPUs."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoformer.archs.parser import UnknownGpuError, parse_gpus, requested_targets
from evoformer.errors import ArchListError

SAMPLES = Path(__file__).parent / "slurm"  # as Slurm 22.05 printed them

MIG_NODE = """\
GPU 0: NVIDIA A100-SXM4-40GB (UUID: GPU-5d5ba0d6-d33d-2b2c-524d-9e3d8d2b8a77)
  MIG 3g.20gb     Device  0: (UUID: MIG-c6d4f1ef-42e4-5de3-91c7-45d71c87eb3f)
  MIG 1c.2g.10gb  Device  1: (UUID: MIG-cba663e8-9bed-5b25-b243-5985ef7c9beb)
  MIG 1g.5gb+me   Device  7: (UUID: MIG-GPU-5d5ba0d6/9/0)
"""
GRES_CONF = """\
# a comment that mentions Name=gpu Type=p100
AutoDetect=off
NodeName=v[01-04] Name=gpu Type=v100 File=/dev/nvidia[0-3] Cores=0-19
NodeName=a01 Name=gpu Type=a100 \\
    File=/dev/nvidia0  # the new one
NodeName=a01 Name=shard Count=16
"""
SLURM_CONF = """\
ClusterName=site
GresTypes=gpu
NodeName=DEFAULT Gres=gpu:4 CPUs=80
NodeName=v[01-04] Feature=skylake,v100
NodeName=a01 Gres=gpu:a100:8
PartitionName=gpu Nodes=ALL Default=YES
"""


def gpus(text):
    return " ".join(map(str, parse_gpus(text)))


@pytest.mark.parametrize(
    ("name", "expected"), [("scontrol-node.txt", "8.0"), ("sinfo-nodes.txt", "7.0 8.0 9.0")]
)
@pytest.mark.parametrize(
    "pasted",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: f"[root@login1 ~]# sinfo -N\n{text}\n\n",
        lambda text: " ".join(text.split()),
    ],
)
def test_slurms_own_output(name, expected, pasted):
    assert gpus(pasted((SAMPLES / name).read_text())) == expected


@pytest.mark.parametrize(
    ("text", "known", "unknown"),
    [
        ((SAMPLES / "sinfo-partitions.txt").read_text(), "7.0 8.0", "no type on partition new"),
        ("NODELIST GRES\nh[1-4] gpu:4\nv1 gpu:v100:1", "7.0", "no type on h[1-4]"),
        ("h1 gpu:4 ib\nh2 gpu:4 h100,a100", "", "no type on h1, h2"),
        ("NodeName=m1 Gres=gpu:zx9:8", "", "type 'zx9' on m1"),
        ("NodeName=m1 Gres=gpu:a100:1,gpu:other:1 Features=a100", "8.0", "type 'other' on m1"),
        ("gpu:a100:1,gpu:other:1", "8.0", "type 'other'"),
        ("V100,gpu:4", "7.0", "no type"),
        ("gres/gpu=8,gres/gpu:a100=4", "8.0", "no type"),
        ("gpu:a100_v100:2", "", "type 'a100_v100'"),
        ("gpu:a2-highgpu:1", "", "type 'a2-highgpu'"),
        ("gpu:native:1", "", "type 'native'"),
    ],
)
def test_an_unknown_gpu_is_named_with_its_nodes(text, known, unknown):
    with pytest.raises(UnknownGpuError, match=re.escape(unknown)) as caught:
        parse_gpus(text)
    assert " ".join(map(str, caught.value.gpus)) == known
    with pytest.raises(ArchListError, match=re.escape(unknown)):
        requested_targets(text)


@pytest.mark.parametrize(
    "text",
    [
        "gpu:a100",
        "GPU:A100:4",
        "--gres=gpu:a100:4",
        "gres/gpu:a100=4",
        "gres:gpu:a100:4",
        "CfgTRES=cpu=64,mem=500G,billing=64,gres/gpu=4,gres/gpu:a100=4",
        "Gres=gpu:a100:4(S:0-1),shard:a100:16",
        "gpu:a100:4(S:0,2),mps:400,bandwidth:lustre:no_consume:4M",
        "gpu:nvidia_a100-sxm4-80gb:4",
        "gpu:a100_1g.5gb:7",
        "gpu:a100_ib:4",
        "(null)\ngpu:a100:4\n",
        "      3 (null)\n     70 gpu:a100:4\n      1 GRES\n",
        "Name=gpu Type=a100 File=/dev/nvidia0",
        "node01 gpu:a100:4",
        "node01: gpu:a100:4",
        "a09 gpu:a100:4\na10 gpu:a100:4",
        "gpu 70 gpu:a100:4\ncpu* 90 (null)",
        "n1 gpu:4 ib,gpu_a100",
        "NODELIST|GRES|AVAIL_FEATURES\nn1|gpu:1g.5gb:7|GPU_SKU:A100_SXM4,GPU_CC:8.0",
        "NodeName=n1 CPUTot=4 OS=Linux 6.1 #1 SMP Gres=gpu:a100:4 Reason=was Gres=gpu:v100:4",
        'NodeName=n1 State=DOWN Reason="a bad T4" Gres=gpu:a100:4',
        "n1 \x1b[01;31m\x1b[Kgpu\x1b[m\x1b[K:a100:4",
        "NodeName=n1 Gres=gpu:tesla:2 Features=cc80",
        "NodeName=n1 Gres=gpu:ampere:2 Features=a100",
        "NODELIST  REASON       GRES\nn1        bad DIMM 7   gpu:a100:4",
        "a100_80",
        "a100-80",
        "a100 80",
        "A100 40",
        "a100l",
        "NVIDIA A100-SXM4-40GB, 6",
        "gpu:a100:3,gpu:1g.5gb:7",
        "a100:4",
        "A100: 70",
        "A100 (70)",
        "A100 x 8",
        "A100x8",
        "8 x A100",
        "8\u00d7A100",
        "70 NVIDIA A100-SXM4-80GB",
        "     70 A100",
        "     70 8.0",
        "node01: NVIDIA A100-SXM4-80GB\na10: NVIDIA A100-SXM4-80GB",
        "node01:A100",
        "hal: NVIDIA A100",
        "gpu[01-04]: 8.0",
        "7: 8.0\n9: 8.0",
        "---------------\nt[4-9] (6)\n---------------\nNVIDIA A100",
        MIG_NODE,
        "".join(f"n1: {line}\n" for line in MIG_NODE.splitlines()),
    ],
)
def test_ways_to_say_a100(text):
    assert gpus(text) == "8.0"


@pytest.mark.parametrize(
    "text",
    [
        GRES_CONF,
        SLURM_CONF,
        "v100-32,a100_80",
        "v100l a100",
        "$ cat saved\nPARTITION GRES\ncat gpu:v100:4\ndog gpu:a100:4",
        "4xV100, 2xA100",
        "      6 Tesla V100-SXM2-32GB\n     90 NVIDIA A100 80GB PCIe\n",
        "6 Tesla V100-SXM2-32GB 90 NVIDIA A100 80GB PCIe",
        "6 7.0\n12 8.0",
        "V100 (8), A100 (12)",
        "V100 8 A100 90",
        "V100 60\nA100 90",
        "V100 gpu:a100:4",
        "7.0 gpu:a100:4",
        "gpu:a100:4,v100:2",
        "gpu:v100:4 gpu:a100:4",
        "V100 80",
        "70 A100",
        "70 80\n80 70",
    ],
)
def test_ways_to_say_v100_and_a100(text):
    assert gpus(text) == "7.0 8.0"


@pytest.mark.parametrize(
    ("text", "expected"),
    [("h100 80", "9.0"), ("GH200 120", "9.0"), ("gpu:3090", "8.6"), ("GTX 980 x2", "5.2")],
)
def test_numbers_that_belong_to_the_product(text, expected):
    assert gpus(text) == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("(null)", "names no GPU"),
        ("gpu:a100:4 H10O", "'h10o' is not a GPU"),
        ("gpu:a100:4 8.5", "'8.5' is no GPU's"),
        ("P100 NodeName=n1 Gres=gpu:a100:4", "'P100' stands beside"),
        ("NodeName=n1 Gres=gpu:a100:4 6.0", "'6.0' stands beside"),
        ("P100,T4\nNODELIST GRES\nn1 gpu:a100:4", "'P100,T4' stands beside"),
        ("except: 9.0", "is not a GPU"),
        ("PARTITION AVAIL NODES NODELIST\ngpu up 8 a[10-17]", "no GRES column"),
        ("NODELIST GRES\nn1 gpu:a10", "cut short"),
        ("GRES                STATE\ngpu:v100:4(S:0-1),gpidle", "cut a column"),
    ],
)
def test_refusals(text, said):
    with pytest.raises(ArchListError, match=re.escape(said)):
        parse_gpus(text)


PRODUCTS = {"Tesla V100-SXM2-32GB": "7.0", "Tesla T4": "7.5", "NVIDIA H100 80GB HBM3": "9.0"}


@given(
    st.dictionaries(st.sampled_from(list(PRODUCTS)), st.integers(1, 130), min_size=1),
    st.sampled_from(["{1:7} {0}", "{1} {0}", "{0} ({1})", "{1}x {0}", "{0} x{1}", "n{1}: {0}"]),
    st.sampled_from(["\n", ", ", " "]),
)
def test_no_count_becomes_a_gpu(counts, form, separator):
    text = separator.join(form.format(*pair) for pair in counts.items())
    assert gpus(text) == " ".join(sorted(PRODUCTS[name] for name in counts))


WORDS = "NodeName= PartitionName= NodeSet= Name=gpu Type= File= Count= Gres= GRES NODELIST REASON"
PIECES = [*WORDS.split(), "gpu", "a100", "(null)", "gres/", "1.2.3", *":,|=()[]-x4 \n\x1b"]


@given(st.lists(st.sampled_from(PIECES), max_size=14).map("".join))
def test_any_listing_gives_gpus_or_a_clear_error(text):
    try:
        assert parse_gpus(text)
    except ArchListError as error:
        assert str(error).isprintable()

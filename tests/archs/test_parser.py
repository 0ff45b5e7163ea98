import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoformer.archs import native, products
from evoformer.archs.gpus import GPUS, Version
from evoformer.archs.parser import (
    VARIABLES,
    format_targets,
    parse_gpus,
    parse_targets,
    requested_targets,
)
from evoformer.errors import ArchListError

RELEASE = "sm_60 sm_70 sm_75 sm_80 sm_90a sm_100 sm_120 compute_80"


def names(targets):
    return " ".join(map(str, targets))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("8.0;8.6;9.0a", "sm_80 sm_86 sm_90a"),
        ("7.0 7.5 9.0+PTX", "sm_70 sm_75 sm_90a compute_90"),
        ("9.0a+ptx", "sm_90a compute_90"),
        ("8.0 + PTX", "sm_80 compute_80"),
        ("10.0;12.0", "sm_100 sm_120"),
        ("10.7,sm_111,12.2,13.0", "sm_107 sm_111 sm_122 sm_130"),
        ("10.0a 10.1 11.0 12.0f", "sm_100a sm_101 sm_110 sm_120f"),
        ("Ampere", "sm_80 sm_86 compute_86"),
        ("Volta;Hopper", "sm_70 sm_90a compute_70 compute_90"),
        ("Pascal Ada", "sm_60 sm_61 sm_89 compute_61 compute_89"),
        ("Blackwell", "sm_100 sm_103 sm_120 sm_121 compute_121"),
        ("Ampere+Tegra", "sm_87"),
        ("sm_80,sm_90", "sm_80 sm_90a"),
        ("70,80,90a,100f", "sm_70 sm_80 sm_90a sm_100f"),
        ("70-real;90-virtual", "sm_70 compute_90"),
        ("compute_70", "compute_70"),
        ("compute_90a", "compute_90"),
        ("A100+PTX", "sm_80 compute_80"),
        ("8", "sm_80"),
        ("[7, 8, 9, 10, 12]", "sm_70 sm_80 sm_90a sm_100 sm_120"),
        ("All", RELEASE),
        ("all-major", RELEASE),
        ("-gencode arch=compute_80,code=[sm_80,compute_80]", "sm_80 compute_80"),
    ],
)
def test_spellings(text, expected):
    assert names(parse_targets(text)) == expected


@pytest.mark.parametrize(
    "text",
    [
        "8.0;7.0",
        "7.0;8.0;",
        "  7.0  8.0 8.0 ",
        "7.0,8.0",
        "70 80",
        "cc70,CC80",
        "SM70 sm-80",
        "'7.0;8.0'",
        "\u201c7.0\u201d,\u00a0\u201c8.0\u201d",
        "['7.0', '8.0']",
        "- 7\n- 8  # the new partition\n",
        "cuda_arch=70,80",
        "+cuda cuda_arch:=70,80",
        'export TORCH_CUDA_ARCH_LIST="7.0 8.0"',
        "-DCMAKE_CUDA_ARCHITECTURES=70;80",
        "--cuda-compute-capabilities=7.0,8.0",
        "cuda_compute_capabilities = ['7.0', '8.0']",
        "-gencode=arch=compute_70,code=sm_70 -gencode=arch=compute_80,code=sm_80",
        "V100,A100",
        "v100/a100",
        "gpu:v100:4(S:0-1),gpu:a100_80gb:8",
        "Tesla V100-SXM2-32GB NVIDIA A100 80GB PCIe",
        "compute_cap\n7.0\n8.0\n8.0\n",
        "compute_cap 7.0 8.0",
        "```csv\nCompute Cap\n7.0\n8.0\n```",
        "\ufeffcompute_cap\r\n7.0\r\ncompute_cap\r\n8.0\r\n",
        "$ nvidia-smi --query-gpu=compute_cap --format=csv\ncompute_cap\n7.0\n8.0",
        "name\nTesla V100S-PCIE-32GB\nNVIDIA A30",
        "index, name, compute_cap, memory.total [MiB]\n5, Any, 7.0, 16384 MiB\n6, Any, 8.0, 1 MiB",
        "GPU 0: Tesla V100 (UUID: GPU-80-86)\nGPU 6: NVIDIA A100-SXM4-40GB (UUID: GPU-90)",
    ],
)
def test_ways_to_say_volta_and_ampere(text):
    assert names(parse_targets(text)) == "sm_70 sm_80"


@pytest.mark.parametrize(
    ("product", "capability"),
    [
        ("Tesla K80", "3.7"),
        ("Tesla M40 24GB", "5.2"),
        ("GeForce GTX TITAN X", "5.2"),
        ("Tesla P100-PCIE-16GB", "6.0"),
        ("NVIDIA GeForce GTX 1080 Ti", "6.1"),
        ("NVIDIA TITAN X (Pascal)", "6.1"),
        ("NVIDIA TITAN V", "7.0"),
        ("Tesla T4", "7.5"),
        ("Quadro RTX 6000", "7.5"),
        ("rtx2080ti", "7.5"),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "8.0"),
        ("NVIDIA A10G", "8.6"),
        ("NVIDIA RTX A1000", "8.6"),
        ("NVIDIA RTX A6000", "8.6"),
        ("NVIDIA RTX 6000 Ada Generation", "8.9"),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", "8.9"),
        ("NVIDIA L40S", "8.9"),
        ("NVIDIA H100 80GB HBM3", "9.0"),
        ("NVIDIA H200 NVL", "9.0"),
        ("NVIDIA GH200 144G HBM3e", "9.0"),
        ("NVIDIA B200", "10.0"),
        ("NVIDIA B300 SXM6 AC", "10.3"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "12.0"),
        ("NVIDIA GeForce RTX 5090", "12.0"),
        ("NVIDIA GB10", "12.1"),
    ],
)
def test_products_as_nvidia_smi_prints_them(product, capability):
    assert names(parse_gpus(product)) == capability


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("8.0;banana;9.0", "'banana' is not a GPU"),
        ("AMD Instinct MI250X, A100", "'amd instinct mi250x' is not a GPU"),
        ("8.5", "'8.5' is no GPU's"),
        ("9.5", "'9.5' is no GPU's"),
        ("10.2", "'10.2' is no GPU's"),
        ("1.2", "'1.2' is no GPU's"),
        ("80.0", "'80.0' is no GPU's"),
        ("sm_12", "'sm_12' is no GPU's"),
        ("8.60", "'8.60' is not a GPU"),
        ("7.0-9.0", "'7.0-9.0' is not a GPU"),
        ("8.0a", "'a' starts at 9.0"),
        ("9.0f", "'f' starts at 10.0"),
        ("8,6", "'8,6' is ambiguous"),
        ("7,5;9.0", "'7,5' is ambiguous"),
        ("RTX 6000", "'rtx 6000' is ambiguous"),
        ("TITAN X", "'titan x' is ambiguous"),
        ("A100 (except 9.0)", "'except' is not a GPU"),
        ("cuda_arch=none", "'none' is not a GPU"),
        ("compute_cap\n8.0\n[N/A]", "'n/a' is not a GPU"),
        ("compute_cap\n#REF!\n8.0", "'#ref!' is not a GPU"),
        ("index, compute_cap\n0, 8.0\n6,", "row '6,' does not fit"),
        ("\x1b[2J", "\\x1b"),
        ("", "names no GPU"),
        (" ; ", "names no GPU"),
        ("compute_cap\n", "names no GPU"),
    ],
)
def test_refusals_name_the_entry(text, said):
    with pytest.raises(ArchListError, match=re.escape(said)):
        parse_targets(text)


def test_a_gpu_newer_than_the_package_can_be_asked_about():
    assert parse_gpus("13.0") == (Version(13, 0),)


def test_every_name_in_the_tables_means_a_real_gpu():
    for meaning in [*products.PRODUCTS, *products.ARCHITECTURES.values()]:
        assert all(gpu in GPUS or gpu < min(GPUS) for gpu in parse_gpus(meaning))


def spell(gpu):
    forms = ["{}.{}", "{}{}", "sm_{}{}", "SM{}{}", "cc{}{}", "{}{}-real", "'{}.{}'"]
    return st.sampled_from(forms).map(lambda form: form.format(*gpu))


@given(st.lists(st.sampled_from(list(GPUS)), min_size=1), st.data())
def test_order_spelling_and_repeats_change_nothing(gpus, data):
    separator = st.sampled_from([";", ",", " ", "  ", ", ", "\n", ";;", "\t"])
    text = "".join(data.draw(spell(gpu)) + data.draw(separator) for gpu in gpus)
    assert parse_gpus(text) == tuple(sorted(set(gpus)))
    assert parse_targets(text) == parse_targets(";".join(map(str, sorted(set(gpus)))))


@given(
    st.lists(
        st.sampled_from(["7.0", "7.0+PTX", "compute_80", "9.0+PTX", "10.0", "10.0f+PTX", "10.0a"]),
        min_size=1,
    )
)
def test_a_formatted_list_parses_back(entries):
    targets = parse_targets(" ".join(entries))
    assert parse_targets(format_targets(targets)) == targets


@given(st.text() | st.text("0189.,;+-_ asmfptx=:\n[]#"))
def test_any_text_gives_targets_or_a_clear_error(text):
    try:
        assert parse_targets(text)
    except ArchListError as error:
        assert str(error).isprintable()


@pytest.fixture
def environment(monkeypatch):
    for name in VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return monkeypatch


def test_the_argument_beats_our_variable_which_beats_torchs(environment):
    assert names(requested_targets()[0]) == RELEASE
    environment.setenv("TORCH_CUDA_ARCH_LIST", "7.0")
    environment.setenv("EVOFORMER_ARCHS", " ")
    assert requested_targets() == (parse_targets("7.0"), "TORCH_CUDA_ARCH_LIST")
    environment.setenv("EVOFORMER_ARCHS", "7.5")
    assert requested_targets() == (parse_targets("7.5"), "EVOFORMER_ARCHS")
    assert requested_targets("8.0") == (parse_targets("8.0"), "--archs")


def test_an_error_names_the_variable_that_held_the_list(environment):
    environment.setenv("TORCH_CUDA_ARCH_LIST", "8.0;fast")
    with pytest.raises(ArchListError, match=r"^TORCH_CUDA_ARCH_LIST: 'fast'"):
        requested_targets()


class FakeDriver(dict):
    def __init__(self, gpus, status=0):
        def answering(function):
            def call(answer, *arguments):
                answer._obj.value = function(*arguments)
                return 0

            return call

        self.cuInit = lambda flags: status
        self["cuDeviceGetCount"] = answering(lambda: len(gpus))
        self["cuDeviceGet"] = answering(lambda ordinal: ordinal)
        self["cuDeviceGetAttribute"] = answering(lambda which, device: gpus[device][which - 75])


def test_native_takes_every_gpu_of_the_machine(monkeypatch):
    monkeypatch.setattr(native.ctypes, "CDLL", lambda name: FakeDriver([(9, 0), (7, 0), (9, 0)]))
    assert names(parse_targets("native")) == "sm_70 sm_90a"


def no_driver(name):
    raise OSError(name)


@pytest.mark.parametrize(
    ("open_library", "cause"),
    [
        (no_driver, "no NVIDIA driver"),
        (lambda name: FakeDriver([], status=100), "cuInit returned 100"),
        (lambda name: FakeDriver([]), "none is visible"),
    ],
)
def test_native_with_no_gpu_is_an_error(monkeypatch, open_library, cause):
    monkeypatch.setattr(native.ctypes, "CDLL", open_library)
    with pytest.raises(ArchListError, match=f"'native'.*{cause}.*Name the GPUs"):
        parse_targets("native")

"""A verdict covers the CPU type, the framework, and every library that a node would load."""

import itertools

import pytest

from evoformer.cli import main
from tests.audit.made_up import (
    ARM,
    entry,
    fatbin,
    installed,
    library,
    static_library,
    torch_files,
    wheel,
    write_tree,
)
from tests.audit.outcome import Outcome
from tests.audit.packed import Oci, tar

VOLTA_UP, AMPERE_UP = library(fatbin("sm_70", "sm_80", "sm_90")), library(fatbin("sm_80", "sm_90"))
FOR_ARM = library(fatbin("sm_90"), machine=ARM)
MIXED_CLUSTER = "NodeName=a Arch=x86_64 Gres=gpu:a100:1\nNodeName=g Gres=gpu:gh200:1"
OP = installed("op-1.0", {"op/_C.so": VOLTA_UP})
CPU_TORCH, CUDA_TORCH = (installed("torch-2.7.1", torch_files(cuda)) for cuda in (None, "12.6"))
JAXLIB = installed("jaxlib-0.6.2", {"jaxlib/version.py": b""})
JAX_PLUGIN = installed("jax_cuda12_pjrt-0.6.2", {"jax_plugins/xla_cuda12/__init__.py": b""})
BUILD_INFO = "tensorflow/python/platform/build_info.py"
CPU_TENSORFLOW = installed("tensorflow_cpu-2.21", {BUILD_INFO: b"([('is_cuda_build', False)])"})
CUDA_TENSORFLOW = installed("tensorflow-2.21", {BUILD_INFO: b"([('is_cuda_build', True)])"})


@pytest.fixture
def folder(tmp_path):
    numbers = itertools.count()
    return lambda files, *options: Outcome(
        write_tree(tmp_path / str(next(numbers)), files), *options
    )


@pytest.fixture
def policy(tmp_path):
    def write(text):
        (tmp_path / "site.toml").write_text(text)
        return f"--policy={tmp_path / 'site.toml'}"

    return write


@pytest.mark.parametrize(
    ("options", "errors"),
    [
        (["--require=H100"], []),
        (["--require=H100", "--cpu=x86_64"], []),
        (["--require=H100", "--cpu=arm64"], ["wrong-cpu"]),
        (["--require=GH200"], ["wrong-cpu"]),
        (["--require=NodeName=n Arch=aarch64 CPUTot=72 Gres=gpu:h100:1"], ["wrong-cpu"]),
        (["--require=GH200", "--cpu=x86_64"], []),
    ],
)
def test_software_for_another_cpu_type(folder, options, errors):
    assert folder(OP, *options).rules("error") == errors


def test_only_the_gpus_on_that_cpu_type_fail(folder):
    outcome = folder(OP, "--require=A100,GH200")
    assert (outcome.status, outcome.covered) == (1, ["8.0"])
    assert "Install a build for aarch64" in outcome.finding("wrong-cpu")["message"]


def test_loose_device_code_is_judged_by_the_programs_beside_it(folder):
    loose = {"k.fatbin": fatbin("sm_90")}
    assert folder(loose, "--require=GH200").status == 0
    assert folder(loose | {"host.so": library()}, "--require=GH200").status == 1


def test_each_cpu_type_gets_its_own_copy_of_a_library(folder):
    files = {"x86_64/libop.so": library(fatbin("sm_80")), "aarch64/libop.so": FOR_ARM}
    assert folder(files, "--require", MIXED_CLUSTER, "--strict").status == 0
    assert folder(files, "--require=H100", "--cpu=x86_64").rules("error") == ["no-code"]
    outcome = folder(files | {"x86_64/libextra.so": AMPERE_UP}, "--require=A100,GH200")
    assert "x86_64/libextra.so in it" in outcome.finding("wrong-cpu")["message"]


def test_each_node_pulls_its_own_platform_of_an_image(tmp_path, capsys):
    layout = Oci()
    platforms = {"amd64": {"op.so": library(fatbin("sm_80"))}, "arm64": {"other.so": FOR_ARM}}
    images = [
        layout.image(tar(files), platform={"os": "linux", "architecture": cpu})
        for cpu, files in platforms.items()
    ]
    index = layout.index(*images, annotations={"io.containerd.image.name": "site/op:1"})
    path = write_tree(tmp_path, {"all.tar": tar(layout.files(index))}) / "all.tar"
    assert Outcome(path, "--require", MIXED_CLUSTER).covered == ["8.0", "9.0"]
    assert Outcome(path, "--require=A100", "--cpu=ppc64le").rules("error").count("wrong-cpu") == 2
    assert main(["audit", str(path), "--require=H100"]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == "all.tar[site/op:1 linux/amd64]  none"
    assert "Gaps: all.tar[site/op:1 linux/amd64] has nothing for 9.0." in lines[-1]


@pytest.mark.parametrize(
    ("files", "errors", "warnings"),
    [
        (CPU_TORCH, ["torch-2.7.1"], []),
        (CUDA_TORCH, [], []),
        (JAXLIB, ["jaxlib-0.6.2"], []),
        (JAXLIB | JAX_PLUGIN, [], []),
        (JAXLIB | CUDA_TENSORFLOW, ["jaxlib-0.6.2"], []),
        (JAXLIB | CUDA_TORCH, [], ["jaxlib-0.6.2"]),
        (CPU_TENSORFLOW, ["tensorflow_cpu-2.21"], []),
        (CPU_TENSORFLOW | JAXLIB | JAX_PLUGIN, [], ["tensorflow_cpu-2.21"]),
    ],
    ids=range(8),
)
def test_a_framework_that_cannot_use_the_gpu(folder, files, errors, warnings):
    outcome = folder(OP | files, "--require=A100", "--strict")
    found = {"error": [], "warning": []}
    for finding in outcome.findings:
        assert finding["rule"] == "cpu-only-framework"
        found[finding["severity"]].append(finding["package"].rpartition("/")[2])
    assert (found["error"], found["warning"]) == (errors, warnings)
    assert (outcome.status, outcome.covered) == ((1, []) if errors else (0, ["8.0"]))
    assert folder(OP | files).status == 0


def test_jaxlibs_wheel_beside_its_plugins(tmp_path):
    plugin = {"jax_plugins/xla_cuda12/__init__.py": b"", "jax_plugins/xla_cuda12/a.so": VOLTA_UP}
    wheels = {"jaxlib.whl": wheel({"jaxlib/version.py": b""}), "plugin.whl": wheel(plugin)}
    assert Outcome(*write_tree(tmp_path, wheels).iterdir(), "--require=A100").findings == []


def test_one_environments_plugin_does_not_serve_another(folder):
    files = {f"good/{name}": data for name, data in (OP | JAXLIB | JAX_PLUGIN).items()}
    files |= {f"bad/{name}": data for name, data in JAXLIB.items()}
    assert "/bad/" in folder(files, "--require=A100").finding("cpu-only-framework")["path"]


def test_a_torch_that_is_meant_for_the_cpu(folder, policy):
    assert folder(CPU_TORCH, "--require=A100").rules("error") == ["cpu-only-framework"]
    assert folder(CPU_TORCH, "--require=A100", "--allow-cpu-only", "--strict").status == 0
    assert folder(CPU_TORCH | OP, "--require=A100", "--allow-cpu-only").status == 1
    waiver = policy('[[waiver]]\npackage = "torch"\nreason = "It only loads data"')
    assert folder(CPU_TORCH | OP, "--require=A100", waiver).status == 0


@pytest.mark.parametrize(
    ("name", "data", "severity"),
    [
        ("libcudnn_ops.so.9", AMPERE_UP, "error"),
        ("bin/solver", AMPERE_UP, "error"),
        ("libop.a", static_library({"a.o": AMPERE_UP, "b.o": AMPERE_UP}), "error"),
        ("libop.a", static_library({"a.o": AMPERE_UP, "b.o": VOLTA_UP}), "warning"),
        ("libop.so", library(fatbin("sm_70"), fatbin("sm_80")), "warning"),
        ("cached.fatbin", fatbin("sm_80"), "warning"),
    ],
    ids=range(6),
)
def test_a_whole_library_with_nothing_for_a_gpu_is_an_error(folder, name, data, severity):
    outcome = folder({"libcudnn_graph.so.9": VOLTA_UP, name: data}, "--require=V100")
    finding = outcome.finding("partial")
    assert (outcome.status, finding["severity"]) == (int(severity == "error"), severity)
    assert name in finding["message"]


def test_a_policy_of_the_first_release_still_waives_it(folder, policy):
    files = {"a.so": VOLTA_UP, "b.so": AMPERE_UP}
    waiver = '[[waiver]]\npackage = "*"\nrule = "partial"\ngpus = "V100"\nreason = "Not used"'
    for text in waiver, '[severity]\npartial = "warning"':
        assert folder(files, "--require=V100", policy(text)).status == 0


@pytest.mark.parametrize(
    ("old", "new", "status"),
    [
        ("libbitsandbytes_cuda118.so", "libbitsandbytes_cuda130.so", 0),
        ("cu11.so", "cu13.so", 0),
        ("attention_sm70.so", "attention_sm90a.so", 0),
        ("sm70/ops.so", "sm90/ops.so", 0),
        ("attention_sm70.so", "norm_sm90.so", 1),
        ("cuda11/lib/op.so", "cuda13/lib/op.so", 1),
        ("op-CUDA-11.8/op.so", "op-CUDA-13.0/op.so", 1),
    ],
)
def test_one_of_several_alternatives_is_enough(folder, old, new, status):
    files = {old: library(fatbin("sm_70")), new: library(fatbin("sm_90"))}
    outcome = folder(files, "--require=V100,H100", "--strict")
    assert (outcome.status, len(outcome.findings)) == (status, status)
    assert set(outcome.code.values()) == {"partial" if status else "machine code"}
    assert folder(files, "--require=A100").rules("error") == ["no-code"]


def test_a_flaw_that_all_alternatives_share_is_one_finding(folder):
    flawed = library(fatbin(entry("sm_80", {"k": 256}), entry("sm_90", {"k": 9000})))
    files = {f"libop_cuda12{minor}.so": flawed for minor in range(8)}
    assert folder(files, "--require=A100").rules("warning") == ["near-empty"]


@pytest.mark.parametrize(("cuda", "status"), [("12.6", 0), ("13.0", 1)])
def test_bitsandbytes_loads_the_library_for_torchs_cuda(folder, cuda, status):
    libraries = {"libbitsandbytes_cuda126.so": VOLTA_UP, "libbitsandbytes_cuda130.so": AMPERE_UP}
    files = installed("bitsandbytes-0.51", libraries) | installed("torch-2.9", torch_files(cuda))
    assert folder(files, "--require=V100").status == status


def near_empty_on_ampere(kernel):
    return library(fatbin(entry("sm_80", {kernel: 256}), entry("sm_90", {kernel: 9000})))


PER_GPU = library(fatbin("sm_80", "sm_90"), fatbin("sm_90"), fatbin("sm_100f"))
HOPPER_ONLY = library(fatbin("sm_90a"))
XLA_KERNEL = "_ZN15stream_executor3gpu19AllReduceKernelImplIfEEvv"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("cuequivariance_ops/lib/libcue_ops.so", PER_GPU),
        ("vllm/_C_stable_libtorch.abi3.so", PER_GPU),
        ("torchvision.libs/libnvjpeg.36e11081.so.13", PER_GPU),
        ("_ext/cuequivariance_ops_torch_ext.cpython-311-x86_64-linux-gnu.so", HOPPER_ONLY),
        ("xformers/_C_flashattention3.so", HOPPER_ONLY),
        ("torchao/_C_cutlass_90a.abi3.so", HOPPER_ONLY),
        ("vllm/vllm_flash_attn/_vllm_fa3_C.abi3.so", HOPPER_ONLY),
        ("sgl_kernel/flashmla_ops.abi3.so", HOPPER_ONLY),
        ("transformer_engine/libnccl_ep.so", HOPPER_ONLY),
        ("bitsandbytes/libbitsandbytes_cuda128.so", near_empty_on_ampere("gemm_4bit_sm75")),
        ("capi/libonnxruntime_providers_cuda.so", near_empty_on_ampere("GemmN4arch4Sm70E")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_gaps_by_design_in_popular_wheels(audit, name, data):
    options = "--require=A100,H100", "--strict"
    outcome = audit(wheel({name: data}), *options)
    assert (outcome.status, outcome.rules("warning")) == (0, [])
    assert "by-design" in outcome.rules("note")
    assert audit(wheel({"another/op.so": data}), *options).status == 1


def test_what_those_designs_do_not_excuse(audit):
    def errors(name, data, *options):
        return audit(wheel({name: data}), "--strict", *options).rules("error")

    assert errors("libcue_ops.so", PER_GPU, "--require=V100") == ["no-code"]
    for name in "libcue_ops.so", "libbitsandbytes_cuda128.so":
        assert errors(name, near_empty_on_ampere("k"), "--require=A100") == ["near-empty"]
    for_ampere = near_empty_on_ampere("gemm_4bit_sm80")
    assert errors("libbitsandbytes_cuda128.so", for_ampere, "--require=A100") == ["near-empty"]
    add_on = "xformers/_C_flashattention3.so", HOPPER_ONLY
    assert errors(*add_on, "--require=H100", "--driver=11.8") == ["no-code"]


def test_xlas_multicast_kernel_is_by_design_in_any_library(audit):
    assert audit(near_empty_on_ampere(XLA_KERNEL), "--require=A100", "--strict").status == 0


def test_a_gap_in_a_slice_that_no_required_gpu_loads_is_only_a_note(audit):
    outcome = audit(library(fatbin("sm_50", entry("sm_80", ["j", "k"]))), "--require=A100")
    assert (outcome.rules("warning"), outcome.rules("note")) == ([], ["kernels-differ"])


def test_lto_ir_that_is_named_as_a_fatbin_is_not_damage(folder):
    files = OP | {"libnvshmem_device.ltoir.fatbin": b"\xed\x43\x4e\x7f" + bytes(60)}
    assert folder(files, "--require=A100", "--strict").status == 0


def test_triton_is_a_run_time_compiler(audit):
    ptxas = library(rodata=b"Cuda compilation tools, release 13.0, V13.0.88\0")
    data = wheel({"triton/backends/nvidia/bin/ptxas": ptxas})
    assert audit(data, "--require=A100").rules("note") == ["run-time-compiler"]
    assert audit(data, "--require=V100").rules("error") == ["no-code"]

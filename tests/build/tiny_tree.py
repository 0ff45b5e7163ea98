"""A csrc/ that keeps the builder's contract and compiles in a moment."""

from pathlib import Path

from evoformer._ops.registry import kernel_sets
from evoformer.archs.families import FAMILIES
from evoformer.build.pipeline import build_native

_UNIT = """\
#pragma once
#include "common/sizes.h"
#define JOIN(a, b, c) a##b##c
#define NAME(step, unit, tail) JOIN(step, unit, tail)
#define KERNEL(step)                                                              \\
  extern "C" __device__ const unsigned NAME(step, EVO_UNIT, _shared_bytes) = DYNAMIC; \\
  extern "C" __global__ void NAME(step, EVO_UNIT, )(float* out) { body(out); }

namespace {
__device__ void body(float* out) {
  __shared__ float tile[256];
  tile[threadIdx.x] = out[threadIdx.x];
  __syncthreads();
  out[threadIdx.x] = tile[threadIdx.x ^ 1] * EVO_WIDTH + __FILE__[blockIdx.x];
}
}

KERNEL(evoformer_forward_)
KERNEL(evoformer_backward_queries_)
KERNEL(evoformer_backward_keys_)
"""

FILES = {
    "include/evoformer.h": """\
#define EVO_API extern "C" __attribute__((visibility("default")))
EVO_API const char* evo_abi_hash(void);
""",
    "common/sizes.h": "#pragma once\n#define DYNAMIC 2048\n",
    "launcher/launcher.cpp": """\
#include "include/evoformer.h"
const char* evo_abi_hash() { return EVO_ABI_HASH; }
""",
    "xla/handlers.cpp": "",
    "ops/attention/staging/kernels.cu": """\
extern "C" __global__ void evoformer_stage(int* out) { *out = 1; }
extern "C" __global__ void evoformer_gather_dbias(int* out) { *out = 2; }
""",
    "device/unit.cuh": _UNIT,
    "ops/attention/host/op.cpp": """\
#include "include/evoformer.h"
EVO_API int evo_plan_attention() { return 0; }
EVO_API int evo_facts_attention() { return 0; }
""",
    **{
        f"ops/attention/{folder}/kernels.cu": '#include "device/unit.cuh"\n'
        for folder in ("warp_mma", "sm90")
    },
}


def _hollow(op):
    """The files of any other folder, with each kernel that one of its units should hold."""
    entries = (
        f"EVO_API int evo_{kind}_{problem.step}() {{ return 0; }}\n"
        for problem in op.problems
        for kind in ("plan", "facts")
    )
    files = {f"ops/{op.name}/host/op.cpp": '#include "include/evoformer.h"\n' + "".join(entries)}
    units = dict.fromkeys(unit for family in FAMILIES.values() for unit in op.units(family))
    names = [unit.name for unit in units]
    for unit in units:
        number = 1 + names.index(unit.name)
        # A unit may hold other kernels in another family.
        families = (family for family in FAMILIES.values() if unit in op.units(family))
        is_its = " || ".join(f"EVO_FEATURES == {int(family.features)}" for family in families)
        kernels = "".join(
            f'extern "C" __device__ const unsigned {kernel}_shared_bytes = 0;\n'
            f'extern "C" __global__ void {kernel}(int* out) {{ *out = 1; }}\n'
            for kernel in unit.kernels
        )
        condition = f"EVO_UNIT == {number} && ({is_its})"
        text = f"#define {unit.name} {number}\n#if {condition}\n{kernels}#endif\n"
        files[unit.source] = files.get(unit.source, "") + text
    return files


FILES |= {name: text for op in kernel_sets()[1:] for name, text in _hollow(op).items()}


def write_tiny_tree(root: Path) -> Path:
    for name, text in FILES.items():
        path = root / "csrc" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return root


def build(tree, archs="8.0", out="out"):
    return build_native(archs, tree, tree / out, tree / "work")


def edit(tree, name, old, new):
    path = tree / "csrc" / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}

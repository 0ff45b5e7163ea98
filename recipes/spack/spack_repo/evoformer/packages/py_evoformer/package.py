import os

from spack_repo.builtin.build_systems.cuda import CudaPackage
from spack_repo.builtin.build_systems.python import PythonPackage

from spack.package import *


class PyEvoformer(PythonPackage, CudaPackage):
    """Fused Evoformer attention for every NVIDIA GPU in a mixed cluster."""

    # Each release sets the sdist's location and checksum.
    url = f"file://{os.getcwd()}/evoformer-0.2.0.tar.gz"
    manual_download = True

    license("Apache-2.0")

    version("0.2.0")

    variant("cuda", default=True, description="Build with CUDA")
    # Without it, one install serves environments that each have their own.
    variant("torch", default=False, description="Depend on PyTorch, and load it too")

    depends_on("cxx", type="build")
    depends_on("ninja@1.10:", type="build")
    depends_on("py-hatchling@1.18:", type="build")
    depends_on("python@3.10:", type=("build", "run"))
    depends_on("py-torch@2.1: +cuda", when="+torch", type=("build", "run"))
    depends_on("cuda@12.1:", when="+cuda")
    # CudaPackage bounds the toolkit for every other GPU.
    depends_on("cuda@:12", when="cuda_arch=72")

    for _arch in CudaPackage.cuda_arch_values:
        if int(_arch.rstrip("af")) < 50:
            conflicts(f"cuda_arch={_arch}", msg="evoformer's kernels start at cuda_arch=50")
        else:
            # On a GPU that torch lacks, a job dies before it reaches evoformer.
            depends_on(
                f"py-torch cuda_arch={_arch}",
                when=f"+torch cuda_arch={_arch}",
                type=("build", "run"),
            )

    conflicts("~cuda", msg="evoformer is a CUDA package; use +cuda")
    conflicts("cuda_arch=none", when="+cuda", msg="Name the GPUs, as in cuda_arch=70,80,90")
    requires("platform=linux", msg="evoformer runs on Linux alone")

    import_modules = ("evoformer",)

    @property
    def gpu_list(self) -> str:
        return ";".join(self.spec.variants["cuda_arch"].value)

    def setup_build_environment(self, env: EnvironmentModifications) -> None:
        env.set("EVOFORMER_ARCHS", self.gpu_list)
        env.set("EVOFORMER_CUDA_HOME", self.spec["cuda"].prefix)
        env.set("MAX_JOBS", str(make_jobs))

    def setup_run_environment(self, env: EnvironmentModifications) -> None:
        # Through this folder, any Python finds the package and its import hook.
        env.prepend_path("PYTHONPATH", os.path.join(python_platlib, "evoformer", "_startup"))

    @run_after("install")
    def check_every_gpu_is_covered(self) -> None:
        """Runs on every install, with or without --test: Spack itself inspects no binary."""
        with working_dir(python_platlib):  # so that Python finds the install, not the sources
            python("-m", "evoformer", "targets", self.gpu_list)
            python("-m", "evoformer", "audit", "--strict", "--require", self.gpu_list, "evoformer")

    def test_coverage(self) -> None:
        """check that every GPU in cuda_arch still has an undamaged module"""
        Executable(self.prefix.bin.evoformer)("targets", self.gpu_list)

"""Names its own GPUs, and takes nvcc from CUDA_HOME, as torch's extension builder does."""

import os
import subprocess

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

HOME = os.environ["CUDA_HOME"]
FILES = {"scale.cu": ["-gencode", "arch=compute_86,code=sm_86", "-arch=native", "--threads", "4"]}
if os.environ.get("WITH_HOPPER"):
    FILES["hopper.cu"] = ["--generate-code=arch=compute_90a,code=[sm_90a,compute_90a]"]


class Build(build_ext):
    def build_extension(self, extension):
        if os.environ.get("STUB"):
            return super().build_extension(extension)
        for name, targets in FILES.items():
            command = [f"{HOME}/bin/nvcc", *targets, "-Xcompiler", "-fPIC", "-c", name]
            subprocess.run(command, check=True)
            extension.extra_objects.append(name.replace(".cu", ".o"))
        super().build_extension(extension)


library = Extension("hardcoded.scale", ["empty.c"], runtime_library_dirs=[f"{HOME}/lib64"])
setup(packages=["hardcoded"], ext_modules=[library], cmdclass={"build_ext": Build})

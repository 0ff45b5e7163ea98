import subprocess

from setuptools import Extension, setup
from setuptools.command.build_py import build_py


class Build(build_py):
    def run(self):
        subprocess.run(["make"], check=True)
        super().run()


module = Extension(
    "faulty_cuda",
    ["module.c"],
    libraries=["attention", "neighbour"],
    library_dirs=["faulty", "."],
    runtime_library_dirs=["$ORIGIN/faulty", "$ORIGIN/neighbour/lib"],
)
setup(
    packages=["faulty"],
    package_data={"faulty": ["*.so"]},
    ext_modules=[module],
    cmdclass={"build_py": Build},
)

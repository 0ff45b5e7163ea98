import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class Build(build_ext):
    def build_extension(self, extension):
        out = Path(self.build_lib, "with_cmake").resolve()
        options = ["-B", self.build_temp, f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={out}"]
        subprocess.run(["cmake", *options], check=True)
        subprocess.run(["cmake", "--build", self.build_temp], check=True)


setup(packages=["with_cmake"], ext_modules=[Extension("scale", [])], cmdclass={"build_ext": Build})

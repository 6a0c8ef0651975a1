"""Builds megamoe._native with CMake. Everything else is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        module = Path(self.get_ext_fullpath(ext.name)).resolve()
        build_dir = Path(self.build_temp).resolve()
        # --fresh, because pip puts the build tools in a new temporary folder each time.
        configure = [
            "cmake",
            "--fresh",
            "-G",
            "Ninja",
            "-S",
            str(Path(__file__).resolve().parent),
            "-B",
            str(build_dir),
        ]
        options = {
            "Python_EXECUTABLE": sys.executable,
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": module.parent,
            "MEGAMOE_CUDA": os.environ.get("MEGAMOE_CUDA", "AUTO").upper(),
            "MEGAMOE_ARCHITECTURES": os.environ.get("MEGAMOE_ARCHITECTURES", ""),
        }
        subprocess.run([*configure, *(f"-D{name}={value}" for name, value in options.items())], check=True)
        subprocess.run(["cmake", "--build", str(build_dir)], check=True)


setup(ext_modules=[Extension("megamoe._native", sources=[])], cmdclass={"build_ext": CMakeBuild})

"""Builds megamoe._native with CMake. Everything else is in pyproject.toml."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        module = Path(self.get_ext_fullpath(ext.name)).resolve()
        # A developer's build is kept, so that an edit recompiles only what depends on it.
        build_dir = ROOT / "build/editable" if self.editable_mode else Path(self.build_temp).resolve()
        options = {
            "Python_EXECUTABLE": sys.executable,
            "MEGAMOE_CUDA": os.environ.get("MEGAMOE_CUDA", "AUTO").upper(),
            "MEGAMOE_ARCHITECTURES": os.environ.get("MEGAMOE_ARCHITECTURES", ""),
            "MEGAMOE_NVSHMEM_HOME": os.environ.get("MEGAMOE_NVSHMEM_HOME", ""),
        }
        # CMake remembers where its tools are, and an isolated build gets new ones each time.
        tools = [*map(shutil.which, ("cmake", "ninja", "nvcc")), *map(os.environ.get, ("CUDA_HOME", "CXX"))]
        settings, record = repr((ROOT, options, tools)), build_dir / "settings.txt"
        fresh = [] if self.editable_mode and record.exists() and record.read_text() == settings else ["--fresh"]
        record.unlink(missing_ok=True)
        flags = (f"-D{name}={value}" for name, value in options.items())
        subprocess.run(["cmake", *fresh, "-G", "Ninja", "-S", str(ROOT), "-B", str(build_dir), *flags], check=True)
        record.write_text(settings)
        subprocess.run(["cmake", "--build", str(build_dir)], check=True)
        module.parent.mkdir(parents=True, exist_ok=True)
        self.copy_file(str(build_dir / module.name), str(module))
        relay = (ROOT / "python/megamoe" if self.editable_mode else module.parent) / "_relay.so"
        relay.unlink(missing_ok=True)
        if options["MEGAMOE_NVSHMEM_HOME"]:
            self.copy_file(str(build_dir / relay.name), str(relay))


setup(ext_modules=[Extension("megamoe._native", sources=[])], cmdclass={"build_ext": CMakeBuild})

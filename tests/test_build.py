"""How the build finds nvcc, on stand-ins for it."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "cmake/FindNvcc.cmake"
CMAKE = shutil.which("cmake") or shutil.which("cmake", path=Path(sys.executable).parent)

pytestmark = pytest.mark.skipif(CMAKE is None, reason="needs CMake")


@pytest.fixture
def find(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    wheel = Path(sysconfig.get_path("platlib", vars={"platbase": tmp_path / "env"}), "nvidia/cu13/bin")

    def run(wanted="AUTO", on_path=None, from_pip=None, has_gpu=False):
        for folder, version in ((tmp_path / "bin", on_path), (wheel, from_pip)):
            if version:
                folder.mkdir(parents=True)
                (folder / "nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {version}, V1'\n")
                (folder / "nvcc").chmod(0o755)
        if has_gpu:
            (tmp_path / "nvidia0").touch()
        settings = {"CUDA": wanted, "GPU_FILES": tmp_path / "nvidia[0-9]*", "TOOLKITS": tmp_path / "none"}
        flags = [f"-DMEGAMOE_{name}={value}" for name, value in settings.items()]
        command = [CMAKE, *flags, f"-DPython_EXECUTABLE={tmp_path}/env/bin/python", "-P", SCRIPT]
        done = subprocess.run(command, env={"PATH": str(tmp_path / "bin")}, capture_output=True, text=True)
        return done.returncode, " ".join(done.stderr.split())

    return run


@pytest.mark.parametrize(
    ("machine", "status", "message"),
    [
        ({"from_pip": "13.0"}, 0, "nvidia/cu13/bin/nvcc"),
        ({"from_pip": "13.0", "on_path": "11.5"}, 0, "nvidia/cu13/bin/nvcc"),
        ({"on_path": "12.8", "has_gpu": True}, 0, "building the kernels with"),
        ({}, 0, "Only the CPU back end is built"),
        ({"wanted": "OFF", "has_gpu": True}, 0, "only the CPU back end is built"),
        ({"wanted": "ON"}, 1, "nvcc 12.8 or later was not found"),
        ({"has_gpu": True}, 1, "MEGAMOE_CUDA=OFF builds for the CPU alone"),
        ({"on_path": "12.4", "has_gpu": True}, 1, "has version '12.4'"),
    ],
)
def test_a_gpu_machine_never_gets_a_cpu_build_unasked(find, machine, status, message):
    found = find(**machine)
    assert found[0] == status and message in found[1], found

"""Builds GPU kernels for the CPU, with tests/simulated_gpu standing for CUDA."""

import ctypes
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
INSTRUCTIONS = "async_copy", "bf16", "copy", "dependent_launch", "mma", "transposed_load"


def build_simulated(name, folder, sources=ROOT / "csrc"):
    for header in ("kernels/launch.h", "device/memory_model.cuh", *(f"ptx/{each}.cuh" for each in INSTRUCTIONS)):
        (folder / header).parent.mkdir(exist_ok=True)
        (folder / header).touch()
    flags = ["-std=c++20", "-O2", "-ffp-contract=off", "-fno-strict-aliasing", "-shared", "-fPIC"]
    source, library = ROOT / f"tests/simulated_gpu/{name}.cpp", folder / f"{name}.so"
    subprocess.run(
        [os.environ.get("CXX", "c++"), *flags, f"-I{folder}", f"-I{sources}", source, "-o", library], check=True
    )
    return ctypes.CDLL(str(library))

"""The memory that loading takes beyond the packed weights, in each way that the loader reads a projection."""

import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file
from serving.compressed import FORMATS
from writers import edit_config

pytestmark = pytest.mark.slow

HIDDEN, INTERMEDIATE, GROUP = 7168, 2048, 128
EXPERTS = "layers.0.ffn.experts"
# Linux maps up to 2 MiB more on each side of a tensor, and the smallest projection here has 8.
AS_STORED = 1.6

MEASURE = """
import pathlib, re, sys
from megamoe._runtime.checks import parts_of
from megamoe.checkpoint import Checkpoint
def kilobytes(key):
    return int(re.search(key + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
checkpoint, quantize = Checkpoint(sys.argv[1]), sys.argv[2] or False
checkpoint.read_experts("layers.0.ffn", [0], "cpu", quantize=quantize)
before = kilobytes("VmRSS")
packed = checkpoint.read_experts("layers.0.ffn", range(checkpoint.sizes().num_experts // 2), "cpu", quantize=quantize)
print(1024 * (kilobytes("VmHWM") - before) - sum(part.nbytes for each in packed[:2] for part in parts_of(each)))
"""


def measure(folder, tensors, projection_bytes, quantize="", returns_what_is_freed=True):
    """In projections. Unless it is told not to, the allocator keeps a few more in some runs."""
    save_file(tensors, folder / "model.safetensors")
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    environment |= {"MALLOC_MMAP_THRESHOLD_": "65536"} if returns_what_is_freed else {}
    command = [sys.executable, "-c", MEASURE, folder, quantize]
    done = subprocess.run(command, stdout=subprocess.PIPE, check=True, env=environment)
    (folder / "model.safetensors").unlink()
    beyond = int(done.stdout) / projection_bytes
    print(f"Beyond the packed weights, in stored projections of {projection_bytes / 2**20:.1f} MiB: {beyond:.2f}")
    return beyond


def measure_experts(folder, parts_of_matrix, experts, quantize=""):
    up, down = parts_of_matrix(INTERMEDIATE, HIDDEN), parts_of_matrix(HIDDEN, INTERMEDIATE)
    tensors = {
        f"{EXPERTS}.{expert}.{stem}.{suffix}": part.clone()
        for expert in range(experts)
        for stem, parts in (("w1", up), ("w3", up), ("w2", down))
        for suffix, part in parts.items()
    }
    return measure(folder, tensors, sum(part.nbytes for part in up.values()), quantize)


def floating(rows, k):
    return {"weight": torch.ones(rows, k, dtype=torch.bfloat16)}


@pytest.mark.parametrize("experts", [4, 40])
@pytest.mark.parametrize("is_stacked", [False, True])
def test_it_does_not_grow_with_the_checkpoint(tmp_path, is_stacked, experts):
    matrix = torch.ones(1024, 2048, dtype=torch.bfloat16)
    stems = {"w1": matrix, "w3": matrix, "w2": matrix.T.contiguous()}
    if is_stacked:
        tensors = {f"{EXPERTS}.{stem}": each.repeat(experts, 1, 1) for stem, each in stems.items()}
    else:
        tensors = {f"{EXPERTS}.{e}.{stem}.weight": each.clone() for e in range(experts) for stem, each in stems.items()}
    # Linux maps a file in runs of up to 2 MiB, on both sides of these 4.
    assert measure(tmp_path, tensors, matrix.nbytes, returns_what_is_freed=False) < 2.1


@pytest.mark.parametrize("encoding", FORMATS)
def test_quantized_experts(tmp_path, encoding):
    def parts(rows, k):
        stored = FORMATS[encoding].store({"matrix": floating(rows, k)["weight"]})
        return {name.removeprefix("matrix."): part for name, part in stored.items()}

    edit_config(tmp_path, quantization_config=FORMATS[encoding].config())
    assert measure_experts(tmp_path, parts, 40) < AS_STORED


@pytest.mark.parametrize("first_scale", [1, 2**-127])
def test_mxfp4_takes_no_copy_to_find_the_groups_in_use(tmp_path, first_scale):
    def parts(rows, k):
        codes, scales = torch.ones(rows, k // 2, dtype=torch.int8), torch.ones(rows, k // 32)
        codes[:, :16], scales[:, 0] = 0, first_scale
        return {"weight": codes, "scale": scales.to(torch.float8_e8m0fnu)}

    assert measure_experts(tmp_path, parts, 40) < AS_STORED


@pytest.mark.parametrize("method", ["awq", "gptq"])
def test_transposed_codes_are_not_copied_whole(tmp_path, method):
    def parts(rows, k):
        return {
            "qweight": torch.ones((k, rows // 8) if method == "awq" else (k // 8, rows), dtype=torch.int32),
            "scales": torch.ones(k // GROUP, rows, dtype=torch.float16),
            "qzeros": torch.ones(k // GROUP, rows // 8, dtype=torch.int32),
        }

    edit_config(tmp_path, quantization_config={"quant_method": method, "bits": 4, "group_size": GROUP, "sym": False})
    assert measure_experts(tmp_path, parts, 8) < AS_STORED + 0.2  # A band of rows is unpacked at a time.


@pytest.mark.parametrize("encoding", ["mxfp4", "block_fp8", "int4", "nvfp4", "row_fp8", "mxfp8"])
def test_rounding_holds_no_whole_result(tmp_path, encoding):
    assert measure_experts(tmp_path, floating, 4, encoding) < AS_STORED


def test_gates_and_ups_that_alternate_are_not_copied_whole(tmp_path):
    tensors = {}
    for stem, rows, k in (("gate_up_proj", 2 * INTERMEDIATE, HIDDEN), ("down_proj", HIDDEN, INTERMEDIATE)):
        tensors[f"{EXPERTS}.{stem}_blocks"] = torch.ones(8, rows, k // 32, 16, dtype=torch.uint8)
        tensors[f"{EXPERTS}.{stem}_scales"] = torch.ones(8, rows, k // 32, dtype=torch.uint8)
    gate_up = sum(part[0].nbytes for name, part in tensors.items() if "gate_up" in name)
    assert measure(tmp_path, tensors, gate_up) < AS_STORED

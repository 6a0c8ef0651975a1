"""The checkpoint loader on AWQ and GPTQ experts, which vLLM's own routines round and pack."""

import pytest
import torch
from megamoe.checkpoint import CheckpointError
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.scalar_type import scalar_types
from writers import assert_loads_as, build, edit_config, rewrite


def write(folder, config, zero_point_offset=0):
    has_zero_points = not config.get("sym", False)

    def quantize(matrices):
        stored, values = {}, {}
        for name, weights in matrices.items():
            kind = scalar_types.uint4 if has_zero_points else scalar_types.uint4b8
            exact, codes, scales, zeros = quant_utils.quantize_weights(
                weights.T.half(), kind, config["group_size"], has_zero_points
            )
            zeros = torch.full_like(scales, 8, dtype=torch.int32) if zeros is None else zeros
            if config["quant_method"] == "awq":
                parts = {
                    "qweight": quant_utils.awq_pack(codes, 4, *codes.shape),
                    "qzeros": quant_utils.awq_pack(zeros, 4, *zeros.shape),
                }
            else:
                parts = {
                    "qweight": quant_utils.gptq_pack(codes, 4, *codes.shape),
                    "qzeros": quant_utils.pack_cols(zeros - zero_point_offset, 4, *zeros.shape),
                    "g_idx": torch.arange(len(codes), dtype=torch.int32) // (len(codes) // len(scales)),
                    "bias": torch.zeros(len(weights), dtype=torch.float16),
                }
            stored |= {
                name.removesuffix("weight") + suffix: each for suffix, each in (parts | {"scales": scales}).items()
            }
            values[name] = exact.T
        edit_config(folder, quantization_config={"bits": 4} | config)
        return stored, values

    build("qwen2_moe").save_pretrained(folder)
    return rewrite(folder, quantize)


@pytest.mark.parametrize("group_size", [32, 128, -1])
@pytest.mark.parametrize(
    ("config", "offset"),
    [
        ({"quant_method": "awq", "version": "gemm", "zero_point": True, "modules_to_not_convert": ["mlp.gate"]}, 0),
        ({"quant_method": "gptq", "sym": True}, 1),
        ({"quant_method": "gptq", "sym": False, "checkpoint_format": "gptq"}, 1),
        ({"quant_method": "gptq", "sym": False, "checkpoint_format": "gptq_v2"}, 0),
    ],
)
def test_awq_and_gptq(tmp_path, config, offset, group_size):
    assert_loads_as(tmp_path, write(tmp_path, config | {"group_size": group_size}, offset), "int4")


def test_gptqs_second_format_under_the_firsts_name(tmp_path):
    model = write(tmp_path, {"quant_method": "gptq", "sym": True, "group_size": 128}, zero_point_offset=0)
    with pytest.raises(CheckpointError, match="zero points other than 8"):
        assert_loads_as(tmp_path, model, "int4")

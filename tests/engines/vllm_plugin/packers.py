"""AWQ and GPTQ experts, which vLLM's own routines round and pack."""

import torch
from vllm.model_executor.layers.quantization.utils import quant_utils
from vllm.scalar_type import scalar_types
from writers import edit_config, rewrite


def with_vllms_packers(folder, config, zero_point_offset=0):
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

    return rewrite(folder, quantize)

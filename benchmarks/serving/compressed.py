"""Experts in the layouts of compressed-tensors, rounded by megamoe."""

from collections.abc import Callable
from typing import Any, NamedTuple

import megamoe
import torch

Tensors = dict[str, torch.Tensor]


class Format(NamedTuple):
    name: str
    weights: dict[str, Any]
    inputs: dict[str, Any] | None
    parts: Callable[[torch.Tensor], Tensors]  # of [1, N, K], by suffix

    def config(self) -> dict[str, Any]:
        """Only the routed experts are quantized."""
        group = {"targets": ["Linear"], "weights": self.weights, "input_activations": self.inputs}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": self.name,
            "config_groups": {"group_0": group},
            "ignore": [r"re:(?!.*\.experts\b)"],
        }

    def store(self, matrices: Tensors) -> Tensors:
        """Matrices that an engine runs as one, by their modules' names. They share any scale of the whole."""
        stored: Tensors = {}
        for suffix, part in self.parts(torch.cat(list(matrices.values()))[None]).items():
            pieces = part[0].chunk(len(matrices)) if part.dim() == 3 else [part[0]] * len(matrices)
            stored |= {f"{name}.{suffix}": piece.clone() for name, piece in zip(matrices, pieces, strict=True)}
        return stored


def _int4(weights: torch.Tensor) -> Tensors:
    codes, scales = megamoe.quantize_int4(weights)
    return {"weight_packed": codes.view(torch.int32), "weight_scale": scales}


def _nvfp4(weights: torch.Tensor) -> Tensors:
    codes, scales, factors = megamoe.quantize_nvfp4(weights)
    return {"weight_packed": codes, "weight_scale": scales, "weight_global_scale": 1 / factors}


def _fp8(quantize: Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]) -> Callable[[torch.Tensor], Tensors]:
    return lambda weights: dict(zip(("weight", "weight_scale"), quantize(weights), strict=True))


_FP8 = {"num_bits": 8, "type": "float"}
_MXFP8 = _FP8 | {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_NVFP4 = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
FORMATS = {
    "int4": Format(
        "pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}, None, _int4
    ),
    "nvfp4": Format("nvfp4-pack-quantized", {"num_bits": 4, "type": "float"} | _NVFP4, None, _nvfp4),
    "row_fp8": Format(
        "float-quantized",
        _FP8 | {"strategy": "channel"},
        _FP8 | {"strategy": "token", "dynamic": True},
        _fp8(megamoe.quantize_row_fp8),
    ),
    "mxfp8": Format("mxfp8-quantized", _MXFP8, _MXFP8 | {"dynamic": True}, _fp8(megamoe.quantize_mxfp8)),
}
